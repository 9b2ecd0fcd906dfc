"""What is measured: a case's inputs and bytes, and the lists of cases."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from foldnorm.errors import UsageError

_FORM = re.compile(
    r"(tanimoto|ln|rms|add_ln|add_rms) ([1-9]\d*(?:x[1-9]\d*)+) (float32|float16|bfloat16)"
    r"((?: residual32| params32)*)"
)


@dataclass(frozen=True)
class Case:
    """An operator over all dimensions but the first."""

    operator: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    options: tuple[str, ...] = ()

    @staticmethod
    def parse(text: str) -> "Case":
        match = _FORM.fullmatch(" ".join(text.split()))
        if not match:
            raise UsageError(
                f"'{text}' is no case. Write it like 'ln 4096x768 bfloat16': tanimoto, ln, rms, "
                "add_ln or add_rms; two or more sizes; float32, float16 or bfloat16; and perhaps "
                "residual32 or params32"
            )
        shape = tuple(map(int, match[2].split("x")))
        return Case(match[1], shape, getattr(torch, match[3]), tuple(match[4].split()))

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return " ".join([self.operator, "x".join(map(str, self.shape)), dtype, *self.options])

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def has_residual(self) -> bool:
        return self.operator.startswith("add_")

    def _dtype_of(self, part: str) -> torch.dtype:
        return torch.float32 if f"{part}32" in self.options else self.dtype

    def inputs(self, device: torch.device | str) -> list[Tensor]:
        """x, then y or the residual if there is one, then the weight and bias."""
        if self.operator == "tanimoto":
            forms = [(self.shape, self.dtype)] * 2
        else:
            forms = [(self.shape, self.dtype)]
            forms += [(self.shape, self._dtype_of("residual"))] * self.has_residual
            forms += [(self.shape[1:], self._dtype_of("params"))] * (
                1 + self.operator.endswith("ln")
            )
        return [torch.randn(shape, dtype=dtype, device=device) for shape, dtype in forms]

    def output_gradients(self, device: torch.device | str) -> list[Tensor]:
        if self.operator == "tanimoto":
            return [torch.randn(self.shape[0], device=device)]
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
        normalized, weight = inputs[self.has_residual], inputs[1 + self.has_residual]
        # An input and a residual of one dtype share their gradient.
        shared = inputs[0] if self.has_residual and inputs[0] == inputs[1] else 0
        return normalized + weight + incoming + sum(inputs) - shared


# The most that forward and training may take on an H100, as multiples of the floor.
TARGETS = {
    Case.parse(text): target
    for text, target in {
        "tanimoto 32x64x56x56 float32": (1.12, 1.05),
        "ln 16x16384 float32": (1.4, 1.9),
        "tanimoto 2x14x96x96x96 float32": (1.06, 1.04),
        "tanimoto 65536x1024 bfloat16": (1.02, 1.02),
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
    """Widths from 16 to 262,144 at one total size: powers of two, their neighbours, and models'."""
    near_powers = {2**power + step for power in range(4, 19) for step in (-1, 0, 1)}
    widths = sorted(width for width in near_powers.union(_MODEL_WIDTHS) if 16 <= width <= 262_144)
    return [
        Case.parse(f"{operator} {max(1, elements // width)}x{width} {dtype}") for width in widths
    ]


def row_sweep(operator: str, dtype: str, elements: int, width: int) -> list[Case]:
    """Row counts from 1 up to that total size."""
    powers = max(1, elements // width).bit_length()
    return [Case.parse(f"{operator} {2**power}x{width} {dtype}") for power in range(powers)]
