"""The searches: checks, then the kernels on one piece of the targets after another."""

import math
import numbers
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foldnorm._binding import call_operator
from foldnorm._words import refuse_counts
from foldnorm.fingerprints._memory import room_for
from foldnorm.fingerprints._packing import MAX_BITS, as_bytes, as_tensor
from foldnorm.fingerprints._streaming import pieces_on

# Pairs in one step of `within`: a result that cannot fit is noticed after a second or so.
_STEP_PAIRS = {"cuda": 1 << 35, "cpu": 1 << 28}
_FIRST_CAPACITY = 1 << 22  # matches in a step. With more, it runs twice.
_BYTES_FOR_MATCH = 56  # while they are gathered and sorted


class Nearest(NamedTuple):
    scores: Tensor
    indices: Tensor


class Matches(NamedTuple):
    """Query q's matches are at `offsets[q] : offsets[q + 1]`."""

    offsets: Tensor
    indices: Tensor
    scores: Tensor


def _matrix(name: str, packed: Any) -> Tensor:
    tensor = as_bytes(name, packed)
    if tensor.dim() != 2:
        raise ValueError(
            f"foldnorm: {name} has shape {list(tensor.shape)}, but must be (n, bytes); "
            "one fingerprint is x[None]"
        )
    if not 0 < 8 * tensor.shape[1] <= MAX_BITS and tensor.shape != (0, 0):
        raise ValueError(
            f"foldnorm: {name} has {8 * tensor.shape[1]} bits, but must have 1 to {MAX_BITS}"
        )
    return tensor


def _operands(queries: Any, targets: Any, names: tuple[str, str]) -> tuple[Tensor, Tensor]:
    given = {names[0]: as_tensor(names[0], queries)}
    if targets is not None:
        given[names[1]] = as_tensor(names[1], targets)
    refuse_counts(given)
    matrices = [_matrix(*each) for each in given.items()]
    a, b = matrices[0], matrices[-1]
    # A file without records may not say how long they are.
    a, b = (x if x.shape[1] else x.new_empty(0, max(a.shape[1], b.shape[1], 1)) for x in (a, b))
    if a.shape[1] != b.shape[1]:
        raise ValueError(
            f"foldnorm: {names[0]} has {a.shape[1]} bytes for each fingerprint and {names[1]} has "
            f"{b.shape[1]}, but they must have the same length"
        )
    if a.device != b.device and not (a.is_cuda and b.is_cpu):
        raise ValueError(
            f"foldnorm: {names[0]} is on {a.device} and {names[1]} is on {b.device}, but "
            f"{names[1]} must be on the same device, or in host memory"
        )
    return a, b


def _number(name: str, value: Any) -> float:
    """The decimal that was typed, which a float32 number only approximates."""
    if isinstance(value, Tensor) and value.numel() == 1:
        decimals = (float(f"{value.item():.{digits}g}") for digits in range(1, 18))
        same = (each for each in decimals if value.new_tensor(each) == value)
        return next(same, math.nan)
    if not isinstance(value, numbers.Number) or isinstance(value, complex):
        raise TypeError(f"foldnorm: {name} must be a number, got {type(value).__name__}")
    return float(str(value) if hasattr(value, "dtype") else value)  # type: ignore[arg-type]


def pairwise(a: Any, b: Any = None, *, empty: float = 0.0) -> Tensor:
    """float32 (n, m): `|x & y| / |x | y|` for each x of `a` and y of `b`, or of `a` again.

    Two fingerprints without a set bit score `empty`.
    """
    a, b = _operands(a, b, ("a", "b"))
    empty = _number("empty", empty)
    advice = "Use top_k, or within and a threshold, which store only what they find."
    with room_for(f"{len(a):,} x {len(b):,} scores", 4 * len(a) * len(b), a.device, advice):
        if a.device == b.device:
            whole: Tensor = call_operator("fingerprint_scores", a, b, empty)
            return whole
        scores: Tensor = a.new_empty((len(a), len(b)), dtype=torch.float32)
        for first, piece in pieces_on(a.device, b):
            for rows in _slices(len(a), (1 << 28) // max(len(piece), 1)):
                found = call_operator("fingerprint_scores", a[rows], piece, empty)
                scores[rows, first : first + len(piece)] = found
        return scores


def top_k(queries: Any, targets: Any, k: int, *, empty: float = 0.0) -> Nearest:
    """Each query's `k` best targets, or all if there are fewer: best first, ties by lower index.

    `targets=None` searches the queries among themselves, each one's own row left out.
    """
    both = _operands(queries, targets, ("queries", "targets"))
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"foldnorm: k must be an integer, got {type(k).__name__}")
    if k < 0:
        raise ValueError(f"foldnorm: k is {k}, but must be 0 or more")
    return nearest(*both, operator.index(k), _number("empty", empty), 0 if targets is None else -1)


