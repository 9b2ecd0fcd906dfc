"""The norms of (N, C, ...) tensors as functions."""

import torch
from torch import Tensor

from foldnorm._activations import Activation, split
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

    "silu", "relu" and "gelu" are fused. Any other name, function, module or module's class is
    applied afterwards.
    """
    fused, after = split(activation)
    output: Tensor = call("group_norm", input, num_groups, weight, bias, eps, fused, out_dtype)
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
