"""The segmentation losses as functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foldnorm._binding import call

Weight = Tensor | Sequence[float] | float


def _on_device_of(input: Tensor, weight: Weight | None) -> Tensor | None:
    if weight is None:
        return None
    if isinstance(weight, Tensor):
        return weight.to(input.device)
    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    return torch.tensor(weight, dtype=dtype, device=input.device)


def tanimoto_loss(
    input: Tensor,
    target: Tensor,
    *,
    activation: str | None = None,
    ignore_index: int | None = None,
    include_background: bool = True,
    weight: Weight | None = None,
    batch: bool = False,
    complement: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """1 - (Σpt + eps) / (Σp² + Σt² - Σpt + eps) for each sample and class, times `weight`.

    `input` is (N, C, ...), and `p` is `input` after `activation`: None, "sigmoid" or "softmax".
    `target` has the input's shape, or is integer class labels of shape (N, ...) or (N, 1, ...).
    Positions whose label is `ignore_index` are left out. `batch` sums over the samples too, and
    `complement` averages with the similarity of 1 - p and 1 - t. `reduction` is "mean", "sum" or
    "none". The result is float32, or float64 if an input is.
    """
    overlap = "tanimoto_with_complement" if complement else "tanimoto"
    classes = (ignore_index, include_background, _on_device_of(input, weight))
    loss: Tensor = call(
        "overlap_loss", input, target, overlap, activation, *classes, batch, eps, reduction
    )
    return loss


def dice_loss(
    input: Tensor,
    target: Tensor,
    *,
    squared: bool = False,
    activation: str | None = None,
    ignore_index: int | None = None,
    include_background: bool = True,
    weight: Weight | None = None,
    batch: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """1 - (2Σpt + eps) / (Σp + Σt + eps), with Σp² + Σt² below if `squared`.

    The other arguments are those of `tanimoto_loss`.
    """
    overlap = "squared_dice" if squared else "dice"
    classes = (ignore_index, include_background, _on_device_of(input, weight))
    loss: Tensor = call(
        "overlap_loss", input, target, overlap, activation, *classes, batch, eps, reduction
    )
    return loss
