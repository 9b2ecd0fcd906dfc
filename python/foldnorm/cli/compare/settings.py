"""What the options ask of every comparison."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from foldnorm.cli.errors import UsageError


@dataclass(frozen=True)
class Settings:
    device: str
    seed: int
    rtol: float | None
    atol: float | None
    eval: bool
    forward_only: bool
    keep_parameters: bool
    pair_in_order: bool


def checked_tolerance(name: str, value: Any) -> float | None:
    if value is None:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= float(value) < math.inf:
        raise UsageError(f"{name} is {value!r}, but must be a finite number, 0 or more")
    return float(value)
