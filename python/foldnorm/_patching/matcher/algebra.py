"""Expressions in a normal form, so that the many spellings of one formula compare equal.

An expression is a sum of terms, each a rational number times powers of atoms. What cancels in
mathematics leaves a trace: in floating point, `x + 1e9 - 1e9` and `y * x / x` do something.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

_MOST_TERMS = 256  # a norm has about ten, and products of sums grow without bound


class Unproven(BaseException):
    """Why code cannot be shown to be a formula. No `except Exception` in that code swallows it."""


@dataclass(frozen=True)
class Symbol:
    """An element of the input or of an operand."""

    name: str


@dataclass(frozen=True)
class Length:
    """A size of the input."""

    of: Hashable


@dataclass(frozen=True)
class Mean:
    of: "Expression"
    axes: frozenset[Hashable]


@dataclass(frozen=True)
class Base:
    """An expression under a root, or in a denominator."""

    of: "Expression"


@dataclass(frozen=True)
class Applied:
    """An elementwise function that the algebra does not look into."""

    function: str
    arguments: tuple["Expression", ...]
    options: str = ""


Atom = Symbol | Length | Mean | Base | Applied
Factors = frozenset[tuple[Atom, float]]


class Expression:
    def __init__(self, terms: Iterable[tuple[Factors, Fraction]] = ()) -> None:
        self.terms: dict[Factors, Fraction] = {}
        for factors, coefficient in terms:
            earlier = self.terms.get(factors)
            self.terms[factors] = coefficient if earlier is None else earlier + coefficient
        if len(self.terms) > _MOST_TERMS:
            raise Unproven("its arithmetic is longer than any norm's")
        self._hash = hash(frozenset(self.terms))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __add__(self, other: Any) -> "Expression":
        return Expression([*self.terms.items(), *expression(other).terms.items()])

    def __sub__(self, other: Any) -> "Expression":
        return self + expression(other) * -1

    def __mul__(self, other: Any) -> "Expression":
        other = expression(other)
        if self.is_constant and other.is_constant:
            return _number(self.constant_term * other.constant_term)
        ours, theirs = (each.terms or _ZERO for each in (self, other))
        return Expression(
            (_product(a, b), p * q) for a, p in ours.items() for b, q in theirs.items()
        )

    def __truediv__(self, other: Any) -> "Expression":
        return self * expression(other) ** -1

    def __pow__(self, power: float) -> "Expression":
        if power in (1, 2):
            return self if power == 1 else self * self
        if len(self.terms) == 1:
            ((factors, coefficient),) = self.terms.items()
            raised = frozenset((atom, own * power) for atom, own in factors)
            kinds = {type(atom) for atom, _ in factors}
            if coefficient and float(power).is_integer() and kinds <= {Base, Length}:
                return Expression([(raised, coefficient ** int(power))])
            if coefficient > 0 and kinds <= {Length}:
                return Expression([(raised, _rational(math.pow(coefficient, power)))])
        return _term([(Base(self), power)])

    @property
    def constant_term(self) -> Fraction:
        return self.terms.get(frozenset(), Fraction(0))

    @property
    def is_constant(self) -> bool:
        return not any(self.terms)

    def atoms(self) -> Iterator[Atom]:
        """At every depth, an outer one before those inside it."""
        for atom in {atom for factors in self.terms for atom, _ in factors}:
            yield atom
            for inner in _inside(atom):
                yield from inner.atoms()

    def replaced(self, replacement: Callable[[Atom], "Expression | None"]) -> "Expression":
        """With each atom for which `replacement` gives an expression exchanged for that."""

        def rebuilt(atom: Atom, power: float) -> Expression:
            if (found := replacement(atom)) is not None:
                return found**power
            if isinstance(atom, Base):
                return atom.of.replaced(replacement) ** power
            if isinstance(atom, Mean):
                return mean(atom.of.replaced(replacement), atom.axes) ** power
            if isinstance(atom, Applied):
                arguments = tuple(each.replaced(replacement) for each in atom.arguments)
                atom = Applied(atom.function, arguments, atom.options)
            return _term([(atom, power)])

        total = Expression()
        for factors, coefficient in self.terms.items():
            start = _term([], coefficient)
            total += math.prod((rebuilt(*each) for each in factors), start=start)
        return total

    def split(self, atom: Atom, power: float = 1) -> tuple["Expression", "Expression"]:
        """(a, b) such that this is `a * atom**power + b`."""
        factor, terms = (atom, power), self.terms.items()
        return (
            Expression((factors - {factor}, c) for factors, c in terms if factor in factors),
            Expression((factors, c) for factors, c in terms if factor not in factors),
        )


_ZERO: dict[Factors, Fraction] = {frozenset(): Fraction(0)}


def expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if isinstance(value, Atom):
        return _term([(value, 1)])
    if type(value) is int:
        return _number(Fraction(value))
    if not isinstance(value, Real) or not math.isfinite(value):
        raise Unproven(f"it computes with {value!r}, which is not a finite number")
    return _number(_rational(float(value)))


def applied(function: str, *arguments: Expression, options: str = "") -> Expression:
    return expression(Applied(function, arguments, options))


def mean(of: Expression, axes: frozenset[Hashable]) -> Expression:
    """Whatever is the same all along the axes moves out of the mean."""
    total = Expression()
    for factors, coefficient in of.terms.items():
        outside = {each for each in factors if _is_constant_along(each[0], axes)}
        inside = factors - outside
        term = _term(outside, coefficient)
        total += term * _mean_of(inside, axes) if inside else term
    return total


@functools.lru_cache(maxsize=64)  # the patterns ask for the same few again and again
def variance(of: Expression, axes: frozenset[Hashable]) -> Expression:
    """The biased one."""
    return mean(of**2, axes) - mean(of, axes) ** 2


@functools.lru_cache(maxsize=64)
def standardized(
    of: Expression, axes: frozenset[Hashable], eps: float, centered: bool
) -> Expression:
    if centered:
        return (of - mean(of, axes)) * (variance(of, axes) + eps) ** -0.5
    return of * (mean(of**2, axes) + eps) ** -0.5


def frozen(of: Expression, mean: Expression, variance: Expression, eps: float) -> Expression:
    """Standardized by statistics that are given."""
    return (of - mean) * (variance + eps) ** -0.5


def normalized(of: Expression, axes: frozenset[Hashable], eps: float) -> Expression:
    """Over its Euclidean length, or over `eps` if that is more."""
    return of * applied("inverse length", mean(of**2, axes), expression(eps))


def _term(factors: Iterable[tuple[Atom, float]], coefficient: Fraction = Fraction(1)) -> Expression:
    return Expression([(frozenset(factors), coefficient)])


def _number(value: Fraction) -> Expression:
    return _term([], value) if value else Expression()


def _rational(number: float) -> Fraction:
    """`total * (1 / 12)` is meant to be `total / 12`."""
    if 2**-53 < number < 1 and 1 / round(1 / number) == number:
        return Fraction(1, round(1 / number))
    return Fraction(number)


def _product(a: Factors, b: Factors) -> Factors:
    if not a or not b:
        return a or b
    powers = dict(a)
    for atom, power in b:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(each for each in powers.items() if each[1] or type(each[0]) is not Length)


def _inside(atom: Atom) -> tuple[Expression, ...]:
    if isinstance(atom, Applied):
        return atom.arguments
    return (atom.of,) if isinstance(atom, (Mean, Base)) else ()


def _is_constant_along(atom: Atom, axes: frozenset[Hashable]) -> bool:
    if isinstance(atom, Symbol):
        return False
    if isinstance(atom, Mean):
        return axes <= atom.axes
    inner = (factor for each in _inside(atom) for factors in each.terms for factor in factors)
    return all(_is_constant_along(each, axes) for each, _ in inner)


def _mean_of(factors: Factors, axes: frozenset[Hashable]) -> Mean:
    (atom, power), *others = factors
    if isinstance(atom, Mean) and power == 1 and not others:
        return Mean(atom.of, atom.axes | axes)
    return Mean(_term(factors), axes)
