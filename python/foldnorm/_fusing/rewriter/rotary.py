"""Finds a rotary embedding after an RMSNorm, however it is spelled.

The steps after the norm are run on an array that says, for each column, which of the norm's columns
it is made of, and with which table's. The result must be exactly a rotation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
from torch.fx import Node
from torch.fx.node import map_arg

from foldnorm._fusing.rewriter import effects, nodes
from foldnorm._fusing.rewriter.fusion import Fusion
from foldnorm._patching.formulas import RotaryNorm, RowNorm

_WIDEST = 512  # that the kernels rotate
_MOST_STEPS = 24  # a partial rotation with casts has 14
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze")


class _Term(NamedTuple):
    sign: int
    column: int
    table: Node | None = None
    table_column: int = 0


class Rotation(NamedTuple):
    cos: Node
    sin: Node
    interleaved: bool


def take_rotation(fusion: Fusion) -> None:
    """`y * cos + rotate(y) * sin`, perhaps after the heads have been moved to the front."""
    if not may_rotate(fusion):
        return
    moves: list[Node] = []
    has_one_weight = not getattr(fusion.formula, "leading", 0)
    while has_one_weight and (move := _move_of_rows((moves or [fusion.output])[-1])):
        moves.append(move)
    if (found := rotation_after((moves or [fusion.output])[-1])) is None:
        return
    steps, rotation = found
    kept = not effects.is_written_later([fusion.input, rotation.cos, rotation.sin], steps[-1])
    inner = [fusion.output, *moves]
    if kept and _can_all_go(inner, {*inner, *steps}) and fusion.joins(*moves, *steps):
        rotate(fusion, rotation, steps[-1])
        fusion.moves = moves


def may_rotate(fusion: Fusion) -> bool:
    formula = fusion.formula
    is_plain = isinstance(formula, RowNorm) and formula.is_plain_rms and formula.count == 1
    return is_plain and not fusion.sides


def rotation_after(start: Node) -> tuple[list[Node], Rotation] | None:
    """With its steps, if they are all that uses the values of `start`."""
    width = nodes.shape(start)[-1]
    if not isinstance(width, int) or width > _WIDEST:
        return None
    found = _longest_rotation(start, width)
    return found if found and _can_all_go([start, *found[0][:-1]], set(found[0])) else None


def rotate(fusion: Fusion, rotation: Rotation, output: Node) -> None:
    formula = fusion.formula
    assert isinstance(formula, RowNorm)
    common = (formula.weight, None, formula.eps, nodes.example(output).dtype)
    fusion.formula = RotaryNorm(*common, formula, rotation.interleaved)
    fusion.output, fusion.sides = output, {"cos": rotation.cos, "sin": rotation.sin}
    fusion.took.append("rotary")


def beats_inductor(interleaved: bool, result: Node) -> bool:
    """Its forward pass is as quick for halves, but takes pairs one element at a time."""
    return interleaved or nodes.example(result).requires_grad


def _move_of_rows(node: Node) -> Node | None:
    """Its only user, if that reorders the leading dimensions."""
    users, last = nodes.value_users(node), nodes.example(node).dim() - 1
    if len(users) != 1 or users[0].kwargs or nodes.name(users[0]) not in ("transpose", "permute"):
        return None
    dims = numpy.ravel(numpy.array(users[0].args[1:], dtype=object)).tolist()
    if not all(isinstance(each, int) for each in dims):
        return None
    is_transpose = nodes.name(users[0]) == "transpose"
    keeps_rows = {last, -1}.isdisjoint(dims) if is_transpose else dims[-1] in (last, -1)
    return users[0] if keeps_rows else None


def _can_all_go(inner: list[Node], part: set[Node]) -> bool:
    return all(user in part or nodes.asks_for_shape(user) for node in inner for user in node.users)


def _longest_rotation(start: Node, width: int) -> tuple[list[Node], Rotation] | None:
    columns = _Columns(start, width)
    waiting, steps, found = set(nodes.value_users(start)), list[Node](), None
    while waiting and len(steps) < _MOST_STEPS and columns.follows(node := min(waiting)):
        waiting.remove(node)
        steps.append(node)
        if not waiting and (rotation := columns.rotation(node)) is not None:
            found = list(steps), rotation
        waiting.update(nodes.value_users(node))
    return found


def _each(function: Callable[..., Any], *arrays: Any) -> Any:
    return numpy.frompyfunc(function, len(arrays), 1)(*arrays)


def _negated(terms: frozenset[_Term]) -> frozenset[_Term]:
    return frozenset(each._replace(sign=-each.sign) for each in terms)


class _Columns:
    """For each step, an array of sets of terms. It has the step's dimensions after the rows'."""

    def __init__(self, start: Node, width: int) -> None:
        self._start, self._rows = start, nodes.shape(start)[:-1]
        self._values: dict[Node, Any] = {
            start: _each(lambda column: frozenset([_Term(1, column)]), numpy.arange(width))
        }

    def follows(self, node: Node) -> bool:
        try:
            found = self._values[node] = self._result(node)
        except (KeyError, TypeError, ValueError, IndexError):
            return False
        if not isinstance(found, numpy.ndarray):
            return isinstance(found, list)
        return nodes.is_tensor(node) and nodes.shape(node) == (*self._rows, *found.shape)

    def rotation(self, node: Node) -> Rotation | None:
        found = self._values[node]
        if isinstance(found, list) or found.shape != self._values[self._start].shape:
            return None
        tables = {term.column == 0: term.table for term in found[0]}
        cos, sin = tables.get(True), tables.get(False)
        if cos is None or sin is None or nodes.shape(cos)[-1] != nodes.shape(sin)[-1]:
            return None
        rotated = nodes.shape(cos)[-1]
        for interleaved in (False, True) if rotated % 2 == 0 else ():
            distance = 1 if interleaved else rotated // 2
            signs = [1 if c // distance % 2 else -1 for c in range(rotated)]
            turned = [
                {_Term(1, c, cos, c), _Term(sign, c - sign * distance, sin, c)}
                for c, sign in enumerate(signs)
            ]
            if list(found) == turned + [{_Term(1, c)} for c in range(rotated, len(found))]:
                return Rotation(cos, sin, interleaved)
        return None

    def _result(self, node: Node) -> Any:
        name = nodes.name(node)
        if nodes.is_in_place(node):
            raise ValueError
        if name == "mul":
            return self._product(node)
        if name == "contiguous" or nodes.is_exact_enough_cast(node, self._start):
            return self._values[node.all_input_nodes[0]]
        if (
            name in _RESHAPES
            and nodes.example(node).dtype == nodes.example(node.all_input_nodes[0]).dtype
        ):
            return self._values[node.all_input_nodes[0]].reshape(
                nodes.shape(node)[len(self._rows) :]
            )
        first, *others = map_arg(node.args, self._value)
        return getattr(self, f"_{name.strip('_')}", None)(
            first, *others, **map_arg(node.kwargs, self._value)
        )  # type: ignore[misc]

    def _value(self, node: Node) -> Any:
        if not nodes.is_size(node):
            return self._values[node]
        if not isinstance(size := nodes.exact(nodes.example(node)), int):
            raise TypeError
        return size

    def _product(self, node: Node) -> Any:
        own, table = sorted(node.all_input_nodes, key=lambda each: each not in self._values)
        values = self._values[own]
        is_table = table not in self._values and nodes.is_beside(table, own) and not node.kwargs
        if (
            not is_table
            or nodes.example(table).requires_grad
            or nodes.shape(table)[-1:] != values.shape
        ):
            raise TypeError

        def times(terms: frozenset[_Term], column: int) -> frozenset[_Term]:
            if any(each.table for each in terms):
                raise ValueError
            return frozenset(each._replace(table=table, table_column=column) for each in terms)

        return _each(times, values, numpy.arange(len(values)))

    def _axis(self, dim: int, rank: int) -> int:
        """In an array of that rank."""
        axis = dim + rank if dim < 0 else dim - len(self._rows)
        if axis < 0:
            raise IndexError
        return axis

    # PyTorch's operations, by their names and with their arguments.

    def _neg(self, x: Any) -> Any:
        return _each(_negated, x)

    def _add(self, a: Any, b: Any) -> Any:
        if any(_each(frozenset.intersection, a, b).flat):
            raise ValueError
        return _each(frozenset.union, a, b)

    def _sub(self, a: Any, b: Any) -> Any:
        return self._add(a, self._neg(b))

    def _getitem(self, x: Any, index: Any) -> Any:
        if isinstance(x, list):
            return x[index]
        if index[0] is not ... and index[: len(self._rows)] != (slice(None),) * len(self._rows):
            raise IndexError
        return x[index if index[0] is ... else index[len(self._rows) :]]

    def _chunk(self, x: Any, chunks: int, dim: int = 0) -> Any:
        return numpy.split(x, chunks, self._axis(dim, x.ndim))

    def _unbind(self, x: Any, dim: int = 0) -> Any:
        return list(numpy.moveaxis(x, self._axis(dim, x.ndim), 0))

    def _cat(self, parts: Any, dim: int = 0) -> Any:
        return numpy.concatenate(list(parts), self._axis(dim, parts[0].ndim))

    def _stack(self, parts: Any, dim: int = 0) -> Any:
        return numpy.stack(list(parts), self._axis(dim, parts[0].ndim + 1))
