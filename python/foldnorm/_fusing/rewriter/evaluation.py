"""Runs a part of a graph on the matcher's symbols."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from foldnorm._fusing.rewriter import nodes
from foldnorm._patching import layouts
from foldnorm._patching.matcher import Symbolic, Trace, Unproven, Value
from foldnorm._patching.matcher.algebra import Expression, Length, expression

_CPU = torch.device("cpu")
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


class _GraphTrace(Trace):
    """Dynamo has already found each node's dtype, under the autocast of its place."""

    node: Node

    def sample_of(self, operation: Callable[[], Any]) -> Any:
        found = nodes.example(self.node)
        return tuple(map(_like, found)) if isinstance(found, tuple) else _like(found)


def _like(example: torch.Tensor) -> torch.Tensor:
    return torch.empty([1] * example.dim(), dtype=example.dtype, device=_CPU)


def _length(size: Any) -> Expression:
    """Each factor of a size that only a run will know is a length of its own."""
    if isinstance(size, int):
        return expression(size)
    if size.is_Mul:
        return math.prod(map(_length, size.args), start=expression(1))
    if size.is_Pow and size.exp.is_Integer:
        return _length(size.base) ** int(size.exp)
    return expression(int(size) if size.is_Integer else Length(size))


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """With gradients, so that a `detach` counts."""
    with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch.enable_grad():
        yield


def evaluate(part: Iterable[Node], x: Node, second: Node | None, output: Node) -> Value:
    """Any other tensor that the part uses is an operand, with its node's name."""
    example = nodes.example(x)
    layout, shape = layouts.CONTIGUOUS[example.dim()], [*map(_length, nodes.shape(x))]
    trace = _GraphTrace(example.dtype, layout, example.device, _CPU, shape)
    values: dict[Node, Any] = {x: Symbolic.of(trace.input)}
    if second is not None:
        values[second] = Symbolic.of(trace.second_input(nodes.example(second).dtype))

    def number(size: Any) -> Any:
        return trace.sizes.number(_length(nodes.exact(size)))

    def value(node: Node) -> Any:
        if node in values:
            return values[node]
        found = nodes.example(node)
        if nodes.is_tensor(node) and found.device == example.device:
            sizes = [s if isinstance(s, int) else _length(s) for s in nodes.shape(node)]
            return Symbolic.of(trace.operand(node.name, sizes, found.dtype))
        if isinstance(found, torch.Size):
            return tuple(map(number, found))
        if isinstance(found, (int, torch.SymInt)):
            return number(found)
        if isinstance(found, (float, torch.SymFloat)):
            if node.target in _ARITHMETIC:
                return node.target(*map_arg(node.args, value))
            return float(found)  # the graph then holds for this value alone
        raise Unproven("one of its operands is not a plain tensor on the input's device")

    for node in sorted(part):
        given, named = map_arg(node.args, value), map_arg(node.kwargs, value)
        trace.node = node
        try:
            if node.op == "call_method":
                values[node] = getattr(given[0], str(node.target))(*given[1:], **named)
            else:
                values[node] = node.target(*given, **named)  # type: ignore[operator]
        except (TypeError, ValueError, IndexError, ArithmeticError, RuntimeError):
            raise Unproven(
                f"it uses {nodes.name(node)} as none of foldnorm's formulas does"
            ) from None
    return Symbolic.value_of(values[output])
