"""Finds the formula that an expression is.

Each pattern guesses its operands and constants from the expression's parts, writes its formula with
them, and compares the two whole. So a bad guess can miss a match, but never make one.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any, TypeVar

import torch

from foldnorm._patching import formulas
from foldnorm._patching.formulas import Formula, Running, RunningNorm
from foldnorm._patching.matcher import algebra
from foldnorm._patching.matcher.algebra import (
    Applied,
    Atom,
    Base,
    Expression,
    Mean,
    Symbol,
    Unproven,
    applied,
    expression,
)
from foldnorm._patching.matcher.sizes import CHANNELS, DEPENDS_ON_SIZE, GROUP, MEMBER, Sizes
from foldnorm._patching.matcher.trace import INPUT, OTHER, Trace, Value

OTHER_SHAPE = "its result does not have the input's shape"
_Kind = TypeVar("_Kind")
_X = expression(INPUT)
_OPERAND_DTYPES = formulas.DTYPES | {torch.float64}
_POSITIONS: frozenset[Hashable] = frozenset({2, 3})
_GATES: dict[str | None, Callable[[Expression], Expression]] = {
    None: lambda z: z,
    "silu": lambda z: z * applied("sigmoid", z),
    "relu": lambda z: applied("relu", z),
    "gelu": lambda z: applied("gelu", z),
}


@dataclass(frozen=True)
class _Affine:
    """core * (weight + offset) + bias"""

    core: Expression
    weight: str | None
    bias: str | None
    offset: float


@dataclass(frozen=True)
class _Spread:
    """The root of eps plus a variance, or plus a mean square if it is not centered."""

    base: Base
    axes: frozenset[Hashable]
    eps: float
    centered: bool


@dataclass(frozen=True)
class _Fold:
    """What a row norm or a channel norm is made of."""

    axes: frozenset[Hashable]
    eps: float
    centered: bool
    length: float | None = None


def match(result: Value, gates: Mapping[Expression, str]) -> Formula:
    """The formula of a trace's result. `gates` names functions of the input that it may call."""
    trace, dtype = result.trace, result.sample.dtype
    sizes = trace.sizes
    if tuple(map(sizes.placed, result.dimensions)) != sizes.input:
        raise Unproven(OTHER_SHAPE)
    _check_roundings(result)
    whole = sizes.resolved(result.expression)
    found = list(_Patterns(trace, dtype, gates).formulas(whole))
    if not found:
        used = " and ".join(sorted({each.function for each in _atoms(whole, Applied)}))
        raise Unproven(
            f"its arithmetic{f', with {used},' if used else ''} differs from each of foldnorm's "
            "formulas"
        )
    formula = next((each for each in found if _needs_all_assumed(each, sizes)), None)
    if formula is None:
        raise Unproven(DEPENDS_ON_SIZE)
    if changed := trace.updates.keys() - formula.updated():
        raise Unproven(f"it changes its {changed.pop()}")
    for name, operand in trace.operands.items():
        if name in formula.operands() and operand.sample.dtype not in _OPERAND_DTYPES:
            raise Unproven(f"its {name} is of {operand.sample.dtype}")
    return formula


def match_similarity(result: Value) -> formulas.Similarity:
    """For a trace with a second input."""
    _check_roundings(result)
    sizes, whole, y = result.trace.sizes, result.expression, expression(OTHER)
    for base, axes in product(_atoms(whole, Base), {each.axes for each in _atoms(whole, Mean)}):
        xy, xx, yy = (algebra.mean(a, axes) * sizes.length(axes) for a in (_X * y, _X**2, y**2))
        above, below = whole.split(base, -1)[0].constant_term, base.of.constant_term
        if whole != (xy + float(above)) / (xx + yy - xy + float(below)):
            continue
        dims = tuple(dim for dim, own in enumerate(sizes.input) if axes.issuperset(own))
        left = [() if dim in dims else own for dim, own in enumerate(sizes.input)]
        for keepdim, shape in ((False, tuple(filter(None, left))), (True, tuple(left))):
            if result.dimensions == shape and GROUP not in sizes.known:
                dtype = result.sample.dtype
                return formulas.Similarity(dims, keepdim, float(above), float(below), dtype)
    raise Unproven("its arithmetic differs from each of foldnorm's formulas")


