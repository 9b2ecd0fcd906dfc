"""Holds what `ModelNew` did in a trial against what `Model` did."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from foldnorm.cli.compare import trials
from foldnorm.cli.compare.calls import Caller, NoBackwardError, Outcome, Trial, summary
from foldnorm.cli.compare.closeness import Difference, Tolerance
from foldnorm.cli.compare.settings import Settings
from foldnorm.cli.compare.trees import dense, input_tensors
from foldnorm.cli.errors import UsageError

Attributes = list[tuple[torch.nn.Module, dict[str, Any]]]


class MismatchError(Exception):
    """`ModelNew` is wrong. The message says where."""


@dataclass
class Findings:
    outputs: list[Difference] = field(default_factory=list)
    gradients: list[Difference] = field(default_factory=list)
    within_noise: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Doubt:
    """A tensor beyond the tolerance, which may yet be `Model`'s own rounding."""

    name: str
    wanted: Tensor
    found: Tensor
    tolerance: Tolerance
    difference: Difference

    def counterpart(self, values: dict[str, Tensor]) -> Tensor | None:
        value = values.get(self.name)
        fits = value is not None and value.shape == self.wanted.shape
        return values[self.name].to(self.wanted.dtype) if fits else None

    def mismatch(self) -> MismatchError:
        return MismatchError(f"{self.name} differs in {self.difference}")


class Judge:
    def __init__(self, reference: Caller, solution: Caller, settings: Settings) -> None:
        self._reference = reference
        self._solution = solution
        self._settings = settings
        self.findings = Findings()

    def hold(self, trial: Trial) -> None:
        """Raises `MismatchError`, or `NoBackwardError` if either model has no gradients."""
        # The solution goes first: memory that it leaves unwritten cannot hold the answer yet.
        found = self._call_solution(trial)
        attributes = _attributes(self._reference.model)
        expected = self._call_reference(trial)
        if isinstance(found, Exception):
            raise found
        _check_reference(expected)
        _check_forms(expected.outputs, found.outputs)
        _check_writes(expected, found)
        if trial.backward:
            _check_has_backward(expected, found, trial)
        doubts = self._measure(expected, found)
        unexplained = self._beyond_noise(doubts, trial, expected, attributes) if doubts else []
        if unexplained:
            self._hold_against_float64(unexplained, trial, expected, attributes)
        self.findings.within_noise.update(doubt.name for doubt in doubts)

    def _measure(self, expected: Outcome, found: Outcome) -> list[_Doubt]:
        doubts = []
        own = _values(found, expected)
        for name, wanted in _values(expected, expected).items():
            is_output = name in expected.outputs
            tolerance = Tolerance(self._settings.rtol, self._settings.atol, is_output)
            difference = tolerance.measure(wanted, own[name])
            if difference.outside:
                # A clone, since Model may write its tensor again.
                doubts.append(_Doubt(name, wanted.clone(), own[name], tolerance, difference))
                if not tolerance.allows_noise(wanted):
                    raise doubts[-1].mismatch()
            if is_output:
                self.findings.outputs.append(difference)
            elif name not in expected.changed and not difference.outside:
                self.findings.gradients.append(difference)
        return doubts

    def _call_solution(self, trial: Trial) -> Outcome | Exception:
        """A failed backward is returned: it is the solution's fault only if `Model`'s works."""
        try:
            return self._solution.call(trial)
        except NoBackwardError as error:
            raise NoBackwardError(f"ModelNew has no backward ({error})") from error
        except RuntimeError as error:
            if not trial.backward or isinstance(error, torch.AcceleratorError):
                raise
            return error

    def _call_reference(self, trial: Trial) -> Outcome:
        try:
            return self._reference.call(trial)
        except (NoBackwardError, RuntimeError) as error:
            is_fatal = isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError))
            if not trial.backward or is_fatal:
                raise
            raise NoBackwardError(f"Model has no backward ({summary(error)})") from error

    def _beyond_noise(
        self, doubts: list[_Doubt], trial: Trial, expected: Outcome, attributes: Attributes
    ) -> list[_Doubt]:
        """At a kink, or where terms cancel, `Model` itself leaves the tolerance by rounding."""
        noise: dict[str, list[Difference]] = {doubt.name: [] for doubt in doubts}
        for nearby in trials.jittered(trial):
            values = _second_opinion(self._reference.call, nearby, expected, attributes)
            for doubt in doubts:
                if (value := doubt.counterpart(values)) is not None:
                    noise[doubt.name].append(doubt.tolerance.measure(doubt.wanted, value))
        return [each for each in doubts if not each.difference.is_within(noise[each.name])]

    def _hold_against_float64(
        self, doubts: list[_Doubt], trial: Trial, expected: Outcome, attributes: Attributes
    ) -> None:
        """A solution may be the more exact: some of PyTorch's kernels add up in 16 bits."""
        values = _second_opinion(self._reference.call_in_float64, trial, expected, attributes)
        for doubt in doubts:
            exact = doubt.counterpart(values)
            if exact is None or doubt.tolerance.measure(exact, doubt.found).outside:
                raise doubt.mismatch()