def within(queries: Any, targets: Any, threshold: float, *, empty: float = 0.0) -> Matches:
    """Each query's targets that score `threshold` or more, as in CSR, by rising index.

    The threshold is exact: 7/10 passes 0.7. `targets=None` searches the queries among themselves,
    each one's own row left out.
    """
    both = _operands(queries, targets, ("queries", "targets"))
    least = _number("threshold", threshold)
    if not 0 <= least <= 1:
        raise ValueError(f"foldnorm: threshold is {least}, but must be from 0 to 1")
    return matches(*both, least, _number("empty", empty), 0 if targets is None else -1)


def nearest(queries: Tensor, targets: Tensor, k: int, empty: float, first_own: int) -> Nearest:
    """If `first_own` is not negative, query q is target `first_own + q`, on the same device."""
    if math.isnan(empty):
        raise ValueError("foldnorm: empty is NaN, which cannot be ranked")
    k = max(min(k, len(targets) - (first_own >= 0)), 0)
    what = f"the {k:,} best of {len(queries):,} queries"
    best = None
    with room_for(what, 12 * len(queries) * k, queries.device, "Use top_k with a lower k."):
        for first, piece in pieces_on(queries.device, targets):
            arguments = (queries, piece, min(k, len(piece)), empty, first_own)
            found = Nearest(*call_operator("fingerprint_top_k", *arguments))
            best = found if best is None else _merged(best, found, first, k)
    assert best is not None
    return best


def _merged(earlier: Nearest, later: Nearest, first_later: int, k: int) -> Nearest:
    scores = torch.cat([earlier.scores, later.scores], 1)
    indices = torch.cat([earlier.indices, later.indices + first_later], 1)
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    return Nearest(scores.gather(1, order), indices.gather(1, order))


def matches(
    queries: Tensor, targets: Tensor, threshold: float, empty: float, first_own: int
) -> Matches:
    device = queries.device
    advice = "Use top_k, a higher threshold or fewer queries."
    pairs = [queries.new_empty(0, dtype=torch.int64)]  # query * len(targets) + target
    scores = [queries.new_empty(0, dtype=torch.float32)]
    total = 0
    for first, piece in pieces_on(device, targets):
        width = max(len(piece), 1)
        for rows in _slices(len(queries), _STEP_PAIRS.get(device.type, 1) // width):
            step = (queries[rows], piece, threshold)
            rest = (empty, first_own + rows.start if first_own >= 0 else -1)
            capacity = min(len(step[0]) * len(piece), _FIRST_CAPACITY)
            found, values, counted = call_operator("_fingerprints_within", *step, capacity, *rest)
            count = int(counted)
            total += count
            what = f"the first {total:,} matches at threshold {threshold}"
            with room_for(what, _BYTES_FOR_MATCH * total - 12 * (total - count), device, advice):
                if count > capacity:
                    found, values, _ = call_operator("_fingerprints_within", *step, count, *rest)
                found = found[:count]
                pairs.append((found // width + rows.start) * len(targets) + found % width + first)
                scores.append(values[:count].clone())
    with room_for(f"{total:,} matches", (_BYTES_FOR_MATCH - 12) * total, device, advice):
        ordered, order = _joined(pairs).sort()
        starts = torch.arange(len(queries) + 1, device=device) * len(targets)
        offsets = torch.searchsorted(ordered, starts)
        return Matches(offsets, ordered.remainder_(max(len(targets), 1)), _joined(scores)[order])


def _joined(parts: list[Tensor]) -> Tensor:
    """Frees the parts."""
    whole = torch.cat(parts)
    parts.clear()
    return whole


def _slices(count: int, most: int) -> Iterator[slice]:
    step = max(most, 16)  # the kernels take sixteen queries at a time
    return (slice(first, first + step) for first in range(0, count, step))