def _check_roundings(result: Value) -> None:
    trace, dtype = result.trace, result.sample.dtype
    exact_enough = {trace.input.sample.dtype, dtype, torch.float32, torch.float64}
    if lossy := trace.rounded_to - exact_enough or {dtype} - formulas.DTYPES:
        raise Unproven(f"it rounds to {lossy.pop()}")


def _needs_all_assumed(formula: Formula, sizes: Sizes) -> bool:
    """Any other assumption about a size came from a branch, whose other side was not seen."""
    groups, needed = getattr(formula, "groups", None), formula.features(len(sizes.input))
    assumed = sizes.known.keys() - sizes.given.keys()
    return assumed <= {*needed, GROUP} and sizes.known.get(GROUP, groups) == groups


def _atoms(whole: Expression, kind: type[_Kind]) -> list[_Kind]:
    return list(dict.fromkeys(each for each in whole.atoms() if isinstance(each, kind)))


def _operands(whole: Expression) -> list[str]:
    return [each.name for each in _atoms(whole, Symbol) if each != INPUT]


def _affine_forms(whole: Expression) -> Iterator[_Affine]:
    names = _operands(whole)
    for bias in (None, *names):
        scaled = whole
        if bias is not None:
            factor, scaled = whole.split(Symbol(bias))
            if factor != expression(1):
                continue
        yield _Affine(scaled, None, bias, 0.0)
        for weight in names:
            core, rest = scaled.split(Symbol(weight))
            if not rest.terms or rest == core:
                yield _Affine(core, weight, bias, 1.0 if rest.terms else 0.0)


def _spreads(whole: Expression) -> Iterator[_Spread]:
    for base in _atoms(whole, Base):
        eps = float(base.of.constant_term)
        for axes in {each.axes for each in _atoms(base.of, Mean)}:
            if base.of == algebra.variance(_X, axes) + eps:
                yield _Spread(base, axes, eps, centered=True)
            elif base.of == algebra.mean(_X**2, axes) + eps:
                yield _Spread(base, axes, eps, centered=False)


def _standardization(core: Expression) -> _Spread | None:
    for spread in _spreads(core):
        if core == algebra.standardized(_X, spread.axes, spread.eps, spread.centered):
            return spread
    return None


def _fold(core: Expression) -> _Fold | None:
    if (spread := _standardization(core)) is not None:
        return _Fold(spread.axes, spread.eps, spread.centered)
    for atom, mean in product(_atoms(core, Applied), _atoms(core, Mean)):
        eps, length = (float(max(e.terms.values(), default=0)) for e in (atom.arguments[-1], core))
        unit = algebra.normalized(_X, mean.axes, eps)
        if length > 0 and core.terms.keys() == unit.terms.keys():
            return _Fold(mean.axes, eps, False, length)
    return None


def _without_detach(atom: Atom) -> Expression | None:
    if isinstance(atom, Applied) and atom.function == "detach":
        return atom.arguments[0].replaced(_without_detach)
    return None


