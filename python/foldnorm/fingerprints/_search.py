"""The searches: checks, then the kernels on one step after another."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from foldnorm._binding import call_operator
from foldnorm.fingerprints._memory import room_for
from foldnorm.fingerprints._operands import operands
from foldnorm.fingerprints._scoring import (
    Metric,
    Scoring,
    as_count,
    as_threshold,
    raise_to,
    rounded,
    scoring_of,
)
from foldnorm.fingerprints._steps import pairs_in_step, slices, steps
from foldnorm.fingerprints._streaming import pieces_on

_FIRST_CAPACITY = 1 << 22  # matches in a step. With more, it runs twice.
_BYTES_FOR_MATCH = 56  # while they are gathered and sorted
_PAIRS_FOR_RANK = 512  # as long as keeping and sorting each of a query's k best takes
# The sample that tells whether many pairs match: one target of that many, for about so many
# queries. It is prime, so that among themselves the queries seldom meet their own rows.
_SAMPLE_STRIDE, _SAMPLE_QUERIES = 61, 256
_ADVICE = "Use top_k, a higher threshold or fewer queries."


class Nearest(NamedTuple):
    scores: Tensor
    indices: Tensor


class Matches(NamedTuple):
    """Query q's matches are at `offsets[q] : offsets[q + 1]`."""

    offsets: Tensor
    indices: Tensor
    scores: Tensor


class Pairs(NamedTuple):
    queries: Tensor
    targets: Tensor
    scores: Tensor

    def at(self, index: Tensor) -> "Pairs":
        return Pairs(*(each[index] for each in self))


