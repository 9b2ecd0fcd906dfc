"""The norms of (N, C, ...) tensors as functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foldnorm._activations import Activation, split, split_sloped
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
    input_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(norm(input + input_bias) * (1 + scale) + shift + residual)`, where `norm` is
    `torch.nn.functional.group_norm`. It keeps the input's memory format.

    `input_bias`, `scale` and `shift` are (C) or (N, C), with or without trailing ones, and
    `residual` has the input's shape. "silu", "relu", "gelu" and "leaky_relu" are fused, and
    PyTorch's modules for them. Any other name, function, module or module's class is applied
    afterwards.
    """
    fused, slope, after = (None, None, None) if activation is None else split_sloped(activation)
    output: Tensor = call(
        "group_norm", input, num_groups, weight, bias, eps, fused, out_dtype, slope,
        input_bias, residual, scale, shift,
    )  # fmt: skip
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
    input_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, with the neighbours that `group_norm` explains."""
    fused, slope, after = split_sloped(activation)
    norm = (input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    output: Tensor = call("instance_norm", *norm, fused, out_dtype, slope, input_bias, residual)
    return output if after is None else after(output)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
    input_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, with the neighbours that `group_norm` explains."""
    fused, slope, after = split_sloped(activation)
    norm = (input, running_mean, running_var, weight, bias, training, momentum, eps)
    output: Tensor = call("batch_norm", *norm, fused, out_dtype, slope, input_bias, residual)
    return output if after is None else after(output)


def layer_norm_2d(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    activation: Activation = None,
) -> Tensor:
    """`layer_norm` over the C of (N, C, ...). It keeps the input's memory format."""
    fused, after = (None, None) if activation is None else split(activation)
    output: Tensor = call("channel_norm", input, weight, bias, eps, True, None, fused)
    return output if after is None else after(output)


def rms_norm_2d(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = 1e-6,
    *,
    activation: Activation = None,
) -> Tensor:
    """`rms_norm` over the C of (N, C, ...). It keeps the input's memory format."""
    fused, after = (None, None) if activation is None else split(activation)
    output: Tensor = call("channel_norm", input, weight, None, eps, False, None, fused)
    return output if after is None else after(output)


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12
) -> Tensor:
    """`torch.nn.functional.normalize`. The kernels take `p=2` over the second or last dimension."""
    rank, output = input.dim(), None
    if p == 2 and input.is_floating_point() and isinstance(dim, int) and rank > 0:
        if dim in (-1, rank - 1):
            row = (input, None, input.shape[-1:], None, None, eps, False, 0.0)
            output = call("row_norm", *row, None, None, 1.0)[0]
        elif rank > 1 and dim in (1, 1 - rank):
            output = call("channel_norm", input, None, None, eps, False, None, None, 1.0)
    return torch.nn.functional.normalize(input, p, dim, eps) if output is None else output  # type: ignore[arg-type]
