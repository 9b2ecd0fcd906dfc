"""What the nodes of a graph write to, and so which of them may change places."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from foldnorm._fusing.rewriter import nodes

WRITTEN = "foldnorm_written"  # in the `meta` of an operator that was put into the graph
ADDED = "foldnorm_added"  # in that of any node that was, since those have no examples to go by
_RUNNING = ("running_mean", "running_var")
_UPDATE_BUFFERS = ("batch_norm", "instance_norm", "embedding", "embedding_bag")
# The examples show autocast's effect on each dtype. The last is left by making a module.
_HARMLESS = ("_enter_autocast", "_exit_autocast", "_log_api_usage_once")


def written_by(node: Node) -> list[Node] | None:
    """The tensors that it writes to. None if it may do anything, such as switch a mode."""
    target: Any = node.target
    if WRITTEN in node.meta:
        return list(node.meta[WRITTEN])
    if ADDED in node.meta or node.op in ("placeholder", "get_attr", "output") or target is getattr:
        return []
    if getattr(target, "__name__", "") in _HARMLESS or nodes.is_size(node):
        return []
    if isinstance(target, torch._ops.OpOverload):
        given = nodes.operator_arguments(node)
        names = [a.name for a in target._schema.arguments if a.alias_info and a.alias_info.is_write]
        return _tensors_among(given.get(name) for name in names)
    if not (own := nodes.name(node)):
        is_builtin = getattr(target, "__module__", None) in ("_operator", "math")
        return [] if is_builtin and not target.__name__.startswith(("i", "set", "del")) else None
    if (own.startswith("_") and own != "__getitem__") or "out" in node.kwargs:
        return None
    if target in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm):
        return _tensors_among(nodes.arguments(node)[name] for name in _RUNNING)
    if own in _UPDATE_BUFFERS:
        return _tensors_among(node.all_input_nodes[1:])
    return _tensors_among(node.all_input_nodes[:1]) if nodes.is_in_place(node) else []


def _tensors_among(values: Iterable[Any]) -> list[Node] | None:
    found = [each for each in values if each is not None]
    return found if all(map(nodes.is_tensor, found)) else None


def has_effects(node: Node) -> bool:
    return written_by(node) != []


def is_undisturbed(part: set[Node]) -> bool:
    """Whether these nodes may all run at the place of their last."""
    used: set[int] = set()  # by those of them that have been passed
    written: set[int] = set()
    last = max(part)
    for node in (min(part), *nodes.after(min(part))):
        if node >= last:
            break
        reads, writes = _memory_of(node.all_input_nodes), written_by(node)
        if node in part:
            used |= reads | _memory_of([node])
            written |= _memory_of(writes or ())
        else:
            sees_writes = written & reads and not nodes.is_size(node)
            if writes is None or used & _memory_of(writes) or sees_writes:
                return False
    return True


def is_written_later(tensors: Iterable[Node], start: Node) -> bool:
    """Whether a node after `start` may write to their memory."""
    memory = _memory_of(tensors)
    for node in nodes.after(start):
        if not isinstance(node.target, torch._ops.HigherOrderOperator):
            written = written_by(node)
            if memory & _memory_of(node.all_input_nodes if written is None else written):
                return True
    return False


def _memory_of(some: Iterable[Node]) -> set[int]:
    return {nodes.example(n).untyped_storage()._cdata for n in some if nodes.is_tensor(n)}
