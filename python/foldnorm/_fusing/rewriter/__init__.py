"""Replaces the norms in a graph of Dynamo's, and their neighbours, with foldnorm's operators.

The graph is taken before autograd, so `layer_norm` is one node and the backward pass is ours.
"""

from dataclasses import dataclass

from torch.fx import Graph, Node

from foldnorm._fusing.rewriter import joined, neighbours, nodes, own_operators, regions, shortcuts
from foldnorm._fusing.rewriter.emission import replace
from foldnorm._fusing.rewriter.fusion import Fusion
from foldnorm._patching.formulas import Gated
from foldnorm._patching.matcher import Unproven


@dataclass(frozen=True)
class Finding:
    """A norm in a graph: what now computes it, or why it was left."""

    path: str  # Dynamo's source for the innermost module around it, or ""
    owner: type | None  # that module's class
    operator: str = ""
    took: tuple[str, ...] = ()
    reason: str = ""
    is_more_than_module: bool = False  # it took what lies outside that module
    was_ours: bool = False


def rewrite(graph: Graph, for_inductor: bool) -> list[Finding]:
    """In place. What it cannot prove, or what Inductor does better, stays as it is."""
    nodes.use_results_of_in_place(graph)
    shortcuts.drop_factors_of_one(graph)
    findings = []
    seen: set[Node] = set()
    anchors = [node for node in graph.nodes if regions.is_anchor(node)]
    for anchor, fusion in joined.rotated_parts(graph, for_inductor):
        seen |= fusion.replaced
        findings.append(_finding(fusion, *nodes.module_around(anchor)))
        replace(fusion, is_for_inductor=for_inductor)
    for anchor in anchors:
        if anchor in seen:
            continue
        path, owner = nodes.module_around(anchor)
        try:
            fusion = regions.fusion_at(anchor)
        except Unproven as reason:
            if own := own_operators.name(anchor):
                findings.append(Finding(path, owner, own, was_ours=True))
            elif regions.is_surely_norm(anchor):
                findings.append(Finding(path, owner, reason=str(reason)))
            continue
        seen |= fusion.replaced
        for take in neighbours.FOR_INDUCTOR if for_inductor else neighbours.FOR_EAGER:
            take(fusion)
        is_change = bool(fusion.took) or not fusion.was_ours
        if is_change and (not for_inductor or neighbours.beats_inductor(fusion)):
            findings.append(_finding(fusion, path, owner))
            replace(fusion, is_for_inductor=for_inductor)
        elif fusion.was_ours:
            findings.append(_finding(fusion, path, owner))
    if not for_inductor:
        shortcuts.take_biases(graph)
    return findings


def _finding(fusion: Fusion, path: str, owner: type | None) -> Finding:
    formula, took, is_more = fusion.formula, fusion.took, bool(fusion.took)
    if isinstance(formula, Gated) and formula.gate and formula.gate not in took:
        took = sorted([*took, formula.gate], key="cast".__eq__)  # the matcher itself took it
        last = nodes.module_around(fusion.output)[0]
        is_more |= not f"{last}.".startswith(f"{path}.")
    return Finding(path, owner, formula.title, tuple(took), "", is_more, fusion.was_ours)
