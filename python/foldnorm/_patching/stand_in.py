"""Copies of a module that can be run without any effect on it, or on the code around it."""

import copy
import random
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import _disable_current_modes

# Hooks, tables of tensors and children, and the like: what every module has.
_MACHINERY = frozenset(vars(Module())) | {"_compiled_call_impl"}


def own_attributes(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MACHINERY}


def stand_in(module: Module, make: Callable[[Tensor], Tensor]) -> Module:
    """A module of the same class and settings, with no hooks and `make(tensor)` for each tensor."""
    twin = object.__new__(type(module))
    Module.__init__(twin)
    for name, value in own_attributes(module).items():
        if isinstance(value, Tensor):
            value = make(value)
        vars(twin)[name] = copy.copy(value) if isinstance(value, (list, dict, set)) else value
    for name, parameter in module._parameters.items():
        twin._parameters[name] = None if parameter is None else _parameter(make(parameter))
    for name, buffer in module._buffers.items():
        twin._buffers[name] = None if buffer is None else make(buffer)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else stand_in(child, make)
    return twin


def _parameter(tensor: Tensor) -> Parameter:
    return Parameter(tensor, requires_grad=tensor.is_floating_point())


def kind_of(module: Module) -> Hashable | None:
    """Equal for modules that differ only in their tensors' values. None if that cannot be told."""
    try:
        return _kind(module)
    except (TypeError, RecursionError):
        return None


def _kind(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Module):
        tables = (own_attributes(value), value._parameters, value._buffers, value._modules)
        return type(value), type(value).forward, _kind(tables)
    if isinstance(value, Tensor) and value.is_floating_point():
        return Tensor, tuple(value.shape)
    if isinstance(value, dict):
        return _kind(list(value.items()))
    if isinstance(value, (tuple, list)):
        return tuple(_kind(each) for each in value)
    if value is None or isinstance(value, (int, float, str, torch.dtype)):
        return type(value), value
    raise TypeError(type(value))


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides what runs from tracers, modes and transforms, and restores the random state."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch_state, python_state = torch.get_rng_state(), random.getstate()
        try:
            yield
        finally:
            torch.set_rng_state(torch_state)
            random.setstate(python_state)
