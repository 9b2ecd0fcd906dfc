"""What the kernels compute. A formula has its settings, and the names of its operands."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})
_WIDEST_INDUCTOR_ROW = 8192  # from 16,384 its code trains in twice the kernels' time
_WIDEST_RAGGED_ROW = 1024  # beyond, it reads a row twice and one element at a time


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

    @property
    @abstractmethod
    def title(self) -> str:
        """Its name in a report."""

    @abstractmethod
    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        """The name of its operator under `torch.ops.foldnorm`, and then the arguments."""


@dataclass(frozen=True)
class Gated(Formula):
    """Its operator can apply an activation."""

    gate: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Folded(Gated):
    """A LayerNorm or an RMSNorm. With a `length` it is `length * normalize(x, eps=eps)`."""

    centered: bool
    length: float | None = field(default=None, kw_only=True)

    @property
    def title(self) -> str:
        return "normalize" if self.length else "layer_norm" if self.centered else "rms_norm"


@dataclass(frozen=True)
class RowNorm(Folded):
    weight_offset: float
    count: int  # of normalized dimensions
    leading: int = field(default=0, kw_only=True)  # before those, along which its operands lie too
    SIDES = ("scale", "shift", "gate")  # which may follow its operator's arguments

    def features(self, rank: int) -> range:
        return range(rank - self.count - self.leading, rank)

    @property
    def is_plain_rms(self) -> bool:
        return not (self.centered or self.bias or self.gate or self.length)

    def operator(self, x: Any, *operands: Any, residual: Any = None) -> tuple[Any, ...]:
        """The normalized shape comes after the operands."""
        weight, bias, shape = operands
        settings = (self.eps, self.centered, self.weight_offset, self.dtype, self.gate, self.length)
        return "row_norm", x, residual, shape, weight, bias, *settings

    def operator_of_stream(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        """Its second result is the input, whose gradient the backward pass then adds."""
        weight, bias, shape = operands
        settings = (self.eps, self.centered, self.weight_offset, self.dtype)
        return "row_norm_of_stream", x, shape, weight, bias, *settings


@dataclass(frozen=True)
class RmsNormWith(Formula):
    """An operator of its own, whose operands are those of `norm` and then its sides."""

    norm: RowNorm
    title = "rms_norm"

    def features(self, rank: int) -> range:
        return self.norm.features(rank)


@dataclass(frozen=True)
class GatedNorm(RmsNormWith):
    opening: str
    is_after: bool  # the gate, after the norm

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        weight, _, shape, gate = operands
        settings = (self.eps, self.opening, self.is_after, self.norm.weight_offset, self.dtype)
        return "gated_rms_norm", x, gate, shape, weight, *settings


@dataclass(frozen=True)
class RotaryNorm(RmsNormWith):
    interleaved: bool

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        weight, _, _, cos, sin = operands
        settings = (self.eps, self.interleaved, self.norm.weight_offset, self.dtype)
        return "rotary_rms_norm", x, weight, cos, sin, *settings


@dataclass(frozen=True)
class ChannelNorm(Folded):
    @property
    def title(self) -> str:
        return super().title + ("" if self.length else "_2d")

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        settings = (self.eps, self.centered, self.dtype, self.gate, self.length)
        return "channel_norm", x, *operands, *settings


@dataclass(frozen=True)
class ImageNorm(Gated):
    """Its activation may be a leaky ReLU, and it keeps channels-last input channels-last.

    The `SIDES` that it takes may follow its operator's arguments.
    """

    SIDES = ("input_bias", "residual", "scale", "shift")
    negative_slope: float | None = field(default=None, kw_only=True)

    def last_arguments(self) -> tuple[Any, ...]:
        return self.eps, self.gate, self.dtype, self.negative_slope


@dataclass(frozen=True)
class GroupNorm(ImageNorm):
    groups: int
    title = "group_norm"

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        return "group_norm", x, self.groups, *operands, *self.last_arguments()


@dataclass(frozen=True)
class Running:
    """The running statistics of a call."""

    mean: str | None = None
    variance: str | None = None
    measures: bool = True  # it takes the input's statistics, and moves these toward them
    momentum: float = 0.0


@dataclass(frozen=True)
class RunningNorm(ImageNorm):
    running: Running
    counter: str | None = None  # of batches; the caller of the operator adds 1 to it

    @staticmethod
    def axes(rank: int) -> frozenset[Hashable]:
        """The dimensions that it measures along."""
        return frozenset(range(2, rank))

    def operands(self) -> tuple[str | None, ...]:
        return self.running.mean, self.running.variance, self.weight, self.bias

    def updated(self) -> Collection[str]:
        moved = (self.running.mean, self.running.variance) if self.running.measures else ()
        return [name for name in (*moved, self.counter) if name is not None]

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        settings = (self.running.measures, self.running.momentum, *self.last_arguments())
        return self.title, x, *operands, *settings


class InstanceNorm(RunningNorm):
    title = "instance_norm"


class BatchNorm(RunningNorm):
    title = "batch_norm"

    @staticmethod
    def axes(rank: int) -> frozenset[Hashable]:
        return frozenset((0, *range(2, rank)))


class EvoNorm(Formula):
    """Its operator takes no dtype, and gives the input's."""


@dataclass(frozen=True)
class SampleEvoNorm(EvoNorm):
    groups: int = 1
    spread: str | None = None
    gate: str | None = None
    v: str | None = None
    unfused_gate: str | None = None  # a pure function of the input; the operand is its result
    title = "evo_norm_s"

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
    title = "evo_norm_b"

    def operands(self) -> tuple[str | None, ...]:
        return self.weight, self.bias, self.v, self.running_var

    def updated(self) -> Collection[str]:
        return (self.running_var,) if self.training else ()

    def operator(self, x: Any, *operands: Any) -> tuple[Any, ...]:
        return "evo_norm_b", x, self.variant, *operands, self.training, self.momentum, self.eps


@dataclass(frozen=True)
class Similarity:
    """(Σxy + above) / (Σx² + Σy² - Σxy + below)"""

    dims: tuple[int, ...]
    keepdim: bool
    above: float
    below: float
    dtype: torch.dtype
    title = "tanimoto"


def beats_inductor(formula: Formula | Similarity, width: int) -> bool:
    """Whether a kernel pays in compiled code though nothing around it can be fused into it.

    Inductor keeps a short aligned row in registers, as the kernels do, and adds the neighbours.
    """
    if isinstance(formula, RmsNormWith) or (isinstance(formula, RowNorm) and formula.leading):
        return False
    if isinstance(formula, RowNorm):
        return width > _WIDEST_INDUCTOR_ROW or (width > _WIDEST_RAGGED_ROW and width % 8 != 0)
    if isinstance(formula, BatchNorm):  # frozen, it is one more step in a kernel of Inductor's
        return formula.running.measures and formula.gate is not None
    return not isinstance(formula, ChannelNorm)