def _second_opinion(
    call: Callable[[Trial], Outcome], trial: Trial, expected: Outcome, attributes: Attributes
) -> dict[str, Tensor]:
    with _rewound(attributes), suppress(Exception):  # a call that Model refuses excuses nothing
        return _values(call(trial), expected)
    return {}


def _values(outcome: Outcome, expected: Outcome) -> dict[str, Tensor]:
    """All that is held to a tolerance. A missing gradient is a zero one."""
    values = {name: each for name, each in outcome.outputs.items() if isinstance(each, Tensor)}
    values |= outcome.changed
    for name, wanted in expected.gradients.items():
        own = outcome.gradients[name] if name in outcome.gradients else torch.zeros_like(wanted)
        # Autograd's NaN, as for a square root at 0, is nothing that a kernel must repeat.
        values[f"the gradient of {name}"] = own.where(wanted.isfinite(), 0)
    return values


def _check_reference(expected: Outcome) -> None:
    for name, leaf in expected.outputs.items():
        if not isinstance(leaf, (Tensor, str)):
            raise UsageError(f"Model's {name} is a {type(leaf).__name__}, which cannot be compared")
    tensors = [each for each in expected.outputs.values() if isinstance(each, Tensor)]
    if not any(each.numel() for each in tensors):
        raise UsageError("Model returns nothing to compare")
    if all(dense(each).isnan().all() for each in tensors):
        raise UsageError(
            "Model returns nothing but NaN; if random parameters do that, try --keep-parameters"
        )


def _form(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)} on {leaf.device}"
    return repr(leaf) if isinstance(leaf, str) else f"a {type(leaf).__name__}"


def _check_forms(expected: dict[str, Any], found: dict[str, Any]) -> None:
    if expected.keys() != found.keys():
        raise MismatchError(
            f"Model returns {', '.join(expected)}, but ModelNew {', '.join(found) or 'nothing'}"
        )
    for name in expected:
        if (theirs := _form(expected[name])) != (own := _form(found[name])):
            raise MismatchError(f"Model's {name} is {theirs}, but ModelNew's is {own}")


def _check_writes(expected: Outcome, found: Outcome) -> None:
    for name in found.overwritten:
        if name not in expected.overwritten:
            raise MismatchError(f"ModelNew overwrites the {name} of its call before")
    for name in found.changed:
        if name not in expected.changed:
            raise MismatchError(f"ModelNew changes {name}, which Model leaves alone")
    for name, wanted in expected.changed.items():
        if name not in found.changed:
            raise MismatchError(f"Model changes {name}, which ModelNew leaves alone")
        if wanted.shape != found.changed[name].shape:
            _check_forms({name: wanted}, {name: found.changed[name]})


def _check_has_backward(expected: Outcome, found: Outcome, trial: Trial) -> None:
    """Layers after a kernel without a backward still have gradients, but the inputs get none."""
    if not expected.reached:
        raise NoBackwardError("Model has no backward (it gives no gradient)")
    furthest = expected.reached.intersection(input_tensors(trial.inputs)) or expected.reached
    if furthest.isdisjoint(found.reached):
        raise NoBackwardError(f"ModelNew has no backward (no gradient reaches {min(furthest)})")


def _attributes(model: torch.nn.Module) -> Attributes:
    return [(module, dict(vars(module))) for module in model.modules()]


@contextmanager
def _rewound(attributes: Attributes) -> Iterator[None]:
    """Lets a model that carries state in plain attributes repeat a call, and stay in step."""
    now = [(module, dict(vars(module))) for module, _ in attributes]
    for module, values in attributes:
        vars(module).update(values)
    try:
        yield
    finally:
        for module, values in now:
            vars(module).update(values)
