"""Checks and times the providers of one case. docs/benchmarks.md has the method."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from foldnorm import _binding, plans
from foldnorm.cli import timing
from foldnorm.cli.bench import image_providers, providers
from foldnorm.cli.bench.cases import Case, Provider

MODES = ("forward", "train")
# Loose enough for peers that round every step to 16 bits, and far below any real mistake.
_MOST_ERROR = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}


@dataclass
class Result:
    case: Case
    # By mode, then by provider or "floor".
    microseconds: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # by provider


def step(
    provider: Provider, mode: str, inputs: Sequence[Tensor], gradients: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The outputs, and in training also the gradients of all inputs."""
    if mode == "forward":
        with torch.no_grad():
            return provider(*inputs)
    operands = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    outputs = provider(*operands)
    leaves = [tensor for tensor in operands if tensor.requires_grad]
    return (
        *(output.detach() for output in outputs),
        *torch.autograd.grad(outputs, leaves, gradients),
    )


def floor_microseconds(
    timer: timing.GraphTimer, traffic: int, sets: int, only_reads: bool, overlaps: bool
) -> float:
    """The time of a kernel that reads and writes `traffic` bytes in all."""
    words = -(-traffic // (16 if only_reads else 32)) * 4
    sources = [torch.randn(words, device="cuda") for _ in range(sets)]
    move = _binding.load().move_bytes_overlapping if overlaps else _binding.load().move_bytes
    return timer.microseconds(
        [
            partial(move, source, None if only_reads else torch.empty_like(source))
            for source in sources
        ]
    )


def _overlaps_previous_call(case: Case) -> tuple[bool, bool]:
    """Whether foldnorm's forward and backward launches do, so that their floors' must too."""
    provider = providers.make("foldnorm", case, torch.device("cuda"))
    assert provider is not None
    with plans.watch() as log:
        step(provider, "train", case.inputs("cuda"), case.output_gradients("cuda"))
    return "overlap=0" not in log[0].split(), "overlap=0" not in log[-1].split()


def floors(timer: timing.GraphTimer, case: Case) -> dict[str, float]:
    sets = timing.sets_to_outgrow_cache(case.input_bytes())
    overlaps = _overlaps_previous_call(case)
    forward = floor_microseconds(timer, case.forward_bytes(), sets, not case.is_norm, overlaps[0])
    backward = floor_microseconds(timer, case.backward_bytes(), sets, False, overlaps[1])
    return {"forward": forward, "train": forward + backward}


class Measurement:
    """Building one compiles and checks the providers. `finish` then times those that were right."""

    def __init__(
        self, case: Case, names: Sequence[str], modes: Sequence[str], device: torch.device
    ) -> None:
        self._case = case
        self._modes = modes
        self._device = device
        self._result = Result(case, {mode: {} for mode in modes})
        self._providers: dict[str, dict[str, Provider]] = {mode: {} for mode in modes}

        torch.manual_seed(0)
        inputs, gradients = case.inputs(device), case.output_gradients(device)
        if case.operator == "evoB0":
            gradients[0].masked_fill_(image_providers.evo_b0_kinks(inputs[0], inputs[-1]), 0)
        expected = self._expected(inputs, gradients)
        for name in names:
            try:
                if provider := providers.make(name, case, device):
                    for mode in modes:
                        self._check(step(provider, mode, inputs, gradients), expected)
                        self._providers[mode][name] = provider
            except Exception as error:  # a peer may refuse a shape in any way
                self._result.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][
                    :200
                ]

    def _expected(self, inputs: list[Tensor], gradients: list[Tensor]) -> tuple[Tensor, ...]:
        oracle = providers.make("eager", self._case, self._device)
        assert oracle is not None
        wide = [t.float() if t.is_floating_point() else t for t in inputs]
        return step(oracle, self._modes[-1], wide, [t.float() for t in gradients])

    def _check(self, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=False)):
            # The 1e-3 is for a result that cancels, like the gradient of a row of one element.
            error = ((ours - theirs).norm() / (theirs.norm() + 1e-3)).item()
            if not error <= _MOST_ERROR[self._case.dtype]:
                raise ArithmeticError(f"result {index} has a relative error of {error:.1e}")

    def finish(self) -> Result:
        if self._device.type == "cuda":
            self._time_on_gpu()
        else:
            self._time_on_cpu()
        return self._result

    def _time_on_gpu(self) -> None:
        timer = timing.GraphTimer()
        # A process's first graphs launch each kernel 0.2 to 0.4 µs sooner than all later ones.
        floors(timer, self._case)
        floor = floors(timer, self._case)
        count = timing.sets_to_outgrow_cache(self._case.input_bytes())
        sets = [
            (self._case.inputs("cuda"), self._case.output_gradients("cuda")) for _ in range(count)
        ]
        for mode, times in self._result.microseconds.items():
            times["floor"] = floor[mode]
            for name, provider in self._providers[mode].items():
                times[name] = timer.microseconds(
                    [partial(step, provider, mode, *each) for each in sets]
                )

    def _time_on_cpu(self) -> None:
        inputs, gradients = self._case.inputs("cpu"), self._case.output_gradients("cpu")
        for mode, times in self._result.microseconds.items():
            calls = [
                partial(step, provider, mode, inputs, gradients)
                for provider in self._providers[mode].values()
            ]
            times.update(
                zip(
                    self._providers[mode],
                    timing.wall_microseconds(calls, self._device),
                    strict=True,
                )
            )
