"""The norms of (N, C, ...) tensors as functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foldnorm._binding import call
from foldnorm._patching.observers import only_runs_forward

Activation = str | Callable[[Tensor], Tensor] | type[torch.nn.Module] | None

FUSED_ACTIVATIONS = (None, "silu", "relu", "gelu")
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


def as_fused(activation: Any) -> Any:
    """The name of a module that the kernels can stand in for, and anything else unchanged."""
    name = _FUSED_MODULES.get(type(activation), activation)
    if name is activation or not only_runs_forward(activation):
        return activation
    return activation if name == "gelu" and activation.approximate != "none" else name


def _for_one_call(activation: Activation) -> Any:
    function = as_callable(activation)
    is_new = function is not activation
    if is_new and isinstance(function, torch.nn.Module) and list(function.parameters()):
        raise TypeError(
            f"foldnorm: the activation {type(function).__name__} has parameters, which would be "
            "made anew in each call. Pass an instance, and not its class"
        )
    return as_fused(function)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, and then `activation`. It keeps the input's memory format.

    "silu", "relu" and "gelu" are fused. Any other name, function, module or module's class is
    applied afterwards.
    """
    after = None
    if activation not in FUSED_ACTIVATIONS:
        found = _for_one_call(activation)
        after, activation = (found, None) if callable(found) else (None, found)
    output: Tensor = call("group_norm", input, num_groups, weight, bias, eps, activation, out_dtype)
    return output if after is None else after(output)


def layer_norm_2d(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """`layer_norm` over the C of (N, C, H, W). It keeps the input's memory format."""
    output: Tensor = call("channel_norm", input, weight, bias, eps, True, None)
    return output


def rms_norm_2d(input: Tensor, weight: Tensor | None = None, eps: float | None = 1e-6) -> Tensor:
    """`rms_norm` over the C of (N, C, H, W). It keeps the input's memory format."""
    output: Tensor = call("channel_norm", input, weight, None, eps, False, None)
    return output
