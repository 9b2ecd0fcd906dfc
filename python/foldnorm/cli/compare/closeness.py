"""How far one tensor is from another, and how far it may be."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foldnorm.cli.compare.trees import dense, is_inexact

# 32 bits: room for any order of summation. 64 bits: too tight for work done in 32.
# 16 bits: four roundings, as eager PyTorch rounds after every step.
_DEFAULT_RTOL = {
    torch.float64: 1e-8,
    torch.float32: 1e-3,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
_CHUNK = 1 << 20  # elements at a time, as an output may fill much of the memory
_SAMPLES_IN_CHUNK = 4096  # put a median within a few percent
# A right solution's error is one more draw of the noise, so it can exceed the worst of a few.
_NOISE_MARGIN = 3
# Where terms cancel to nothing, the order of summation alone sets the size of what is left.
_PURE_NOISE_MARGIN = 32


@dataclass(frozen=True)
class Difference:
    elements: int
    outside: int  # elements beyond the tolerance
    not_finite: int  # of those, the ones where either side is NaN or infinite
    near: int  # finite elements that would be beyond it, with the margin for noise
    largest: float
    norm: float
    expected_norm: float

    @property
    def relative(self) -> float:
        if self.expected_norm == 0:
            return math.inf if self.norm else 0.0
        return self.norm / self.expected_norm

    def __str__(self) -> str:
        where = f"{self.outside} of {self.elements} elements"
        if self.not_finite:
            where += f", {self.not_finite} of them by a NaN or an infinity"
        return f"{where}: {describe_errors([self])}"

    def is_within(self, noise: Sequence["Difference"]) -> bool:
        """Whether this is like the differences of the reference from itself: as rare, as small."""
        if not noise:
            return False
        is_pure = max(each.relative for each in noise) > 0.5
        margin = _PURE_NOISE_MARGIN if is_pure else _NOISE_MARGIN
        return (
            not self.not_finite
            and self.outside <= _NOISE_MARGIN * max(each.near for each in noise)
            and self.largest <= margin * max(each.largest for each in noise)
            and self.norm <= margin * max(each.norm for each in noise)
        )


def describe_errors(differences: Sequence[Difference]) -> str:
    largest = max((each.largest for each in differences), default=0)
    relative = max((each.relative for each in differences), default=0)
    return f"largest error {largest:.1e}, relative error {relative:.1e}"


@dataclass(frozen=True)
class Tolerance:
    """What the user stated, and whether the tensor is an output, for which it was stated."""

    rtol: float | None
    atol: float | None
    is_for_output: bool

    def allows_noise(self, expected: Tensor) -> bool:
        """Not where the user asked for `torch.allclose`, or for more than the default."""
        is_tighter = self.rtol is not None and self.rtol < _default_rtol(expected)
        return not self.is_for_output or (self.atol is None and not is_tighter)

    def measure(self, expected: Tensor, found: Tensor) -> Difference:
        default = _default_rtol(expected)
        rtol = default if self.rtol is None else self.rtol
        if self.is_for_output and self.atol is not None:
            return _measure(expected, found, rtol, self.atol)
        if not is_inexact(expected):
            return _measure(expected, found, 0, 0)
        if not self.is_for_output:
            rtol = max(rtol, default)
        return _measure(expected, found, rtol, max(rtol * _typical_size(expected), self.atol or 0))


def _default_rtol(tensor: Tensor) -> float:
    if not is_inexact(tensor):
        return 0.0
    return _DEFAULT_RTOL.get(tensor.dtype.to_real(), torch.finfo(tensor.dtype).eps)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    yield from torch.split(dense(tensor).flatten(), _CHUNK)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _typical_size(tensor: Tensor) -> float:
    """The median magnitude, zeros aside. Unlike a mean, a mask's -1e9 does not inflate it."""
    samples = []
    for chunk in _chunks(tensor):
        sizes = _widened(chunk).abs()
        sizes = sizes[(sizes > 0) & (sizes < math.inf)]
        samples.append(sizes[:: len(sizes) // _SAMPLES_IN_CHUNK | 1].clone())  # odd: every column
    sample = torch.cat(samples)
    return sample.median().item() if len(sample) else 0.0


def _measure(expected: Tensor, found: Tensor, rtol: float, atol: float) -> Difference:
    outside = not_finite = near = 0
    largest = norm = expected_norm = 0.0
    for narrow_wanted, narrow_got in zip(_chunks(expected), _chunks(found), strict=True):
        if not len(narrow_wanted):
            continue
        wanted, got = _widened(narrow_wanted), _widened(narrow_got.to(expected.device))
        error = (wanted - got).abs()
        if not is_inexact(expected):  # float64 cannot tell large integers apart
            error = error.maximum(narrow_wanted != narrow_got.to(expected.device))
        if not math.isfinite(error.max().item()):
            is_finite = error.isfinite()
            is_same = (wanted == got) | (wanted.isnan() & got.isnan())
            not_finite += int((~is_finite & ~is_same).sum())
            wanted, got, error = (each.where(is_finite, 0) for each in (wanted, got, error))
        bound = atol + rtol * got.abs()
        outside += int((error > bound).sum())
        near += int((error > bound / _NOISE_MARGIN).sum())
        largest = max(largest, error.max().item())
        norm = math.hypot(norm, torch.linalg.vector_norm(error).item())
        expected_norm = math.hypot(expected_norm, torch.linalg.vector_norm(wanted).item())
    return Difference(
        expected.numel(), outside + not_finite, not_finite, near, largest, norm, expected_norm
    )