def pairwise(a: Any, b: Any = None, *, metric: Metric = "tanimoto", empty: float = 0.0) -> Tensor:
    """float32 (n, m): the score of each row of `a` with each of `b`, or of `a` again.

    A score of 0 / 0, as of two fingerprints without a set bit, is `empty`.
    """
    a, b = operands(a, b, ("a", "b"))
    scoring = scoring_of(metric, empty)
    with room_for_scores(len(a), len(b), a.device):
        if a.device == b.device:
            whole: Tensor = call_operator("fingerprint_scores", a, b, *scoring)
            return whole
        scores: Tensor = a.new_empty((len(a), len(b)), dtype=torch.float32)
        for first, piece in pieces_on(a.device, b):
            for rows in slices(len(a), (1 << 28) // max(len(piece), 1)):
                found = call_operator("fingerprint_scores", a[rows], piece, *scoring)
                scores[rows, first : first + len(piece)] = found
        return scores


def top_k(
    queries: Any,
    targets: Any,
    k: int,
    *,
    threshold: float | None = None,
    metric: Metric = "tanimoto",
    empty: float = 0.0,
) -> Nearest:
    """Each query's `k` best targets, or all if there are fewer: best first, ties by lower index.

    Where fewer reach `threshold`, the rest have the index -1 and the score NaN. `targets=None`
    searches the queries among themselves, each one's own row left out.
    """
    a, b = operands(queries, targets, ("queries", "targets"))
    scoring, first_own = scoring_of(metric, empty), 0 if targets is None else -1
    k = possible_k(as_count("k", k), len(b), first_own)
    if math.isnan(scoring.empty):
        raise ValueError("foldnorm: empty is NaN, which cannot be ranked")
    if threshold is None:
        return nearest(a, b, k, scoring, first_own)
    threshold = as_threshold(threshold)
    with room_for_best(len(a), k, a.device):
        scores = a.new_full((len(a), k), math.nan, dtype=torch.float32)
        indices = a.new_full((len(a), k), -1, dtype=torch.int64)
    found = best_pairs(a, b, k, threshold, scoring, first_own)
    places = found.queries, _places(found.queries)
    scores[places], indices[places] = raise_to(found.scores, threshold), found.targets
    return Nearest(scores, indices)


def within(
    queries: Any, targets: Any, threshold: float, *, metric: Metric = "tanimoto", empty: float = 0.0
) -> Matches:
    """Each query's targets that score `threshold` or more, as in CSR, by rising index.

    The threshold is exact: 7/10 passes 0.7. `targets=None` searches the queries among themselves,
    each one's own row left out.
    """
    a, b = operands(queries, targets, ("queries", "targets"))
    threshold = as_threshold(threshold)
    found = matches(a, b, threshold, scoring_of(metric, empty), 0 if targets is None else -1)
    raise_to(found.scores, threshold)
    return found


def room_for_scores(rows: int, columns: int, device: torch.device) -> Any:
    advice = "Use top_k, or within and a threshold, which store only what they find."
    return room_for(f"{rows:,} x {columns:,} scores", 4 * rows * columns, device, advice)


def room_for_best(queries: int, k: int, device: torch.device) -> Any:
    what = f"the {k:,} best of {queries:,} queries"
    return room_for(what, 12 * queries * k, device, "Use top_k with a lower k.")


def possible_k(k: int, targets: int, first_own: int) -> int:
    return max(min(k, targets - (first_own >= 0)), 0)


def nearest(queries: Tensor, targets: Tensor, k: int, scoring: Scoring, first_own: int) -> Nearest:
    """If `first_own` is not negative, query q is target `first_own + q`."""

    def search(some: Tensor, piece: Tensor, own: int) -> Nearest:
        arguments = (some, piece, possible_k(k, len(piece), own), scoring.empty, own)
        return Nearest(*call_operator("fingerprint_top_k", *arguments, scoring.weights))

    k = possible_k(k, len(targets), first_own)
    ranking = _PAIRS_FOR_RANK * k if queries.is_cpu else 0
    with room_for_best(len(queries), k, queries.device):
        if queries.device == targets.device and (
            not queries.is_cpu
            or is_compiling()
            or len(queries) * (len(targets) + ranking) <= pairs_in_step(queries)
        ):
            return search(queries, targets, first_own)
        scores = queries.new_empty((len(queries), k), dtype=torch.float32)
        indices = torch.empty_like(scores, dtype=torch.int64)
        for rows, first, piece, own in steps(queries, targets, first_own, ranking):
            found = search(queries[rows], piece, own)
            if first > 0:
                kept = min(k, first - (first_own >= 0 and first_own + rows.start < first))
                found = _merged(Nearest(scores[rows, :kept], indices[rows, :kept]), found, first, k)
            filled = rows, slice(found.scores.shape[1])
            scores[filled], indices[filled] = found
        return Nearest(scores, indices)


def _merged(earlier: Nearest, later: Nearest, first_later: int, k: int) -> Nearest:
    scores = torch.cat([earlier.scores, later.scores], 1)
    indices = torch.cat([earlier.indices, later.indices + first_later], 1)
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    return Nearest(scores.gather(1, order), indices.gather(1, order))


def unordered_matches(
    queries: Tensor, targets: Tensor, threshold: float, scoring: Scoring, first_own: int
) -> Iterator[Pairs]:
    """Those of one step after another. It refuses more than the caller could keep and sort."""
    total = 0
    for rows, first, piece, own in steps(queries, targets, first_own):
        step, rest = (queries[rows], piece, threshold), (scoring.empty, own, scoring.weights)
        capacity = min(len(step[0]) * len(piece), _FIRST_CAPACITY)
        found, scores, counted = call_operator("_fingerprints_within", *step, capacity, *rest)
        count = int(counted)
        total += count
        what = f"the first {total:,} matches at threshold {threshold}"
        with room_for(
            what, _BYTES_FOR_MATCH * total - 12 * (total - count), queries.device, _ADVICE
        ):
            if count > capacity:
                found, scores, _ = call_operator("_fingerprints_within", *step, count, *rest)
            found, width = found[:count], max(len(piece), 1)
            pairs = Pairs(
                found // width + rows.start, found % width + first, scores[:count].clone()
            )
        yield pairs


def matches(
    queries: Tensor, targets: Tensor, threshold: float, scoring: Scoring, first_own: int
) -> Matches:
    keys = [queries.new_empty(0, dtype=torch.int64)]  # query * len(targets) + target
    scores = [queries.new_empty(0, dtype=torch.float32)]
    for found in unordered_matches(queries, targets, threshold, scoring, first_own):
        keys.append(found.targets.add_(found.queries, alpha=len(targets)))
        scores.append(found.scores)
        del found
    total = sum(map(len, keys))
    with room_for(f"{total:,} matches", (_BYTES_FOR_MATCH - 12) * total, queries.device, _ADVICE):
        ordered, order = _joined(keys).sort()
        starts = torch.arange(len(queries) + 1, device=queries.device) * len(targets)
        offsets = torch.searchsorted(ordered, starts)
        return Matches(offsets, ordered.remainder_(max(len(targets), 1)), _joined(scores)[order])


def _joined(parts: list[Tensor]) -> Tensor:
    """Frees the parts."""
    whole = torch.cat(parts)
    parts.clear()
    return whole


def best_pairs(
    queries: Tensor,
    targets: Tensor,
    k: int | None,
    threshold: float | None,
    scoring: Scoring,
    first_own: int,
) -> Pairs:
    """By query, then best first. With both limits, it searches by the one that lets fewer pass."""
    k = possible_k(len(targets) if k is None else k, len(targets), first_own)
    if threshold is not None and _few_match(queries, targets, k, threshold, scoring):
        return _ranked(_as_pairs(matches(queries, targets, threshold, scoring, first_own)), k)
    scores, indices = nearest(queries, targets, k, scoring, first_own)
    rows = torch.arange(len(queries), device=queries.device)
    best = Pairs(rows[:, None].expand_as(indices), indices, scores)
    if threshold is None or threshold == 0 <= scoring.empty:
        return Pairs(*(each.flatten() for each in best))
    # A score that was rounded to the threshold's own float32 may have been on either side of it.
    is_unsure = (scores == rounded(threshold)).any(1)
    sure = best.at((scores > rounded(threshold)) & ~is_unsure[:, None])
    if not is_unsure.any():
        return sure
    again = _as_pairs(matches(queries[is_unsure], targets, threshold, scoring, -1))
    again = again._replace(queries=rows[is_unsure][again.queries])
    if first_own >= 0:
        again = again.at(again.targets != again.queries + first_own)
    return _ranked(Pairs(*map(torch.cat, zip(sure, again, strict=True))), k)


def _few_match(
    queries: Tensor, targets: Tensor, k: int, threshold: float, scoring: Scoring
) -> bool:
    """Whether a query has k matches or fewer, on average. A wrong guess costs only time."""
    if k >= len(targets) - 1:
        return True
    some = queries[:: len(queries) // _SAMPLE_QUERIES + 1]
    sample = targets[::_SAMPLE_STRIDE].to(queries.device)
    arguments = (some, sample, threshold, 0, scoring.empty, -1, scoring.weights)
    count = int(call_operator("_fingerprints_within", *arguments)[2])
    return count * len(targets) <= k * len(some) * len(sample)


def _as_pairs(found: Matches) -> Pairs:
    rows = torch.repeat_interleave(found.offsets.diff(), output_size=len(found.indices))
    return Pairs(rows, found.indices, found.scores)


def _ranked(pairs: Pairs, k: int) -> Pairs:
    """Each query's k best. Its equal scores must come by rising index."""
    order = pairs.scores.argsort(descending=True, stable=True)
    rows, by_query = pairs.queries[order].sort(stable=True)
    return pairs.at(order[by_query][_places(rows) < k])


def _places(rows: Tensor) -> Tensor:
    """Of each entry among those of its own row. The rows are sorted."""
    return torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
