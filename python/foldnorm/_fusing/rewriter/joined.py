"""Moves a rotation before the `cat` of normalized text and image tokens, as in Flux, so that each
norm can take its share."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from foldnorm._fusing.rewriter import effects, emission, nodes, regions, rotary
from foldnorm._fusing.rewriter.fusion import Fusion
from foldnorm._patching.matcher import Unproven


def rotated_parts(graph: Graph, for_inductor: bool) -> Iterator[tuple[Node, Fusion]]:
    """With their anchors. The caller must replace each, since the rotation has left the graph."""
    for join in [node for node in graph.nodes if nodes.name(node) == "cat"]:
        if nodes.is_tensor(join):
            yield from _split_rotation(join, for_inductor).items()


def _split_rotation(join: Node, for_inductor: bool) -> dict[Node, Fusion]:
    given: dict[str, Any] = dict(zip(("tensors", "dim"), join.args, strict=False)) | join.kwargs
    parts, dim, rank = given.pop("tensors"), given.pop("dim", 0), nodes.example(join).dim()
    if given or not isinstance(parts, (list, tuple)) or not isinstance(dim, int):
        return {}
    dim = dim % rank - rank  # from the end, as the tables are broadcast
    if dim == -1 or (rotated := rotary.rotation_after(join)) is None:
        return {}
    steps, rotation = rotated
    if for_inductor and not rotary.beats_inductor(rotation.interleaved, join):
        return {}
    fusions, last = _norms_of(parts, join), steps[-1]
    whole = {join, *steps}.union(*(each.replaced for each in fusions.values()))
    saved = [rotation.cos, rotation.sin, *(each.input for each in fusions.values())]
    is_safe = effects.is_undisturbed(whole) and not effects.is_written_later(saved, last)
    if len(fusions) != len(parts) or not is_safe or nodes.order(last) != nodes.order(join):
        return {}

    graph, dtype = join.graph, nodes.example(last).dtype
    with graph.inserting_before(last):
        start: Any = 0
        for fusion in fusions.values():
            size = emission.proxy_of(fusion.input).size(dim)
            cos, sin = (_share(each, dim, start, size) for each in (rotation.cos, rotation.sin))
            place = graph.call_method("clone", (fusion.output,))
            place.meta["example_value"] = nodes.example(fusion.output).to(dtype, copy=True)
            fusion.replaced.add(place)
            rotary.rotate(fusion, rotation._replace(cos=cos, sin=sin), place)
            start += size
        new = graph.call_function(join.target, ([f.output for f in fusions.values()], dim))  # type: ignore[arg-type]
    new.meta = dict(last.meta)
    last.replace_all_uses_with(new)
    emission.erase({join, *steps})
    return fusions


def _norms_of(parts: Any, join: Node) -> dict[Node, Fusion]:
    """In the order of the parts, without those that are not an RMSNorm for the join alone."""
    found: dict[Node, tuple[Node, Fusion]] = {}
    for anchor in [node for node in join.graph.nodes if node < join and regions.is_anchor(node)]:
        if effects.ADDED in anchor.meta:
            continue
        try:
            fusion = regions.fusion_at(anchor)
        except Unproven:
            continue
        is_alike = nodes.example(fusion.output).dtype == nodes.example(join).dtype
        if is_alike and rotary.may_rotate(fusion) and nodes.value_users(fusion.output) == [join]:
            found.setdefault(fusion.output, (anchor, fusion))
    return dict(found[part] for part in parts if part in found)


def _share(table: Node, dim: int, start: Any, size: Any) -> Node:
    if nodes.shape(table)[dim:][:1] == (1,) or nodes.example(table).dim() < -dim:
        return table
    share: Node = emission.proxy_of(table).narrow(dim, start, size).node
    return share
