"""The trials that both models go through."""

import random
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from foldnorm.cli.compare import draws
from foldnorm.cli.compare.calls import Trial
from foldnorm.cli.compare.models import Built

# Three, and their opposites: a value at a kink then crosses it in one of them, almost surely.
_JITTER_DIRECTIONS = 3
# Must carry a value across a kink from as far as another order of summation can.
_ROUNDINGS_FOR_GRADIENTS = 32


class Trials:
    def __init__(
        self,
        get_inputs: Callable[[], Any],
        reference: Built,
        paired: Container[str],
        seeds: random.Random,
        repeats_inputs: bool,
    ) -> None:
        self._get_inputs = get_inputs
        self._reference = reference
        self._seeds = seeds
        self._repeats_inputs = repeats_inputs
        # Other buffers are tables and masks, which a solution may compute for itself.
        self._drawn = {
            name
            for name in reference.initial
            if reference.is_parameter(name)
            or name.rpartition(".")[2].startswith("running_")
            or (name in paired and reference.constant(name) is not None)
        }

    @property
    def draws_state(self) -> bool:
        return bool(self._drawn)

    def forward(self, keep_parameters: bool) -> Iterator[Trial]:
        """New values at new addresses, then nothing new but the inputs' values, then all new."""
        state = self._state(keep_parameters)
        yield Trial(self._inputs(), state, self._seed())
        yield Trial(self._inputs(), state, self._seed(), reuses_memory=True)
        yield Trial(self._inputs(), self._state(keep_parameters), self._seed())

    def backward(self, keep_parameters: bool) -> Iterator[Trial]:
        for _ in range(2):  # the second shows a backward that uses what the first one saved
            yield Trial(self._inputs(), self._state(keep_parameters), self._seed(), backward=True)

    def _seed(self) -> int:
        return next_seed(self._seeds)

    def _inputs(self) -> Any:
        draws.seed_everything(self._seed())
        inputs = self._get_inputs()
        if not self._repeats_inputs:
            return inputs
        draws.seed_everything(self._seed())
        return draws.varied_inputs(inputs)

    def _state(self, keep_parameters: bool) -> dict[str, Tensor]:
        draws.seed_everything(self._seed())
        return {
            name: draws.drawn_like(each) if name in self._drawn and not keep_parameters else each
            for name, each in self._reference.initial.items()
        }


def next_seed(seeds: random.Random) -> int:
    return seeds.getrandbits(32)  # the most that NumPy takes


def jittered(trial: Trial) -> Iterator[Trial]:
    """The trial again, with its values moved about as far as rounding moves them."""
    roundings = _ROUNDINGS_FOR_GRADIENTS if trial.backward else 1
    seeds = random.Random(trial.seed)
    for _ in range(_JITTER_DIRECTIONS):
        seed = next_seed(seeds)
        for sign in (1, -1):
            jitter = partial(draws.jittered, roundings=roundings, seed=seed, sign=sign)
            inputs, state = jitter((trial.inputs, trial.state))
            yield replace(trial, inputs=inputs, state=state, jitter=jitter)
