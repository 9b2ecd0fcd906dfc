"""Reads an `activation` argument: what the kernels fuse, and what is applied after them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foldnorm._patching.observers import only_runs_forward

Activation = str | Callable[[Tensor], Tensor] | type[torch.nn.Module] | None

FUSED_ACTIVATIONS = (None, "silu", "relu", "gelu")
FUSED_SLOPED_ACTIVATIONS = (*FUSED_ACTIVATIONS, "leaky_relu")
_FUSED_MODULES: dict[type, str | None] = {
    torch.nn.Identity: None,
    torch.nn.SiLU: "silu",
    torch.nn.ReLU: "relu",
    torch.nn.GELU: "gelu",
}
# PyTorch's activations that need no argument, by their names without case and underscores.
_ACTIVATION_MODULES: dict[str, Callable[[], torch.nn.Module]] = {
    name.lower(): getattr(torch.nn, name)
    for name in (
        *("CELU", "ELU", "GELU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "Identity"),
        *("LeakyReLU", "LogSigmoid", "Mish", "ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid"),
        *("Softplus", "Softshrink", "Softsign", "Tanh", "Tanhshrink"),
    )
} | {"swish": torch.nn.SiLU, "gelutanh": lambda: torch.nn.GELU("tanh")}


def _activation_named(name: str) -> torch.nn.Module:
    make = _ACTIVATION_MODULES.get(name.lower().replace("_", ""))
    if make is None:
        raise ValueError(
            f"foldnorm: the activation '{name}' is unknown. Pass a module, or one of "
            f"{', '.join(sorted(_ACTIVATION_MODULES))}"
        )
    return make()


def as_callable(activation: Any) -> Callable[[Tensor], Tensor]:
    """A new module for a name or a module's class, and a module or function as it is."""
    if isinstance(activation, str):
        return _activation_named(activation)
    maker = activation.func if isinstance(activation, partial) else activation
    if isinstance(maker, type) and issubclass(maker, torch.nn.Module):
        activation = activation()
    elif not callable(activation):
        raise TypeError(
            "foldnorm: an activation must be a name, a function, a module or a module's class, "
            f"got {activation!r}"
        )
    function: Callable[[Tensor], Tensor] = activation
    return function


def held(activation: Activation, device: Any, dtype: torch.dtype | None) -> Activation:
    """For a module to keep: a fused name as it is, and anything else as a module or a function."""
    made = activation if activation in FUSED_SLOPED_ACTIVATIONS else as_callable(activation)
    if made is not activation and isinstance(made, torch.nn.Module):
        made.to(device=device, dtype=dtype)
    return made


def activated(activation: Activation, output: Tensor) -> Tensor:
    return output if activation is None else as_callable(activation)(output)


def as_fused(activation: Any) -> Any:
    """The name of a module that the kernels can stand in for, and anything else unchanged."""
    name = _FUSED_MODULES.get(type(activation), activation)
    if name is activation or not only_runs_forward(activation):
        return activation
    return activation if name == "gelu" and activation.approximate != "none" else name


def split_sloped(
    activation: Activation,
) -> tuple[str | None, float | None, Callable[[Tensor], Tensor] | None]:
    """As `split`, for the kernels that have a leaky ReLU too. Its slope comes after the name."""
    if activation in FUSED_SLOPED_ACTIVATIONS:
        return activation, None, None
    fused, after = split(activation)
    if type(after) is torch.nn.LeakyReLU and only_runs_forward(after):
        return "leaky_relu", float(after.negative_slope), None
    return fused, None, after


def split(activation: Activation) -> tuple[str | None, Callable[[Tensor], Tensor] | None]:
    """For one call: the name that the kernels get, and the function for their result."""
    found: Any = activation
    if activation not in FUSED_ACTIVATIONS:
        function = as_callable(activation)
        is_new = function is not activation
        if is_new and isinstance(function, torch.nn.Module) and list(function.parameters()):
            raise TypeError(
                f"foldnorm: the activation {type(function).__name__} has parameters, which would "
                "be made anew in each call. Pass an instance, and not its class"
            )
        found = as_fused(function)
    return (None, found) if callable(found) else (found, None)
