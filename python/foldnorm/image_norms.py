"""The norms of (N, C, ...) tensors as functions."""

from collections.abc import Callable

import torch
from torch import Tensor

from foldnorm._binding import call

Activation = str | Callable[[Tensor], Tensor] | None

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


def activation_named(name: str) -> torch.nn.Module:
    make = _ACTIVATION_MODULES.get(name.lower().replace("_", ""))
    if make is None:
        raise ValueError(
            f"foldnorm: the activation '{name}' is unknown. Pass a module, or one of "
            f"{', '.join(sorted(_ACTIVATION_MODULES))}"
        )
    return make()


def as_fused(activation: Activation) -> Activation:
    """The name of a module that the kernels can stand in for, and anything else unchanged."""
    if getattr(activation, "approximate", "none") != "none":
        return activation
    return _FUSED_MODULES.get(type(activation), activation)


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

    "silu", "relu" and "gelu" are fused. Any other name, module or function is applied afterwards.
    """
    after = None
    if activation not in FUSED_ACTIVATIONS:
        activation = as_fused(
            activation_named(activation) if isinstance(activation, str) else activation
        )
        if callable(activation):
            after, activation = activation, None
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
