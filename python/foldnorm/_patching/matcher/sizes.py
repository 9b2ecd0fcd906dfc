"""Symbolic shapes. Each dimension of a tensor is a run of axes, and one of size 1 has none.

The input has an axis for each dimension, named by its index, but two for the second one: `GROUP`
and `MEMBER`. An operand has axes of its own, until broadcasting lays them along the input's.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, NoReturn

from foldnorm._patching.matcher.algebra import Atom, Expression, Length, Unproven, expression

Dimension = tuple[Hashable, ...]
Dimensions = tuple[Dimension, ...]
GROUP, MEMBER = "group", "member"
CHANNELS: Dimension = (GROUP, MEMBER)
DEPENDS_ON_SIZE = "what it computes depends on a size of its input"
_ONE = expression(1)


class Sizes:
    """What the traced code has assumed of the input's sizes, and where each operand lies.

    A graph's sizes are `given`: each is a number, or a `Length` that only a run will know.
    """

    def __init__(self, rank: int, given: Sequence[Expression] = ()) -> None:
        self.input: Dimensions = tuple(CHANNELS if dim == 1 else (dim,) for dim in range(rank))
        self.given: dict[Hashable, Expression] = dict(enumerate(given))
        # By dimension, and the number of groups by `GROUP`.
        self.known: dict[Hashable, int] = {
            dim: int(size.constant_term) for dim, size in self.given.items() if size.is_constant
        }
        self._of_operands: dict[Hashable, int | Expression] = {}
        self._lengths: dict[Dimension, Expression] = {}
        self._laid_along: dict[Hashable, Dimension] = {}

    def operand(self, name: str, shape: Sequence[int | Expression]) -> Dimensions:
        self._of_operands |= {(name, dim): size for dim, size in enumerate(shape)}
        return tuple(() if size == 1 else ((name, dim),) for dim, size in enumerate(shape))

    def placed(self, axes: Iterable[Hashable]) -> Dimension:
        """With the axes of operands exchanged for those that they lie along."""
        along = self._laid_along
        return sum((self.placed(along[each]) if each in along else (each,) for each in axes), ())

    def length(self, axes: Iterable[Hashable]) -> Expression:
        if (axes := tuple(axes)) not in self._lengths:
            self._lengths[axes] = math.prod(map(self._length, axes), start=_ONE)
        return self._lengths[axes]

    def _length(self, axis: Hashable) -> Expression:
        if axis == MEMBER:
            return self._length(1) / Length(GROUP)
        return expression(self.given.get(axis, self._of_operands.get(axis, Length(axis))))

    def resolved(self, size: Expression, only: Hashable = None) -> Expression:
        def replacement(atom: Atom) -> Expression | None:
            if isinstance(atom, Length) and atom.of in self.known and only in (None, atom.of):
                return expression(self.known[atom.of])
            return None

        return size.replaced(replacement) if any(map(replacement, size.atoms())) else size

    def can_equal(self, a: Expression, b: Expression) -> bool:
        """Whether two sizes are equal, or become so by one more assumption, which is then made."""
        ratio = self.resolved(a) / self.resolved(b)
        if ratio.is_constant or len(ratio.terms) != 1:
            return ratio == _ONE
        ((((atom, power), *others), coefficient),) = ratio.terms.items()
        if others or not isinstance(atom, Length) or abs(power) != 1 or coefficient <= 0:
            return False
        size = coefficient ** -int(power)
        if size.denominator == 1:
            self.known[atom.of] = size.numerator
        return size.denominator == 1

    def assume(self, a: Expression, b: Any) -> None:
        if not self.can_equal(a, as_expression(b)):
            raise Unproven(f"{DEPENDS_ON_SIZE}, or its shapes do not fit each other")

    def broadcast(self, *shapes: Dimensions) -> Dimensions:
        merged: list[Dimension] = [()] * max(map(len, shapes))
        for shape in shapes:
            for index in range(-len(shape), 0):
                merged[index] = self._merged(self.placed(merged[index]), self.placed(shape[index]))
        axes = self.placed(sum(merged, ()))
        if len(set(axes)) != len(axes):
            raise Unproven("it pairs elements along one dimension with each other")
        return tuple(merged)

    def _merged(self, a: Dimension, b: Dimension) -> Dimension:
        if a == b or not a or not b:
            return a or b
        for own, other in ((a, b), (b, a)):
            if self._is_operands(own) and (other in self.input or self._is_operands(other)):
                self.assume(self.length(other), self.length(own))
                self._laid_along[own[0]] = other
                return other
        raise Unproven("it combines tensors whose dimensions do not correspond")

    def _is_operands(self, dimension: Dimension) -> bool:
        return len(dimension) == 1 and dimension[0] in self._of_operands

    def reshaped(self, shape: Dimensions, target: Sequence[Any]) -> Dimensions:
        axes = list(self.placed(sum(shape, ())))
        free = next((i for i, size in enumerate(target) if is_literally(size, -1)), len(target))
        before = [self._taken(axes, size, from_end=False) for size in target[:free]]
        after = [self._taken(axes, size, from_end=True) for size in target[:free:-1]]
        if free < len(target):
            return (*before, tuple(axes), *reversed(after))
        if axes:
            raise Unproven(DEPENDS_ON_SIZE)
        return tuple(before)

    def _taken(self, axes: list[Hashable], size: Any, from_end: bool) -> Dimension:
        """Removes a run of that size. Only a run from the start may split the channels."""
        if is_literally(size, 1) and not self._has_given_one(axes, from_end):
            return ()
        counts = range(1, len(axes) + 1)
        if from_end:
            runs = [tuple(axes[-count:]) for count in counts if axes[-count] != MEMBER]
        else:
            runs = [tuple(axes[:count]) for count in counts]
        run = self._run_of_size(runs, size)
        axes[:] = [axis for axis in axes if axis not in run]
        return run

    def _has_given_one(self, axes: list[Hashable], from_end: bool) -> bool:
        """In a graph, a literal 1 may be the size of a dimension of the input."""
        outermost = axes[-1 if from_end else 0] if axes else None
        dim = 1 if outermost == (MEMBER if from_end else GROUP) else outermost
        return self.given.get(dim) == _ONE

    def expanded(self, shape: Dimensions, target: Sequence[Any]) -> Dimensions:
        axes = sum(self.input, ())
        runs = [axes[start:end] for end in range(len(axes) + 1) for start in reversed(range(end))]
        padded = ((),) * (len(target) - len(shape)) + shape
        wanted: list[Dimension] = []
        for own, size in zip(padded, target, strict=True):
            if is_literally(size, -1) or (is_literally(size, 1) and (own or not self.given)):
                wanted.append(own)
            elif own or not self.given:
                wanted.append(self._run_of_size([own] if own else runs, size))
            else:  # a number does not say which of two equal sizes it is, so take the next axes
                wanted.append(self._taken(self._axes_after(wanted), size, from_end=False))
        return self.broadcast(shape, tuple(wanted))

    def _axes_after(self, dimensions: Sequence[Dimension]) -> list[Hashable]:
        used = self.placed(sum(dimensions, ()))
        return [axis for axis in sum(self.input, ()) if axis not in used]

    def _run_of_size(self, runs: list[Dimension], size: Any) -> Dimension:
        """The one that needs the fewest assumptions."""
        tests: list[Callable[[Expression, Expression], bool]] = [
            operator.eq,
            lambda a, b: self.resolved(a, GROUP) == self.resolved(b, GROUP),
            lambda a, b: self.resolved(a) == self.resolved(b),
            self.can_equal,
        ]
        wanted = as_expression(size)
        for test in tests:
            for run in runs:
                if test(self.length(run), wanted):
                    return run
        raise Unproven("it reshapes a tensor as none of foldnorm's formulas does")

    def number(self, size: Expression) -> Any:
        """What the traced code gets for a size."""
        if not size.is_constant:
            return Size(self, size)
        value = size.constant_term
        return value.numerator if value.denominator == 1 else float(value)


def _arithmetic(function: Callable[[Any, Any], Expression], swapped: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, (Size, Real)):
            return NotImplemented
        operands = (self.value, as_expression(other))
        return self.sizes.number(function(*(operands[::-1] if swapped else operands)))

    return method


class Size:
    """A number that depends on the input's sizes. Code may compute with it, but not branch."""

    def __init__(self, sizes: Sizes, value: Expression) -> None:
        self.sizes, self.value = sizes, value

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, swapped=True)

    def __pow__(self, power: float) -> Any:
        return self.sizes.number(self.value**power)

    def __floordiv__(self, groups: Any) -> Any:
        return (self - self % groups) / groups

    def __mod__(self, groups: Any) -> int:
        if self.value != self.sizes.length(CHANNELS) or not isinstance(groups, Integral):
            self._refuse()
        self.sizes.assume(self.sizes.length([GROUP]), groups)
        return 0

    def __eq__(self, other: object) -> bool:
        """Follows the equal branch. The match fails unless its formula needs that size too."""
        if not isinstance(other, (Size, Real)):
            return NotImplemented
        self.sizes.assume(self.value, other)
        return True

    def _refuse(self, *_: object) -> NoReturn:
        raise Unproven(DEPENDS_ON_SIZE)

    __bool__ = __index__ = __float__ = __hash__ = __str__ = __repr__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __rfloordiv__ = __rmod__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> Any:
        """Its presence gets a size past PyTorch's parser of arguments, to the tensor beside it."""
        return NotImplemented


def as_expression(number: Any) -> Expression:
    return number.value if isinstance(number, Size) else expression(number)


def is_literally(size: Any, number: int) -> bool:
    return isinstance(size, Integral) and int(size) == number
