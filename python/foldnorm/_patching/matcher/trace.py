"""The tensors of one symbolic run, and what was done to them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from foldnorm._patching.formulas import Running, RunningNorm
from foldnorm._patching.layouts import Layout
from foldnorm._patching.matcher.algebra import Expression, Symbol, Unproven, expression
from foldnorm._patching.matcher.sizes import CHANNELS, Dimensions, Sizes

INPUT, OTHER = Symbol("(input)"), Symbol("(second input)")
_SAMPLE_SIZE = 4  # the least that splits into several groups of several channels


@dataclass
class Memory:
    """Shared by a tensor and all that may be views of it."""

    owner: str | None = None  # the input or an operand
    writes: int = 0


@dataclass(eq=False)
class Value:
    """What is known of a tensor. `sample` is a tiny real one, which went through the same
    operations: PyTorch itself thus says what dtype and strides result, and what it refuses."""

    trace: "Trace"
    expression: Expression
    dimensions: Dimensions
    sample: Tensor
    memory: Memory = field(default_factory=Memory)
    writes_seen: int = 0


class Trace:
    """`device` is what the code is told, and `sample_device` is where the samples are."""

    def __init__(
        self,
        dtype: torch.dtype,
        layout: Layout,
        device: torch.device,
        sample_device: torch.device,
        shape: Sequence[Expression] = (),
    ) -> None:
        self.layout, self.device, self.sample_device = layout, device, sample_device
        self.records_gradients = torch.is_grad_enabled()
        self.sizes = Sizes(len(layout), shape)
        self.operands: dict[str, Value] = {}
        self.updates: dict[str, Expression] = {}  # of the operands that were written to
        self.rounded_to: set[torch.dtype] = set()
        self.contiguity: dict[torch.memory_format, bool] = {}  # what was told of the input
        self.assumes_one_device = False
        # PyTorch's instance_norm or batch_norm, which refuse a single value, if one measured.
        self.measured: tuple[type[RunningNorm], Running] | None = None
        small = sample_shape(self.sizes.input)
        strides = [0 if inside is None else _SAMPLE_SIZE**inside for inside in layout]
        sample = torch.ones(math.prod(small), dtype=dtype, device=sample_device)
        sample = sample.as_strided(small, strides)
        self.input = Value(self, expression(INPUT), self.sizes.input, sample, Memory(INPUT.name))

    def operand(self, name: str, shape: Sequence[int | Expression], dtype: torch.dtype) -> Value:
        """A tensor other than the input, such as a weight."""
        if 0 in shape:
            raise Unproven(f"its {name} is empty, as a shard can be; patch before sharding")
        if name not in self.operands:
            dimensions = self.sizes.operand(name, shape)
            sample = torch.ones(sample_shape(dimensions), dtype=dtype, device=self.sample_device)
            symbol = expression(Symbol(name))
            self.operands[name] = Value(self, symbol, dimensions, sample, Memory(name))
        return self.operands[name]

    def second_input(self, dtype: torch.dtype) -> Value:
        """A tensor of the input's shape."""
        sample = self.input.sample.to(dtype)
        return Value(self, expression(OTHER), self.sizes.input, sample, Memory(INPUT.name))

    def sample_of(self, operation: Callable[[], Any]) -> Any:
        """What an operation on the samples gives."""
        return operation()


def sample_shape(dimensions: Dimensions) -> list[int]:
    half = math.isqrt(_SAMPLE_SIZE)
    return [
        math.prod(half if axis in CHANNELS else _SAMPLE_SIZE for axis in dimension)
        for dimension in dimensions
    ]
