"""What a patched module may compute. Each formula reads its operands from the module."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Identity, Module

from foldnorm._attributes import tensor_named
from foldnorm._binding import call


@dataclass(frozen=True)
class Activation:
    """The children of a norm-plus-activation layer: `drop`, and then `act`."""

    has_drop: bool
    act_class: type
    fusable: bool
    gate: str | None  # the kernels' name for `act`, if it is fusable

    def is_fused(self, module: Module) -> bool:
        """A child that has hooks, or has been replaced, must still be called."""
        children = module._modules
        return (
            self.fusable
            and _can_be_left_out(children["act"], self.act_class)
            and (not self.has_drop or _can_be_left_out(children["drop"], Identity))
        )

    def __call__(self, module: Module, x: Tensor) -> Tensor:
        if self.has_drop:
            x = module.drop(x)  # type: ignore[operator]
        output: Tensor = module.act(x)  # type: ignore[operator]
        return output


def _can_be_left_out(child: Module | None, expected: type) -> bool:
    return (
        child is not None
        and type(child) is expected
        and not child._forward_hooks
        and not child._forward_pre_hooks
        and not child._backward_hooks
        and not child._backward_pre_hooks
    )


@dataclass(frozen=True)
class Formula(ABC):
    """`weight`, `bias` and `eps` are the names of the module's attributes."""

    weight: str | None
    bias: str | None
    eps: str
    activation: Activation | None

    def takes(self, module: Module, x: Tensor) -> bool:
        """Other input is left to the module's own `forward`."""
        return x.dim() == 4

    @abstractmethod
    def __call__(
        self, module: Module, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...

    def _bias(self, module: Module) -> Tensor | None:
        return tensor_named(module, self.bias) if self.bias else None

    def _activated(self, module: Module, x: Tensor) -> Tensor:
        return x if self.activation is None else self.activation(module, x)


@dataclass(frozen=True)
class RowNorm(Formula):
    centered: bool
    weight_offset: float
    shape: tuple[int, ...] | None  # None: the weight's, or else the input's last dimension

    def takes(self, module: Module, x: Tensor) -> bool:
        if self.weight or self.shape is None:
            return True
        return tuple(x.shape[-len(self.shape) :]) == self.shape

    def __call__(
        self, module: Module, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        shape = (self.shape or x.shape[-1:]) if weight is None else weight.shape
        operands = (x, None, shape, weight, self._bias(module), getattr(module, self.eps))
        results = call("row_norm", *operands, self.centered, self.weight_offset, dtype)
        return self._activated(module, results[0])


@dataclass(frozen=True)
class ChannelNorm(Formula):
    centered: bool
    # A module that permutes gives channels-last results, and the layers after it count on that.
    permutes: bool

    def __call__(
        self, module: Module, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        operands = (weight, self._bias(module), getattr(module, self.eps), self.centered)
        if self.permutes and x.stride(1) != 1:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        return self._activated(module, call("channel_norm", x, *operands, dtype))


@dataclass(frozen=True)
class GroupNorm(Formula):
    def takes(self, module: Module, x: Tensor) -> bool:
        return True

    def __call__(
        self, module: Module, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        operands = (x, module.num_groups, weight, self._bias(module), getattr(module, self.eps))
        if self.activation is not None and self.activation.is_fused(module):
            output: Tensor = call("group_norm", *operands, self.activation.gate, dtype)
            return output
        return self._activated(module, call("group_norm", *operands, None, dtype))


@dataclass(frozen=True)
class SampleEvoNorm(Formula):
    spread: str | None
    has_v: bool

    def __call__(
        self, module: Module, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        v = gate = gated = None
        if self.has_v:
            v, gate = tensor_named(module, "v"), "silu"
        elif self.activation is not None and self.activation.is_fused(module):
            gate = self.activation.gate
        elif self.activation is not None:
            gated = self.activation(module, x.clone())  # it may work in place
        groups = module.groups if self.spread else 1
        operands = (x, groups, weight, self._bias(module), v, getattr(module, self.eps))
        return _as(call("evo_norm_s", *operands, gate, self.spread, gated), dtype)


@dataclass(frozen=True)
class BatchEvoNorm(Formula):
    variant: str

    def __call__(
        self, module: Module, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        v = tensor_named(module, "v") if self.variant == "B0" else None
        operands = (weight, self._bias(module), v, tensor_named(module, "running_var"))
        settings = (module.training, module.momentum, getattr(module, self.eps))
        return _as(call("evo_norm_b", x, self.variant, *operands, *settings), dtype)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
