"""Runs a module on random parameters and input, and tells whether a formula does the same."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn import Module

from foldnorm._attributes import tensor_named
from foldnorm._patching.formulas import Formula
from foldnorm._patching.stand_in import kind_of, own_attributes, stand_in

# Relative L2 errors. Many modules compute in float32 whatever they are given, and the first bound
# still tells a biased from an unbiased variance at a width of 100,000.
_TOLERANCES = {torch.float64: 4e-6, torch.float32: 4e-6, torch.bfloat16: 0.05}
_LARGE_SCALE, _LARGE_TOLERANCE = 1000.0, 0.01  # some formulas cancel there, and a clamp is coarse
_MOST_ELEMENTS = 1 << 21  # beyond the first shape, so that a huge norm is tried in seconds

Forward = Callable[[Module, Tensor], Tensor]


class StatefulError(Exception):
    """The module's `forward` has an effect that no formula has."""


@dataclass(frozen=True)
class Trial:
    shape: tuple[int, ...]
    scale: float
    training: bool
    dtype: torch.dtype


@dataclass(frozen=True)
class Outcome:
    input: Tensor
    output: Tensor
    effects: list[Tensor | None]  # gradients, buffers and the random state afterwards


def _shapes(features: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Of several ranks, with the features last and second. No other size equals theirs."""
    n, *sizes = [size for size in (2, 3, 5, 4, 7, 6, 9) if size not in features][:4]
    yield (n, *features)
    for count in (1, 2, 3):
        if n * math.prod(sizes[:count]) * math.prod(features) <= _MOST_ELEMENTS:
            yield (n, *sizes[:count], *features)
            yield (n, *features, *sizes[:count])


def _trials(features: tuple[int, ...], eps: float | None, dtype: torch.dtype) -> Iterator[Trial]:
    # The small scale shows where eps enters, and the large one shows a clamp.
    small = math.sqrt(abs(eps or torch.finfo(torch.float32).eps))
    scales = (1.0, small, _LARGE_SCALE)
    for shape, scale, training in product(_shapes(features), scales, (True, False)):
        yield Trial(shape, scale, training, dtype)
    if eps is None:  # its default may follow the dtype
        yield from (Trial(shape, 0.01, False, torch.bfloat16) for shape in _shapes(features))


def _run(forward: Forward, module: Module, trial: Trial) -> Outcome:
    generator = torch.Generator().manual_seed(0)
    drawn = {"generator": generator, "dtype": trial.dtype, "device": "cpu"}

    def randomized(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.detach().to("cpu", copy=True)
        values: Tensor = torch.rand(tensor.shape, **drawn)  # type: ignore[call-overload]
        if isinstance(tensor, torch.nn.Parameter):
            return values * 4 - 1.5  # both signs, and on both sides of 1
        return values + 0.5  # it may be a variance

    twin = stand_in(module, randomized).train(trial.training)
    x = (torch.randn(trial.shape, **drawn) + 0.5) * trial.scale  # type: ignore[call-overload]
    given = x.requires_grad_().clone()
    before = _state(twin)
    torch.default_generator.manual_seed(0)
    output = forward(twin, given)
    if not isinstance(output, Tensor) or output.shape != x.shape:
        raise ValueError("its result is not a tensor of the input's shape")
    if _state(twin) != before or not torch.equal(given, x):
        raise StatefulError
    leaves = [x, *(each for each in twin.parameters() if each.requires_grad)]
    incoming = torch.randn(trial.shape, **drawn)  # type: ignore[call-overload]
    gradients = torch.autograd.grad(output, leaves, incoming.to(output.dtype), allow_unused=True)
    return Outcome(x, output, [*gradients, *twin.buffers(), torch.rand(1, device="cpu")])


def _state(module: Module) -> object:
    attributes = own_attributes(module)
    sizes = [len(each) for each in attributes.values() if isinstance(each, (list, dict, set))]
    identities = {name: id(value) for name, value in attributes.items()}
    return kind_of(module), identities, sizes, random.getstate()


def observe(module: Module, features: tuple[int, ...], eps: float | None) -> dict[Trial, Outcome]:
    """What the module gives for each input that it accepts. If none, raises its first error."""
    errors: list[Exception] = []
    for dtype in (torch.float64, torch.float32):
        outcomes = {}
        for trial in _trials(features, eps, dtype):
            try:
                outcomes[trial] = _run(type(module).forward, module, trial)
            except StatefulError:
                raise
            except Exception as error:  # not a shape or dtype of this module's
                errors.append(error)
        if any(trial.dtype is dtype for trial in outcomes):
            return outcomes
    raise errors[0]


def agrees(formula: Formula, module: Module, outcomes: dict[Trial, Outcome]) -> bool:
    taken = {trial: seen for trial, seen in outcomes.items() if formula.takes(module, seen.input)}
    return bool(taken) and all(_repeats(formula, module, *each) for each in taken.items())


def _repeats(formula: Formula, module: Module, trial: Trial, seen: Outcome) -> bool:
    def forward(twin: Module, x: Tensor) -> Tensor:
        weight = tensor_named(twin, formula.weight) if formula.weight else None
        return formula(twin, x, weight, seen.output.dtype)

    try:
        ours = _run(forward, module, trial)
    except (RuntimeError, TypeError, ValueError, AttributeError):  # the operands do not fit it
        return False
    pairs = zip([seen.output, *seen.effects], [ours.output, *ours.effects], strict=True)
    # A gradient may be all cancellation, as in a group of one or two elements.
    noise = 1e-4 * (1 + 1 / trial.scale) * math.sqrt(seen.output.numel())
    tolerance = _LARGE_TOLERANCE if trial.scale == _LARGE_SCALE else _TOLERANCES[trial.dtype]
    return all(_is_close(*pair, tolerance, noise) for pair in pairs)


def _is_close(theirs: Tensor | None, ours: Tensor | None, tolerance: float, noise: float) -> bool:
    if theirs is None or ours is None:
        return theirs is ours
    theirs, ours = theirs.detach().double(), ours.detach().double()
    return bool((theirs - ours).norm() <= tolerance * (theirs.norm() + noise))
