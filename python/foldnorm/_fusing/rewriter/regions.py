"""Finds the part of a graph that computes a formula.

Every formula folds. From a fold, the anchor, the search guesses an input before it and an output
after it, and the matcher proves what lies between. A bad guess can miss a norm, but not make one.
"""

from collections.abc import Iterator
from itertools import product, takewhile

import torch
from torch.fx import Node

from foldnorm._fusing.rewriter import effects, nodes, own_operators
from foldnorm._fusing.rewriter.evaluation import evaluate, on_real_tensors
from foldnorm._fusing.rewriter.fusion import Fusion
from foldnorm._patching import formulas, layouts, recognition
from foldnorm._patching.matcher import Unproven, match, match_similarity, rules
from foldnorm._patching.matcher.patterns import OTHER_SHAPE

_NORMS = ("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "normalize")
_FOLDS = ("mean", "sum", "var", "std", "var_mean")
_CASTS = ("to", "type", "type_as", "float")
_SCALINGS = ("add", "mul")
_ROOTS = ("rsqrt", "sqrt", "rsqrt_", "sqrt_")
_LONGEST = 48  # nodes from an anchor to an output; an EvoNorm B0 in training has 25


def is_anchor(node: Node) -> bool:
    return nodes.name(node) in (*_NORMS, *_FOLDS) or own_operators.is_norm(node)


def is_surely_norm(anchor: Node) -> bool:
    """Most sums and means have nothing to do with one, and need no line in a report."""
    if nodes.name(anchor) not in _FOLDS:
        return True
    # A root after another fold is that one's.
    own = takewhile(lambda node: node is anchor or not is_anchor(node), _flow(anchor))
    return any(nodes.name(node) in _ROOTS for node in own)


def fusion_at(anchor: Node) -> Fusion:
    """The longest that is proved. If there is none, the reason is that of the shortest."""
    if own_operators.is_norm(anchor):
        return own_operators.fusion_of(anchor)
    if issubclass(nodes.module_around(anchor)[1] or object, torch.nn.SyncBatchNorm):
        raise Unproven(recognition.SYNCHRONIZED)
    if not nodes.is_known(anchor):
        raise Unproven("it is called in a way that foldnorm does not know")
    flow, inputs = _flow(anchor), _inputs(anchor)
    if not inputs:
        raise Unproven("there is no kernel for its input")
    reason = Unproven("something else uses its statistics, or they give no formula")
    for output, x in product(reversed([node for node in flow if flow[node]]), inputs):
        ends = [output, *(node for node in flow if node < output and not node.users)]
        for second, enters_operands in product(_second_inputs(x, output), (True, False)):
            try:
                return _proved(_between(x, second, ends, enters_operands), x, second, output)
            except Unproven as failure:
                reason = reason if str(failure) == OTHER_SHAPE else failure
    raise reason


def _flow(anchor: Node) -> dict[Node, bool]:
    """The nodes that its value flows through, and whether all of it passes there."""
    found: dict[Node, bool] = {}
    waiting = {anchor}
    while waiting and len(found) < _LONGEST and nodes.is_known(node := min(waiting)):
        if node is not anchor and nodes.name(node) in _NORMS:
            break
        waiting.remove(node)
        found[node] = not waiting and nodes.is_tensor(node)
        waiting.update(nodes.value_users(node))
    return found


def _inputs(anchor: Node) -> list[Node]:
    """From the earliest: what the anchor folds, before any square, view or widening cast."""
    found = [anchor.all_input_nodes[0]]
    may_square = nodes.name(anchor) in _FOLDS
    while nodes.is_known(node := found[-1]) and nodes.is_tensor(node):
        earlier = next(filter(nodes.is_tensor, node.all_input_nodes), None)
        if earlier is None:
            break
        if may_square and nodes.name(node) in ("pow", "square", "mul"):
            found, may_square = [], False
        elif nodes.name(node) not in rules.VIEWS or not _is_exact(earlier, node):
            break
        found.append(earlier)
    return [node for node in reversed(found) if _has_kernels(node)]


def _is_exact(source: Node, result: Node) -> bool:
    before, after = nodes.example(source), nodes.example(result)
    return before.device == after.device and after.dtype in (before.dtype, torch.float32)


def _has_kernels(node: Node) -> bool:
    if not nodes.is_tensor(node):
        return False
    x = nodes.example(node)
    has_rank = 1 <= x.dim() <= layouts.MOST_DIMENSIONS and 0 not in nodes.usual_shape(node)
    return has_rank and x.dtype in formulas.DTYPES and x.device.type in ("cpu", "cuda")


def _second_inputs(x: Node, output: Node) -> Iterator[Node | None]:
    """None for a norm, and for a similarity whatever the input is multiplied by."""
    if nodes.usual_shape(output) == nodes.usual_shape(x):
        yield None
    elif nodes.name(output) in ("div", "div_", "true_divide"):
        near = nodes.reached(x, lambda node: nodes.name(node) in _CASTS)
        for times in sorted(node for node in near if nodes.name(node) == "mul" and node < output):
            for y in filter(_has_kernels, times.all_input_nodes):
                if nodes.name(y) in _CASTS and _has_kernels(source := y.all_input_nodes[0]):
                    y = source if _is_exact(source, y) else y
                is_beside = nodes.example(y).device == nodes.example(x).device
                if y is not x and is_beside and nodes.shape(y) == nodes.shape(x):
                    yield y


def _between(x: Node, second: Node | None, ends: list[Node], enters_operands: bool) -> set[Node]:
    """The nodes from the inputs to the ends, and perhaps those that prepare operands for them."""
    inputs = {x, second or x}
    first = min(inputs)
    earlier: set[Node] = set()
    waiting = list(ends)
    while waiting:
        node = waiting.pop()
        if node in earlier or node in inputs or node < first or nodes.is_size(node):
            continue
        if nodes.is_known(node) and isinstance(nodes.example(node), (torch.Tensor, tuple)):
            earlier.add(node)
            waiting += node.all_input_nodes
    part: set[Node] = set()
    for node in sorted(earlier):
        if any(each in inputs or each in part for each in node.all_input_nodes):
            part.add(node)
    if not part.issuperset(ends):
        raise Unproven("its statistics are not of its input")
    if any(map(nodes.is_in_place, part)) and _is_used_outside(part - {ends[0]}, part):
        raise Unproven("it changes a tensor in place that something else uses")
    waiting = [each for node in part for each in node.all_input_nodes] if enters_operands else []
    prepared: set[Node] = set()
    while waiting:
        if (node := waiting.pop()) not in part | inputs | prepared and _prepares_operand(node, x):
            prepared.add(node)
            waiting += node.all_input_nodes
    if enters_operands and not prepared:
        raise Unproven("the other attempt is the same")
    return part | prepared


def _is_used_outside(some: set[Node], part: set[Node]) -> bool:
    return any(not part.issuperset(nodes.value_users(node)) for node in some)


def _prepares_operand(node: Node, x: Node) -> bool:
    """As `1 + weight.float()` does."""
    name = nodes.name(node)
    if not nodes.is_known(node) or (name not in rules.VIEWS and name not in _SCALINGS):
        return False
    tensors = [each for each in node.all_input_nodes if not nodes.is_size(each)]
    return nodes.shape(node) != nodes.shape(x) if all(map(nodes.is_tensor, tensors)) else False


def _proved(part: set[Node], x: Node, second: Node | None, output: Node) -> Fusion:
    with on_real_tensors():
        result = evaluate(part, x, second, output)
        formula = match(result, {}) if second is None else match_similarity(result)
    used = {each.name: each for node in part for each in node.all_input_nodes}
    names = formula.operands() if isinstance(formula, formulas.Formula) else ()
    operands = {name: used[name] for name in names if name is not None}
    if (groups := getattr(formula, "groups", None)) and nodes.example(x).shape[1] % groups != 0:
        raise Unproven("its groups are not whole channels")
    if not effects.is_undisturbed(part):
        raise Unproven("something between its steps writes to a tensor or switches a mode")
    if nodes.example(output).requires_grad and effects.is_written_later({x, second or x}, output):
        raise Unproven("its input is changed in place afterwards, and the kernel would save it")
    if nodes.order(output) is None:
        raise Unproven("the elements of its result share memory")
    fusion = Fusion(formula, x, output, operands, part, second=second)
    if isinstance(formula, formulas.RunningNorm) and formula.updated():
        # A step that stayed would move the running statistics a second time.
        for node in fusion.inner_steps():
            others = node.users.keys() - part
            if others and (
                nodes.shape(node) != nodes.shape(x) or not all(map(nodes.asks_for_shape, others))
            ):
                raise Unproven("something else uses its result")
    return fusion