class _Patterns:
    def __init__(self, trace: Trace, dtype: torch.dtype, gates: Mapping[Expression, str]) -> None:
        self._trace, self._sizes, self._dtype, self._gates = trace, trace.sizes, dtype, gates
        self._rank = len(trace.sizes.input)

    def formulas(self, whole: Expression) -> Iterator[Formula]:
        for form in _affine_forms(whole):
            yield from self._row_norm(form, gate=None)
            if self._is_for_each_channel(form):
                yield from self._image_norms(form, gate=None)
                if self._rank == 4:
                    yield from self._sample_evo_norm(form)
                    yield from self._batch_evo_norm(form)
        for atom, gate in product(_atoms(whole, Applied), ("silu", "relu", "gelu")):
            if whole == _GATES[gate](atom.arguments[0]):
                for form in _affine_forms(atom.arguments[0]):
                    rows = list(self._row_norm(form, gate))
                    if rows and self._sizes.given:
                        continue  # in a graph it is found without the gate, which is a neighbour
                    if self._is_for_each_channel(form):
                        yield from self._image_norms(form, gate)
                    yield from rows

    def _image_norms(self, form: _Affine, gate: str | None) -> Iterator[Formula]:
        if self._trace.measured is not None:
            yield from self._measuring_norm(form, gate, *self._trace.measured)
        else:
            yield from self._group_norm(form, gate)
            yield from self._channel_norm(form, gate)
            yield from self._frozen_batch_norm(form, gate)

    def _lie_along(self, dims: range, *names: str | None) -> bool:
        """Whether each operand has one value for each position in those dimensions, in order."""
        sizes = self._sizes
        wanted = [sizes.input[dim] for dim in dims if sizes.known.get(dim) != 1]
        operands = [self._trace.operands[name] for name in names if name is not None]
        return all([sizes.placed(d) for d in each.dimensions if d] == wanted for each in operands)

    def _is_for_each_channel(self, form: _Affine, *more: str | None) -> bool:
        if self._rank < 2 or form.offset:
            return False
        return self._lie_along(range(1, 2), form.weight, form.bias, *more)

    def _groups(self, axes: frozenset[Hashable]) -> int | None:
        """The number of groups, if the axes are those of one."""
        positions = frozenset(range(2, self._rank))
        known = self._sizes.known
        counts = {positions: known.get(1), positions | {MEMBER}: known.get(GROUP)}
        return (counts | {positions.union(CHANNELS): 1}).get(axes)

    def _row_norm(self, form: _Affine, gate: str | None) -> Iterator[Formula]:
        if (fold := _fold(form.core)) is None or self._trace.measured is not None:
            return
        common = (form.weight, form.bias, fold.eps, self._dtype, fold.centered)
        for count, leading in product(range(1, self._rank + 1), (0, 1)):
            # A weight for each head has one more dimension. One for each row would be a scale.
            dims = range(self._rank - count - leading, self._rank)
            is_row = fold.axes == frozenset(sum(self._sizes.input[-count:], ()))
            is_possible = not leading or (dims.start > 0 and not fold.length)
            if is_row and is_possible and self._lie_along(dims, form.weight, form.bias):
                options: dict[str, Any] = {"gate": gate, "length": fold.length, "leading": leading}
                yield formulas.RowNorm(*common, form.offset, count, **options)

    def _channel_norm(self, form: _Affine, gate: str | None) -> Iterator[Formula]:
        if (fold := _fold(form.core)) is not None and fold.axes == frozenset(CHANNELS):
            common = (form.weight, form.bias, fold.eps, self._dtype, fold.centered)
            yield formulas.ChannelNorm(*common, gate=gate, length=fold.length)

    def _group_norm(self, form: _Affine, gate: str | None) -> Iterator[Formula]:
        spread = _standardization(form.core)
        if spread is not None and spread.centered and (groups := self._groups(spread.axes)):
            common = (form.weight, form.bias, spread.eps, self._dtype)
            yield formulas.GroupNorm(*common, groups, gate=gate)

    def _measuring_norm(
        self,
        form: _Affine,
        gate: str | None,
        kind: type[RunningNorm],
        running: Running,
    ) -> Iterator[Formula]:
        spread = _standardization(form.core)
        if spread is None or not spread.centered or spread.axes != kind.axes(self._rank):
            return
        updates, operands = self._trace.updates, self._trace.operands
        counters = (name for name in updates if not operands[name].sample.is_floating_point())
        counter = next((n for n in counters if updates[n] == expression(Symbol(n)) + 1), None)
        moved = [name for name in (running.mean, running.variance) if name is not None]
        if all(updates[name] == applied("moved", expression(Symbol(name))) for name in moved):
            yield kind(form.weight, form.bias, spread.eps, self._dtype, running, counter, gate=gate)

    def _frozen_batch_norm(self, form: _Affine, gate: str | None) -> Iterator[Formula]:
        names = [n for n in _operands(form.core) if self._is_for_each_channel(form, n)]
        for base, (mean, variance) in product(_atoms(form.core, Base), permutations(names, 2)):
            eps = float(base.of.constant_term)
            given = expression(Symbol(mean)), expression(Symbol(variance))
            if form.core == algebra.frozen(_X, *given, eps):
                running = Running(mean, variance, measures=False)
                yield formulas.BatchNorm(
                    form.weight, form.bias, eps, self._dtype, running, gate=gate
                )

    def _sample_evo_norm(self, form: _Affine) -> Iterator[Formula]:
        if form.core == _X and form.weight and form.bias:
            yield formulas.SampleEvoNorm(form.weight, form.bias, 0.0, self._dtype)
        for spread in _spreads(form.core):
            gated, rest = form.core.split(spread.base, -0.5)
            if rest.terms or not (groups := self._groups(spread.axes)):
                continue
            kind = "std" if spread.centered else "rms"
            common = (form.weight, form.bias, spread.eps, self._dtype, groups, kind)
            for gate, function in _GATES.items():
                if gated == function(_X):
                    yield formulas.SampleEvoNorm(*common, gate=gate)
            for v in _operands(gated):
                is_gate = gated == _X * applied("sigmoid", _X * Symbol(v))
                if is_gate and self._is_for_each_channel(form, v):
                    yield formulas.SampleEvoNorm(*common, gate="silu", v=v)
            if gated in self._gates:
                yield formulas.SampleEvoNorm(*common, unfused_gate=self._gates[gated])

    def _batch_evo_norm(self, form: _Affine) -> Iterator[Formula]:
        names = [n for n in self._trace.operands if self._is_for_each_channel(form, n)]
        batch_variance = algebra.variance(_X, _POSITIONS | {0})
        for spread, running in product(_spreads(form.core), names):
            if spread.axes != _POSITIONS:
                continue
            training = running in self._trace.updates
            momentum = self._momentum(running, batch_variance) if training else 0.0
            if momentum is None:
                continue
            variance = batch_variance if training else expression(Symbol(running))
            left, instance = (variance + spread.eps) ** 0.5, spread.base.of**0.5
            rights: dict[tuple[str, str | None], Expression] = (
                {("B0", v): _X * Symbol(v) + instance for v in names}
                if spread.centered
                else {("B1", None): (_X + 1) * instance, ("B2", None): instance - _X}
            )
            for (variant, v), right in rights.items():
                orders = ((left, right), (right, left))
                if any(form.core == _X / applied("maximum", *pair) for pair in orders):
                    common = (form.weight, form.bias, spread.eps, self._dtype)
                    yield formulas.BatchEvoNorm(*common, variant, v, running, training, momentum)

    def _momentum(self, running: str, batch_variance: Expression) -> float | None:
        """That of an update toward the unbiased variance."""
        update = self._trace.updates[running].replaced(_without_detach)
        count = self._sizes.length(_POSITIONS | {0})
        unbiased = batch_variance * count / (count - 1)
        largest = max(unbiased.terms, key=unbiased.terms.__getitem__)
        momentum = float(update.terms.get(largest, 0) / unbiased.terms[largest])
        moved = expression(Symbol(running)) * (1 - momentum) + unbiased * momentum
        # A graph holds count / (count - 1) as a rounded number.
        is_same = update.terms.keys() == moved.terms.keys() and all(
            math.isclose(factor, moved.terms[term], rel_tol=1e-12)
            for term, factor in update.terms.items()
        )
        return momentum if is_same else None
