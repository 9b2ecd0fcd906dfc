"""The segmentation losses as modules."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from foldnorm._attributes import tensor_named
from foldnorm.losses import Eps, ProcessGroup, Weight, dice_ce_loss, dice_loss, tanimoto_loss


class _OverlapLoss(torch.nn.Module):
    weight: Tensor | None
    process_group: ProcessGroup = None  # a stored module may be without one
    _MONAI_KEYS: ClassVar[dict[str, str]] = {"class_weight": "weight"}

    def __init__(
        self,
        activation: str | None,
        ignore_index: int | None,
        include_background: bool,
        weight: Weight | None,
        batch: bool,
        eps: Eps,
        reduction: str,
        process_group: ProcessGroup,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.ignore_index = ignore_index
        self.include_background = include_background
        self.batch = batch
        self.eps = eps
        self.reduction = reduction
        self.process_group = process_group
        self._keep("weight", weight)

    def _keep(self, name: str, weight: Weight | None) -> None:
        if isinstance(weight, torch.nn.Parameter):
            self.register_parameter(name, weight)
        else:
            self.register_buffer(name, None if weight is None else torch.as_tensor(weight))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for theirs, ours in self._MONAI_KEYS.items():
            if prefix + theirs in state:
                state[prefix + ours] = state.pop(prefix + theirs)
        for name, own in self.named_buffers(recurse=False):
            if own.dim() == 0 and prefix + name in state:  # MONAI repeats it for each class
                self.register_buffer(name, own.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *rest)

    def _options(self) -> dict[str, Any]:
        return {
            "activation": self.activation,
            "ignore_index": self.ignore_index,
            "include_background": self.include_background,
            "batch": self.batch,
            "eps": self.eps,
            "reduction": self.reduction,
        } | ({} if self.process_group is None else {"process_group": self.process_group})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class TanimotoLoss(_OverlapLoss):
    """`foldnorm.tanimoto_loss` of an input and a target. `weight` is kept as a buffer."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            activation,
            ignore_index,
            include_background,
            weight,
            batch,
            eps,
            reduction,
            process_group,
        )
        self.complement = complement

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "complement": self.complement}

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return tanimoto_loss(input, target, weight=tensor_named(self, "weight"), **self._options())


class DiceLoss(_OverlapLoss):
    """`foldnorm.dice_loss` of an input and a target. `weight` is kept as a buffer."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            activation,
            ignore_index,
            include_background,
            weight,
            batch,
            eps,
            reduction,
            process_group,
        )
        self.squared = squared

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "squared": self.squared}

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return dice_loss(input, target, weight=tensor_named(self, "weight"), **self._options())


class DiceCELoss(_OverlapLoss):
    """`foldnorm.dice_ce_loss` of logits and a target. Both weights are kept as buffers."""

    _MONAI_KEYS: ClassVar[dict[str, str]] = {
        "dice.class_weight": "weight",
        "cross_entropy.weight": "class_weight",
        "binary_cross_entropy.pos_weight": "class_weight",
    }

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            activation, ignore_index, include_background, weight, batch, eps, "mean", process_group
        )
        self.dice_weight = dice_weight
        self.ce_weight = ce_weight
        self.squared = squared
        self._keep("class_weight", class_weight)

    def _options(self) -> dict[str, Any]:
        shared = {name: each for name, each in super()._options().items() if name != "reduction"}
        return {
            "dice_weight": self.dice_weight,
            "ce_weight": self.ce_weight,
            **shared,
            "squared": self.squared,
        }

    def forward(self, input: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        weight, class_weight = tensor_named(self, "weight"), tensor_named(self, "class_weight")
        return dice_ce_loss(
            input, target, weight=weight, class_weight=class_weight, mask=mask, **self._options()
        )
