"""Metrics, thresholds and the other numbers that a search is given."""

import math
import numbers
import operator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy
from torch import Tensor

_MOST_WEIGHT = 10**6
# Each of two, so that their common one times a count of bits is exact in a double.
_MOST_DENOMINATOR = 1 << 16


@dataclass(frozen=True)
class Tversky:
    """The metric `c / (c + alpha * q + beta * t)`.

    c counts the common bits, q those that only the query has, and t those that only the target has.
    """

    alpha: float
    beta: float

    def __post_init__(self) -> None:
        for name in ("alpha", "beta"):
            weight = as_number(name, getattr(self, name))
            if not 0 <= weight <= _MOST_WEIGHT:
                raise ValueError(
                    f"foldnorm: {name} is {weight}, but must be from 0 to {_MOST_WEIGHT:,}"
                )
            object.__setattr__(self, name, weight)
        if self.alpha == self.beta == 0:
            raise ValueError("foldnorm: alpha and beta are both 0, which scores all pairs alike")


Metric = str | Tversky
_NAMED_WEIGHTS = {"tanimoto": None, "dice": [2.0, 1.0, 1.0]}


class Scoring(NamedTuple):
    """As the operators take it."""

    empty: float = 0.0
    weights: list[float] | None = None  # of common bits, the query's own and the target's own


def scoring_of(metric: Metric, empty: Any = 0.0) -> Scoring:
    if isinstance(metric, Tversky):
        return Scoring(as_number("empty", empty), _whole_weights([1.0, metric.alpha, metric.beta]))
    if not isinstance(metric, str) or metric not in _NAMED_WEIGHTS:
        raise ValueError(
            f"foldnorm: metric is {metric!r}, but must be 'tanimoto', 'dice' or a "
            "Tversky(alpha, beta)"
        )
    return Scoring(as_number("empty", empty), _NAMED_WEIGHTS[metric])


def _whole_weights(weights: list[float]) -> list[float]:
    """0.7 and 0.3 become 7 and 3 of 10, so that equal scores tie and thresholds are exact."""
    meant = [Fraction(each).limit_denominator(_MOST_DENOMINATOR) for each in weights]
    # 1 - 0.7 is 0.30000000000000004.
    if not all(math.isclose(*pair, rel_tol=1e-13) for pair in zip(meant, weights, strict=True)):
        return weights
    unit = math.lcm(*(each.denominator for each in meant))
    return [float(each * unit) for each in meant]


def as_number(name: str, value: Any) -> float:
    """The decimal that was typed, which a float32 number only approximates."""
    if isinstance(value, Tensor) and value.numel() == 1:
        decimals = (float(f"{value.item():.{digits}g}") for digits in range(1, 18))
        same = (each for each in decimals if value.new_tensor(each) == value)
        return next(same, math.nan)
    if not isinstance(value, numbers.Number) or isinstance(value, complex):
        raise TypeError(f"foldnorm: {name} must be a number, got {type(value).__name__}")
    return float(str(value) if hasattr(value, "dtype") else value)  # type: ignore[arg-type]


def as_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"foldnorm: {name} must be an integer, got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"foldnorm: {name} is {value}, but must be 0 or more")
    return operator.index(value)


def as_threshold(value: Any) -> float:
    threshold = as_number("threshold", value)
    if not 0 <= threshold <= 1:
        raise ValueError(f"foldnorm: threshold is {threshold}, but must be from 0 to 1")
    return threshold


def rounded(threshold: float) -> float:
    """The float32 score of a pair that lies exactly at the threshold."""
    return float(numpy.float32(threshold))


def raise_to(scores: Tensor, threshold: float) -> Tensor:
    """Rounds up the scores that rounding took below the threshold that they passed."""
    least = numpy.float32(threshold)
    if float(least) < threshold:
        least = numpy.nextafter(least, numpy.float32(1))
    return scores.clamp_(min=float(least))
