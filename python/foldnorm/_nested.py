"""The row norms on nested tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def row_norm(
    call: Callable[..., list[Tensor]], x: Any, residual: Any, shape: Sequence[int], *rest: Any
) -> list[Tensor]:
    if residual is not None and (not residual.is_nested or residual.layout != x.layout):
        raise ValueError("foldnorm: input is a nested tensor, so residual must be one like it")
    is_jagged = x.layout == torch.jagged
    if len(shape) >= x.dim() - (x._ragged_idx if is_jagged else 0):
        raise ValueError(
            f"foldnorm: normalized_shape is {list(shape)}, but must cover only the regular last "
            "dimensions of a nested input"
        )
    if not is_jagged:
        residuals = [None] * x.size(0) if residual is None else residual.unbind()
        pairs = zip(x.unbind(), residuals, strict=True)
        results = zip(*(call("row_norm", *pair, shape, *rest) for pair in pairs), strict=True)
        return [torch.nested.as_nested_tensor(list(parts)) for parts in results]

    if residual is not None and residual.shape != x.shape:
        raise ValueError(
            f"foldnorm: residual has shape {list(residual.shape)}, but must have the input's, "
            f"{list(x.shape)}"
        )
    added = None if residual is None else residual.values()
    lengths = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}
    return [
        torch.nested.nested_tensor_from_jagged(
            values, x.offsets(), x.lengths(), x._ragged_idx, **lengths
        )
        for values in call("row_norm", x.values(), added, shape, *rest)
    ]
