"""A gate before or after an RMSNorm, as in Mamba-2 and Gated DeltaNet."""

from torch.fx import Node

from foldnorm._fusing.rewriter import nodes, sides
from foldnorm._fusing.rewriter.fusion import Fusion
from foldnorm._patching.formulas import GatedNorm, RowNorm

_OPENINGS = ("silu", "sigmoid")


def take_gate_after(fusion: Fusion) -> None:
    """`rms_norm(x) * silu(gate)`"""
    if (formula := _plain_rms(fusion)) is None:
        return
    found = sides.next_step(fusion, "mul", lambda each: _opening(each, fusion.output) is not None)
    if found is None or (steps := _opening(found[1], fusion.output)) is None:
        return
    gate = steps[-1].all_input_nodes[0]
    if sides.stays(fusion, found[0], gate) and fusion.extend_to(*steps, found[0]):
        _gate(fusion, formula, steps, is_after=True)


def take_gate_before(fusion: Fusion) -> None:
    """`rms_norm(x * silu(gate))`"""
    product = fusion.input
    if (formula := _plain_rms(fusion)) is None or nodes.is_in_place(product):
        return
    for x, opened in sides.operand_orders(product, "mul"):
        steps = _opening(opened, product)
        if (
            steps is None
            or nodes.shape(x) != nodes.shape(product)
            or not nodes.is_beside(x, product)
        ):
            continue
        casts = _widening_casts(x)
        x, gate = casts[-1].all_input_nodes[0] if casts else x, steps[-1].all_input_nodes[0]
        is_hidden = sides.is_only_normalized(fusion) and sides.stays(fusion, fusion.output, x, gate)
        if is_hidden and fusion.joins(product, *steps, *casts):
            nodes.ask_sizes_of(x, product)
            fusion.input = x
            _gate(fusion, formula, steps, is_after=False)
            return


def _plain_rms(fusion: Fusion) -> RowNorm | None:
    formula = fusion.formula
    is_plain = isinstance(formula, RowNorm) and formula.is_plain_rms and not fusion.sides
    return formula if is_plain and nodes.is_contiguous(fusion.output) else None  # type: ignore[return-value]


def _gate(fusion: Fusion, formula: RowNorm, steps: list[Node], is_after: bool) -> None:
    opening = next(name for each in steps if (name := nodes.name(each)) in _OPENINGS)
    common = (formula.weight, None, formula.eps, fusion.formula.dtype)
    fusion.formula = GatedNorm(*common, formula, opening, is_after)
    fusion.sides["gate"] = steps[-1].all_input_nodes[0]
    fusion.took.append(f"{opening} gate")


def _opening(node: Node, like: Node) -> list[Node] | None:
    """From `node` back: the steps of an activation of a gate of that shape, if it is one."""
    steps = []
    while nodes.is_exact_enough_cast(node, like):
        steps.append(node)
        node = node.all_input_nodes[0]
    if nodes.name(node) not in _OPENINGS or nodes.is_in_place(node) or "out" in node.kwargs:
        return None
    gate = node.all_input_nodes[0]
    fits = nodes.is_beside(gate, like) and nodes.shape(gate) == nodes.shape(like)
    return [*steps, node, *_widening_casts(gate)] if fits else None


def _widening_casts(node: Node) -> list[Node]:
    casts = []
    while node.all_input_nodes and nodes.is_exact_enough_cast(node, node.all_input_nodes[0]):
        casts.append(node)
        node = node.all_input_nodes[0]
    return casts
