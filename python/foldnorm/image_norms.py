"""The norms of (N, C, ...) tensors as functions."""

import torch
from torch import Tensor

from foldnorm._activations import Activation, split_sloped
from foldnorm._binding import call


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

    "silu", "relu", "gelu" and "leaky_relu" are fused, and PyTorch's modules for them. Any other
    name, function, module or module's class is applied afterwards.
    """
    fused, slope, after = split_sloped(activation)
    output: Tensor = call(
        "group_norm", input, num_groups, weight, bias, eps, fused, out_dtype, slope
    )
    return output if after is None else after(output)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, and then `activation` as in `group_norm`.

    It keeps the input's memory format.
    """
    fused, slope, after = split_sloped(activation)
    operands = (input, running_mean, running_var, weight, bias)
    output: Tensor = call(
        "instance_norm", *operands, use_input_stats, momentum, eps, fused, out_dtype, slope
    )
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
