"""What the kernels compute. A formula has its settings, and the names of its operands."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})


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
    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        """The name of its operator under `torch.ops.foldnorm`, and then the arguments."""


@dataclass(frozen=True)
class RowNorm(Formula):
    centered: bool
    weight_offset: float
    count: int  # of normalized dimensions

    def features(self, rank: int) -> range:
        return range(rank - self.count, rank)

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        """The normalized shape comes after the operands."""
        weight, bias, shape = operands
        settings = (self.eps, self.centered, self.weight_offset, self.dtype)
        return "row_norm", x, None, shape, weight, bias, *settings


@dataclass(frozen=True)
class ChannelNorm(Formula):
    centered: bool

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        return "channel_norm", x, *operands, self.eps, self.centered, self.dtype


@dataclass(frozen=True)
class GroupNorm(Formula):
    groups: int
    gate: str | None

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        return "group_norm", x, self.groups, *operands, self.eps, self.gate, self.dtype


class EvoNorm(Formula):
    """Its operator takes no dtype, and gives the input's."""


@dataclass(frozen=True)
class SampleEvoNorm(EvoNorm):
    groups: int = 1
    spread: str | None = None
    gate: str | None = None
    v: str | None = None
    unfused_gate: str | None = None  # a pure function of the input; the operand is its result

    def operands(self) -> tuple[str | None, ...]:
        return self.weight, self.bias, self.v, self.unfused_gate

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        *parameters, gated = operands
        return "evo_norm_s", x, self.groups, *parameters, self.eps, self.gate, self.spread, gated


@dataclass(frozen=True)
class BatchEvoNorm(EvoNorm):
    variant: str
    v: str | None
    running_var: str
    training: bool
    momentum: float

    def operands(self) -> tuple[str | None, ...]:
        return self.weight, self.bias, self.v, self.running_var

    def updated(self) -> Collection[str]:
        return (self.running_var,) if self.training else ()

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        return "evo_norm_b", x, self.variant, *operands, self.training, self.momentum, self.eps
