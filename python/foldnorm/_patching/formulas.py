"""What the kernels compute. A formula names its operands, and is called with them in that order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foldnorm._binding import call
from foldnorm._patching.layouts import Order, channels_last, inverse, laid_out

DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})
Operands = tuple[Any, ...]
Run = Callable[[Tensor, Operands], Tensor]


@dataclass(frozen=True)
class Formula(ABC):
    weight: str | None
    bias: str | None
    eps: float
    dtype: torch.dtype

    def operands(self) -> tuple[str | None, ...]:
        return self.weight, self.bias

    def updated(self) -> Collection[str]:
        """The operands that it writes to."""
        return ()

    def features(self, rank: int) -> range:
        """The dimensions of the input that its operands lie along."""
        return range(1, 2)

    @abstractmethod
    def run(self, x: Tensor, operands: Operands) -> Tensor: ...

    def in_order(self, given: Order | None, wanted: Order) -> Run:
        """`run`, for input in the `given` order, with a result in the `wanted` one."""
        if given == wanted and wanted in _image_orders(len(wanted)):  # the kernels keep those
            return self.run
        return _OutputLaidOut(self.run, wanted, inverse(wanted)).run


def _image_orders(rank: int) -> list[Order]:
    return [tuple(range(rank)), *([channels_last(rank)] if rank in (4, 5) else [])]


@dataclass(frozen=True)
class RowNorm(Formula):
    centered: bool
    weight_offset: float
    count: int  # of normalized dimensions
    shape: tuple[int, ...] | None  # None: whatever the input's is

    def features(self, rank: int) -> range:
        return range(rank - self.count, rank)

    def run(self, x: Tensor, operands: Operands) -> Tensor:
        shape = self.shape or x.shape[-self.count :]
        results: list[Tensor] = call(
            "row_norm",
            x,
            None,
            shape,
            operands[0],
            operands[1],
            self.eps,
            self.centered,
            self.weight_offset,
            self.dtype,
        )
        return results[0]

    def in_order(self, given: Order | None, wanted: Order) -> Run:
        contiguous = tuple(range(len(wanted)))
        if wanted == contiguous:
            return self.run
        keeps_rows = wanted[-self.count :] == contiguous[-self.count :]
        return (_Permuted if keeps_rows else _OutputLaidOut)(self.run, wanted, inverse(wanted)).run


@dataclass(frozen=True)
class ChannelNorm(Formula):
    centered: bool

    def run(self, x: Tensor, operands: Operands) -> Tensor:
        output: Tensor = call(
            "channel_norm", x, operands[0], operands[1], self.eps, self.centered, self.dtype
        )
        return output

    def in_order(self, given: Order | None, wanted: Order) -> Run:
        if given != wanted == channels_last(4):  # where the kernels are at their quickest
            return _InputLaidOut(self.run, wanted, inverse(wanted)).run
        return super().in_order(given, wanted)


@dataclass(frozen=True)
class GroupNorm(Formula):
    groups: int
    gate: str | None

    def run(self, x: Tensor, operands: Operands) -> Tensor:
        output: Tensor = call(
            "group_norm", x, self.groups, operands[0], operands[1], self.eps, self.gate, self.dtype
        )
        return output

    def in_order(self, given: Order | None, wanted: Order) -> Run:
        """Channels-last stays so, though PyTorch's CUDA operator would give NCHW."""
        return (
            self.run if given in _image_orders(len(wanted))[1:] else super().in_order(given, wanted)
        )


@dataclass(frozen=True)
class SampleEvoNorm(Formula):
    groups: int = 1
    spread: str | None = None
    gate: str | None = None
    v: str | None = None
    unfused_gate: str | None = None  # a function of the input that has no effect but its result

    def operands(self) -> tuple[str | None, ...]:
        return self.weight, self.bias, self.v, self.unfused_gate

    def run(self, x: Tensor, operands: Operands) -> Tensor:
        gated = None if operands[3] is None else operands[3](x)
        settings = (self.eps, self.gate, self.spread, gated)
        if x.dtype is not self.dtype:
            x = _widened(x, self.dtype)
        return _as(call("evo_norm_s", x, self.groups, *operands[:3], *settings), self.dtype)


@dataclass(frozen=True)
class BatchEvoNorm(Formula):
    variant: str
    v: str | None
    running_var: str
    training: bool
    momentum: float

    def operands(self) -> tuple[str | None, ...]:
        return self.weight, self.bias, self.v, self.running_var

    def updated(self) -> Collection[str]:
        return (self.running_var,) if self.training else ()

    def run(self, x: Tensor, operands: Operands) -> Tensor:
        settings = (self.training, self.momentum, self.eps)
        if x.dtype is not self.dtype:
            x = _widened(x, self.dtype)
        return _as(call("evo_norm_b", x, self.variant, *operands[:4], *settings), self.dtype)


def _widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The EvoNorms' kernels round to their input's dtype."""
    return x.to(torch.promote_types(x.dtype, dtype))


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


@dataclass(frozen=True)
class _Reordered:
    inner: Run
    order: Order
    back: Order


class _Permuted(_Reordered):
    def run(self, x: Tensor, operands: Operands) -> Tensor:
        return self.inner(x.permute(self.order), operands).permute(self.back)


class _InputLaidOut(_Reordered):
    def run(self, x: Tensor, operands: Operands) -> Tensor:
        return self.inner(laid_out(x, self.order, self.back), operands)


class _OutputLaidOut(_Reordered):
    def run(self, x: Tensor, operands: Operands) -> Tensor:
        return laid_out(self.inner(x, operands), self.order, self.back)


@dataclass(frozen=True)
class Followed:
    """A formula, and then the functions that are the last `count` operands."""

    inner: Run
    count: int

    def run(self, x: Tensor, operands: Operands) -> Tensor:
        x = self.inner(x, operands)
        for function in operands[-self.count :]:
            x = function(x)
        return x
