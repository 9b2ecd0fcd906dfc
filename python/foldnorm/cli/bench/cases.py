"""What is measured: a case's inputs and bytes."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from foldnorm.cli.errors import UsageError

# Takes `Case.inputs()`.
Provider = Callable[..., tuple[Tensor, ...]]

_FORM = re.compile(r"(\w+) ([1-9]\d*(?:x[1-9]\d*)+) (float32|float16|bfloat16)((?: \w+)*)")
GROUPS = 32
_PARAMETERS = {"ln": 2, "rms": 1, "add_ln": 2, "add_rms": 1}
_IMAGE_PARAMETERS = {"gn": 2, "gn_silu": 2, "evoS0": 3, "evoB0": 3, "ln2d": 2, "rms2d": 1}
# Each operator's options. docs/command-line.md explains them.
_OPTIONS = {
    "tanimoto": ("exact", "dim1", "query", "nhwc"),
    "tanimoto_loss": ("labels8", "masks", "nhwc"),
    **dict.fromkeys(_PARAMETERS, ("residual32", "params32")),
    **dict.fromkeys(_IMAGE_PARAMETERS, ("nhwc", "params32")),
}


@dataclass(frozen=True)
class Case:
    """An operator, by default over all dimensions but the first."""

    operator: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    options: tuple[str, ...] = ()

    @staticmethod
    def parse(text: str) -> "Case":
        match = _FORM.fullmatch(" ".join(text.split()))
        if not match or match[1] not in _OPTIONS:
            raise UsageError(
                f"'{text}' is no case. Write it like 'ln 4096x768 bfloat16': one of "
                f"{', '.join(_OPTIONS)}; two or more sizes; float32, float16 or bfloat16; and "
                "perhaps options"
            )
        options = tuple(match[4].split())
        if not set(options) <= set(_OPTIONS[match[1]]):
            raise UsageError(
                f"'{text}' is no case. Its options are {', '.join(_OPTIONS[match[1]])}"
            )
        operator, shape = match[1], tuple(map(int, match[2].split("x")))
        if operator in _IMAGE_PARAMETERS and len(shape) != 4:
            raise UsageError(f"'{text}' is no case. Its shape must be NxCxHxW")
        if operator in ("gn", "gn_silu", "evoS0") and shape[1] % GROUPS != 0:
            raise UsageError(f"'{text}' is no case. Its channels must make {GROUPS} equal groups")
        return Case(operator, shape, getattr(torch, match[3]), options)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return " ".join([self.operator, "x".join(map(str, self.shape)), dtype, *self.options])

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def has_residual(self) -> bool:
        return self.operator.startswith("add_")

    @property
    def is_norm(self) -> bool:
        return not self.operator.startswith("tanimoto")

    @property
    def is_image_norm(self) -> bool:
        return self.operator in _IMAGE_PARAMETERS

    @property
    def dims(self) -> tuple[int, ...]:
        return (1,) if "dim1" in self.options else tuple(range(1, len(self.shape)))

    def _dtype_of(self, part: str) -> torch.dtype:
        return torch.float32 if f"{part}32" in self.options else self.dtype

    def _laid_out(self, tensor: Tensor) -> Tensor:
        if "nhwc" not in self.options or tensor.dim() == 1:
            return tensor
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    def _target(self, device: torch.device | str) -> Tensor:
        if "masks" in self.options:
            return self._laid_out(torch.rand(self.shape, device=device) < 0.3)
        dtype = torch.uint8 if "labels8" in self.options else torch.int64
        shape = self.shape[:1] + self.shape[2:]
        return torch.randint(self.shape[1], shape, device=device).to(dtype)

    def inputs(self, device: torch.device | str) -> list[Tensor]:
        """x, then y, the target or the residual if there is one, then the weight, bias and v."""
        forms = [(self.shape, self.dtype)]
        if self.operator == "tanimoto":
            query = tuple(size if dim in self.dims else 1 for dim, size in enumerate(self.shape))
            forms += [(query if "query" in self.options else self.shape, self.dtype)]
        elif self.is_image_norm:
            count = _IMAGE_PARAMETERS[self.operator]
            forms += [(self.shape[1:2], self._dtype_of("params"))] * count
        elif self.is_norm:
            forms += [(self.shape, self._dtype_of("residual"))] * self.has_residual
            forms += [(self.shape[1:], self._dtype_of("params"))] * _PARAMETERS[self.operator]
        tensors = [self._laid_out(torch.randn(s, dtype=dtype, device=device)) for s, dtype in forms]
        return [*tensors, self._target(device)] if self.operator == "tanimoto_loss" else tensors

    def output_gradients(self, device: torch.device | str) -> list[Tensor]:
        if self.operator == "tanimoto":
            kept = [size for dim, size in enumerate(self.shape) if dim not in self.dims]
            length = math.prod(self.shape[dim] for dim in self.dims)
            return [torch.randn(kept, device=device) * length**0.5]  # so that none underflows
        if self.operator == "tanimoto_loss":  # large, so that the gradient does not underflow
            return [torch.tensor(float(math.prod(self.shape)), device=device)]
        dtypes = [self.dtype] + [self._dtype_of("residual")] * self.has_residual
        return [self._laid_out(torch.randn(self.shape, dtype=d, device=device)) for d in dtypes]

    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs("meta"))

    def forward_bytes(self) -> int:
        """Every input read once and every output written once."""
        return self.input_bytes() + sum(tensor.nbytes for tensor in self.output_gradients("meta"))

    def backward_bytes(self) -> int:
        """What was saved and the incoming gradients read once, and each gradient written once."""
        inputs = [tensor.nbytes for tensor in self.inputs("meta")]
        incoming = sum(tensor.nbytes for tensor in self.output_gradients("meta"))
        if self.operator == "tanimoto":
            return 2 * sum(inputs) + incoming
        if self.operator == "tanimoto_loss":
            return sum(inputs) + inputs[0]
        normalized, weight = inputs[self.has_residual], inputs[1 + self.has_residual]
        # An input and a residual of one dtype share their gradient.
        shared = inputs[0] if self.has_residual and inputs[0] == inputs[1] else 0
        return normalized + weight + incoming + sum(inputs) - shared
