"""Calls one model on one trial, and records all that the call did."""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from foldnorm.cli import timing
from foldnorm.cli.compare.draws import seed_everything
from foldnorm.cli.compare.models import is_batch_counter, state_of
from foldnorm.cli.compare.trees import (
    InputMemory,
    dense,
    input_tensors,
    is_inexact,
    named_leaves,
    same_values,
)

# How PyTorch says that an operator has no derivative, where it raises a plain RuntimeError.
_NO_DERIVATIVE = ("no autograd formula", "is not implemented")


class NoBackwardError(Exception):
    """The model cannot be differentiated. The message says how that showed."""


@dataclass(frozen=True)
class Trial:
    inputs: Any
    state: dict[str, Tensor]  # parameters and buffers, by `Model`'s names
    seed: int  # the same dropout, and the same incoming gradients, for both models
    backward: bool = False
    reuses_memory: bool = False  # the inputs arrive in the tensors of the call before
    jitter: Callable[[Any], Any] | None = None  # for the incoming gradients


@dataclass
class Outcome:
    outputs: dict[str, Any]
    changed: dict[str, Tensor]  # the inputs, parameters and buffers that the call wrote
    overwritten: list[str]  # the outputs of the call before that it wrote
    gradients: dict[str, Tensor]  # of every input and parameter that asked for one
    reached: set[str]  # those that got one; the others' are zeros


class Caller:
    def __init__(self, model: Module, names: dict[str, str], device: torch.device) -> None:
        """`names` gives the model's own name for each of `Model`'s."""
        self.model = model
        self._names = names
        self._device = device
        self._memory = InputMemory(device)
        self._earlier: dict[str, Tensor] = {}

    def call(self, trial: Trial) -> Outcome:
        self._load(trial.state)
        inputs = self._place(trial)
        earlier = {name: (each, each.clone()) for name, each in self._earlier.items()}
        sources: dict[str, Tensor] = {}
        with _without_tf32(), torch.set_grad_enabled(trial.backward):
            if trial.backward:
                inputs, sources = _tracked(inputs, trial.inputs)
                sources |= {
                    name: each for name, each in self._state().items() if each.requires_grad
                }
            seed_everything(trial.seed)
            outputs = named_leaves(self._forward(inputs, trial.backward), "output")
            tensors = {name: each for name, each in outputs.items() if isinstance(each, Tensor)}
            given = _gradients(tensors, sources, trial) if trial.backward else {}
        timing.synchronize(self._device)
        self._earlier = {name: each.detach() for name, each in tensors.items()}
        before = input_tensors(trial.inputs) | trial.state
        changed = {
            name: each.detach().clone()
            for name, each in (input_tensors(inputs) | self._state()).items()
            if not is_batch_counter(name)
            and not (name in before and same_values(each, before[name]))
        }
        overwritten = [name for name, (now, then) in earlier.items() if not same_values(now, then)]
        zeros = {
            name: torch.zeros_like(dense(sources[name])) for name in sources if name not in given
        }
        return Outcome(outputs | self._earlier, changed, overwritten, given | zeros, set(given))

    def call_in_float64(self, trial: Trial) -> Outcome:
        """The call on a copy of the model."""
        inputs, state = tree_map_only(Tensor, _in_float64, (trial.inputs, trial.state))
        twin = Caller(copy.deepcopy(self.model).double(), self._names, self._device)
        return twin.call(replace(trial, inputs=inputs, state=state))

    def _state(self) -> dict[str, Tensor]:
        own = state_of(self.model)
        return {name: own[own_name] for name, own_name in self._names.items() if own_name in own}

    @torch.no_grad()
    def _load(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._state().items():
            if tensor.shape != state[name].shape:  # a cache that has grown
                tensor.data = state[name].to(tensor, copy=True)
            elif not same_values(tensor, state[name]):
                tensor.copy_(state[name])

    def _place(self, trial: Trial) -> Any:
        memory = self._memory if trial.reuses_memory else InputMemory(self._device)
        inputs = memory.filled(trial.inputs)
        self._memory = memory  # only now is the old one freed, so new tensors have new addresses
        return inputs

    def _forward(self, inputs: Any, backward: bool) -> Any:
        try:
            return self.model(*inputs)
        except Exception as error:
            if not backward or isinstance(error, torch.OutOfMemoryError):
                raise
            timing.synchronize(self._device)  # a fault on the GPU is no mere refusal
            raise NoBackwardError(f"it fails when gradients are on: {summary(error)}") from error


def _in_float64(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def summary(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _tracked(inputs: Any, originals: Any) -> tuple[Any, dict[str, Tensor]]:
    """Inputs that record gradients, and their sources: those that the file marks, or else all."""
    tensors = input_tensors(inputs)
    marked = [name for name, each in input_tensors(originals).items() if each.requires_grad]
    sources = {
        name: tensors[name].requires_grad_()
        for name in marked or tensors
        if is_inexact(tensors[name]) and tensors[name].layout == torch.strided
    }
    # Clones, since autograd lets no model work in place on a leaf.
    return tree_map_only(Tensor, torch.clone, inputs), sources


def _gradients(
    outputs: dict[str, Tensor], sources: dict[str, Tensor], trial: Trial
) -> dict[str, Tensor]:
    tracked = {name: each.to_dense() for name, each in outputs.items() if each.requires_grad}
    if not tracked or not sources:
        raise NoBackwardError("no output needs a gradient")
    incoming = []
    for name, output in tracked.items():
        # Random, since under a constant the gradient of a softmax or a norm is zero.
        seed = zlib.crc32(name.encode(), trial.seed)
        generator = torch.Generator(output.device).manual_seed(seed)
        drawn_as = torch.complex64 if output.is_complex() else torch.float32  # alike in any dtype
        drawn = output.new_empty(output.shape, dtype=drawn_as).normal_(generator=generator)
        incoming.append(drawn.to(output.dtype))
    if trial.jitter:
        incoming = trial.jitter(incoming)
    try:
        found = torch.autograd.grad(
            list(tracked.values()), list(sources.values()), incoming, allow_unused=True
        )
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or any(s in str(error) for s in _NO_DERIVATIVE):
            raise NoBackwardError(summary(error)) from error
        raise
    return {
        name: dense(each) for name, each in zip(sources, found, strict=True) if each is not None
    }


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32, which cuDNN uses by default, would make the reference the less exact of the two."""
    backends: Any = torch.backends
    # Only the newer settings can always be read, and only the older setters keep both in step.
    in_products = backends.cuda.matmul.fp32_precision == "tf32"
    in_convolutions = backends.cudnn.conv.fp32_precision == "tf32"
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("high" if in_products else "highest")
        backends.cudnn.allow_tf32 = in_convolutions
