"""What is measured: a case's inputs and bytes, and the lists of cases."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from foldnorm.errors import UsageError

_FORM = re.compile(r"(\w+) ([1-9]\d*(?:x[1-9]\d*)+) (float32|float16|bfloat16)((?: \w+)*)")
# Each operator's options. docs/command-line.md explains them.
_OPTIONS = {
    "tanimoto": ("exact", "dim1", "query", "nhwc"),
    "tanimoto_loss": ("labels8", "masks", "nhwc"),
    **dict.fromkeys(("ln", "rms", "add_ln", "add_rms"), ("residual32", "params32")),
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
        return Case(
            match[1], tuple(map(int, match[2].split("x"))), getattr(torch, match[3]), options
        )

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
    def dims(self) -> tuple[int, ...]:
        return (1,) if "dim1" in self.options else tuple(range(1, len(self.shape)))

    def _dtype_of(self, part: str) -> torch.dtype:
        return torch.float32 if f"{part}32" in self.options else self.dtype

    def _laid_out(self, tensor: Tensor) -> Tensor:
        if "nhwc" not in self.options:
            return tensor
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    def _target(self, device: torch.device | str) -> Tensor:
        if "masks" in self.options:
            return self._laid_out(torch.rand(self.shape, device=device) < 0.3)
        dtype = torch.uint8 if "labels8" in self.options else torch.int64
        shape = self.shape[:1] + self.shape[2:]
        return torch.randint(self.shape[1], shape, device=device).to(dtype)

    def inputs(self, device: torch.device | str) -> list[Tensor]:
        """x, then y, the target or the residual if there is one, then the weight and bias."""
        forms = [(self.shape, self.dtype)]
        if self.operator == "tanimoto":
            query = tuple(size if dim in self.dims else 1 for dim, size in enumerate(self.shape))
            forms += [(query if "query" in self.options else self.shape, self.dtype)]
        elif self.is_norm:
            forms += [(self.shape, self._dtype_of("residual"))] * self.has_residual
            forms += [(self.shape[1:], self._dtype_of("params"))] * (
                1 + self.operator.endswith("ln")
            )
        tensors = [self._laid_out(torch.randn(s, dtype=dtype, device=device)) for s, dtype in forms]
        return [*tensors, self._target(device)] if self.operator == "tanimoto_loss" else tensors

    def output_gradients(self, device: torch.device | str) -> list[Tensor]:
        if self.operator == "tanimoto":
            kept = [size for dim, size in enumerate(self.shape) if dim not in self.dims]
            return [torch.randn(kept, device=device)]
        if self.operator == "tanimoto_loss":  # large, so that the gradient does not underflow
            return [torch.tensor(float(math.prod(self.shape)), device=device)]
        dtypes = [self.dtype] + [self._dtype_of("residual")] * self.has_residual
        return [torch.randn(self.shape, dtype=dtype, device=device) for dtype in dtypes]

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


# The most that forward and training may take on an H100, as multiples of the floor.
TARGETS: dict[Case, tuple[float | None, float | None]] = {
    Case.parse(text): target
    for text, target in {
        "tanimoto 32x64x56x56 float32": (1.12, 1.05),
        "ln 16x16384 float32": (1.4, 1.9),
        "tanimoto 2x14x96x96x96 float32": (1.06, 1.04),
        "tanimoto 65536x1024 bfloat16": (1.02, 1.02),
        "tanimoto 32x64x56x56 float32 exact": (1.25, None),
        "tanimoto_loss 2x14x96x96x96 bfloat16": (None, 1.5),
        "tanimoto_loss 2x105x96x96x96 bfloat16": (None, None),
        "ln 8x4096 bfloat16": (1.3, 1.7),
        "ln 401408x96 bfloat16": (1.03, 1.1),
        "ln 32768x768 bfloat16": (1.03, 1.15),
        "ln 16384x4096 bfloat16": (1.02, 1.1),
        "ln 16384x4099 bfloat16": (1.2, 1.35),
        "ln 4096x32768 bfloat16": (1.05, 1.25),
        "ln 1024x131072 bfloat16": (1.15, 1.6),
        "ln 16x64x256x256 float32": (1.55, 1.6),
        "rms 262144x128 bfloat16": (1.02, 1.1),
        "rms 16384x8192 bfloat16": (1.02, 1.07),
        "add_ln 16384x4096 bfloat16": (1.1, 1.2),
        "add_rms 16384x4096 bfloat16": (1.1, 1.2),
        "add_ln 16384x4096 bfloat16 residual32": (1.1, 1.2),
        "add_rms 16384x4096 bfloat16 residual32": (1.1, 1.2),
    }.items()
}

CPU_CASES = [
    Case.parse(f"{operator} {shape} {dtype}")
    for operator in ("tanimoto", "ln", "rms")
    for shape in ("16x16384", "8192x96", "2048x768", "4096x4099", "4x1048576")
    for dtype in ("float32", "bfloat16")
]

_MODEL_WIDTHS = (
    96,
    192,
    320,
    384,
    768,
    1152,
    1280,
    1536,
    2560,
    3072,
    3584,
    5120,
    7168,
    12288,
    18432,
)


def width_sweep(operator: str, dtype: str, elements: int) -> list[Case]:
    """Widths at one total size: powers of two, their neighbours, and models'."""
    least, most = (8, 10_000_000) if operator == "tanimoto" else (16, 262_144)
    near_powers = {2**power + step for power in range(most.bit_length()) for step in (-1, 0, 1)}
    widths = sorted(w for w in near_powers.union(_MODEL_WIDTHS, [most]) if least <= w <= most)
    return [
        Case.parse(f"{operator} {max(1, elements // width)}x{width} {dtype}") for width in widths
    ]


def row_sweep(operator: str, dtype: str, elements: int, width: int) -> list[Case]:
    """Row counts from 1 up to that total size."""
    powers = max(1, elements // width).bit_length()
    return [Case.parse(f"{operator} {2**power}x{width} {dtype}") for power in range(powers)]
