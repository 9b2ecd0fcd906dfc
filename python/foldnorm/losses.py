"""The segmentation losses as functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foldnorm._binding import call, call_operator

Weight = Tensor | Sequence[float] | float
Eps = float | tuple[float, float]  # or those above and below the fraction
ProcessGroup = Any  # of `torch.distributed`, which a build of PyTorch may lack
_MASKED = -100  # what a masked position's target becomes, if there is no `ignore_index`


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
    eps: Eps = 1e-6,
    reduction: str = "mean",
    process_group: ProcessGroup = None,
) -> Tensor:
    """1 - (Σpt + eps) / (Σp² + Σt² - Σpt + eps) for each sample and class, times `weight`.

    `input` is (N, C, ...), and `p` is `input` after `activation`: None, "sigmoid" or "softmax".
    `target` has the input's shape, or is class labels of shape (N, ...) or (N, 1, ...). Positions
    whose label is `ignore_index` are left out. `batch` sums over the samples too, and with a
    `process_group` over those of all its ranks. `complement` averages with the similarity of 1 - p
    and 1 - t. `eps` may be a pair, for above and below. `reduction` is "mean", "sum" or "none". The
    result is float32, or float64 if an input is.
    """
    overlap = "tanimoto_with_complement" if complement else "tanimoto"
    summed = (input, target, overlap, activation, ignore_index, include_background)
    return _loss(summed, weight, batch, eps, reduction, process_group)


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
    eps: Eps = 1e-6,
    reduction: str = "mean",
    process_group: ProcessGroup = None,
) -> Tensor:
    """1 - (2Σpt + eps) / (Σp + Σt + eps), with Σp² + Σt² below if `squared`.

    The other arguments are those of `tanimoto_loss`.
    """
    overlap = "squared_dice" if squared else "dice"
    summed = (input, target, overlap, activation, ignore_index, include_background)
    return _loss(summed, weight, batch, eps, reduction, process_group)


def dice_ce_loss(
    input: Tensor,
    target: Tensor,
    *,
    dice_weight: float = 1.0,
    ce_weight: float = 1.0,
    class_weight: Weight | None = None,
    activation: str = "softmax",
    ignore_index: int | None = None,
    include_background: bool = True,
    squared: bool = False,
    batch: bool = False,
    eps: Eps = 1e-5,
    weight: Weight | None = None,
    process_group: ProcessGroup = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`dice_weight * dice_loss + ce_weight * cross entropy`, each a mean, in one pass over logits.

    The cross entropy is `F.cross_entropy`'s with `class_weight`, or under "sigmoid" the binary one
    with that as `pos_weight`. It always counts the background. Positions where `mask` is 0 are left
    out of both terms. The other arguments are those of `dice_loss`.
    """
    if mask is not None:
        target, ignore_index = _masked(input, target, mask, ignore_index)
    overlap = "squared_dice" if squared else "dice"
    summed = (input, target, overlap, activation, ignore_index, include_background)
    entropy = (float(dice_weight), float(ce_weight), _on_device_of(input, class_weight))
    return _loss(summed, weight, batch, eps, "mean", process_group, entropy)


def overlap_sums(
    input: Tensor, target: Tensor, *, activation: str | None = None, ignore_index: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """(Σpt, Σp, Σt), each (N, C), in one pass and with gradients. See `tanimoto_loss`."""
    summed = (input, target, "plain_sums", activation, ignore_index, True)
    sums = call("overlap_loss", *summed, None, False, 0.0, "unscored")
    shared, predicted, true = (each.contiguous() for each in sums.unbind(2))
    return shared, predicted, true


def _loss(
    summed: tuple[Any, ...],
    weight: Weight | None,
    batch: bool,
    eps: Eps,
    reduction: str,
    group: ProcessGroup,
    entropy: tuple[Any, ...] = (None, None, None),
) -> Tensor:
    """`summed` and `entropy` are the operator's first arguments and its last."""
    above, below = _pair(eps) if isinstance(eps, (tuple, list)) else (eps, None)
    weight = _on_device_of(summed[0], weight)
    if reduction == "unscored":
        raise ValueError("foldnorm: reduction is 'unscored', but must be 'mean', 'sum' or 'none'")
    if group is None:
        loss: Tensor = call(
            "overlap_loss", *summed, weight, batch, above, reduction, below, *entropy
        )
        return loss
    if not batch:
        raise ValueError("foldnorm: process_group adds up the batch's sums, so it needs batch=True")
    sums = call("overlap_loss", *summed, None, batch, above, "unscored", below, *entropy)
    overlap, include_background = summed[2], summed[5]
    scoring = (overlap, include_background, weight, batch, above, reduction, below, *entropy[:2])
    total = _SumOfRanks.apply(sums, group)  # type: ignore[no-untyped-call]
    score: Tensor = call_operator("score_overlap", total, *scoring)
    return score


class _SumOfRanks(torch.autograd.Function):
    """Each rank's sums reach every rank's loss. DDP's mean of the gradients is then the batch's."""

    @staticmethod
    def forward(context: Any, sums: Tensor, group: ProcessGroup) -> Tensor:
        context.group, total = group, sums.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _SumOfRanks.apply(gradients[0], context.group), None  # type: ignore[no-untyped-call]


def _pair(eps: Sequence[float]) -> tuple[float, float]:
    if len(eps) != 2:
        raise ValueError(
            f"foldnorm: eps is {eps}, but must be a number or (numerator, denominator)"
        )
    return float(eps[0]), float(eps[1])


def _on_device_of(input: Tensor, weight: Weight | None) -> Tensor | None:
    if weight is None:
        return None
    if isinstance(weight, Tensor):
        return weight.to(input.device)
    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    return torch.tensor(weight, dtype=dtype, device=input.device)


def _masked(
    input: Tensor, target: Tensor, mask: Tensor, ignore_index: int | None
) -> tuple[Tensor, int]:
    positions = (input.shape[0], *input.shape[2:])
    if mask.shape not in (positions, (positions[0], 1, *positions[1:])):
        raise ValueError(
            f"foldnorm: mask has shape {list(mask.shape)}, but must be {list(positions)} with or "
            "without a 1 for the classes"
        )
    ignored = _MASKED if ignore_index is None else ignore_index
    if not target.is_floating_point():
        is_short = target.element_size() == 1 and abs(ignored) < 2**15
        target = target.to(torch.int16 if is_short else torch.int64)
    counts = mask.reshape(positions) != 0
    is_like_input = target.dim() == input.dim()
    return torch.where(counts.unsqueeze(1) if is_like_input else counts, target, ignored), ignored
