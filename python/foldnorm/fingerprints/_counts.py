"""Tanimoto of count fingerprints: the sum of the minima over the sum of the maxima.

Written in unary, a count of 3 is three set bits. Two such codes share the minimum and together
cover the maximum, so the kernels for bits give that score exactly.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from foldnorm.fingerprints import _search
from foldnorm.fingerprints._forms import MAX_BITS, Bits, Entries, entries_of, form_of
from foldnorm.fingerprints._packing import unpack, with_bits_at
from foldnorm.fingerprints._scoring import Scoring, as_count
from foldnorm.fingerprints._search import Nearest
from foldnorm.fingerprints._steps import slices

_MOST_COUNT = 1 << 32  # so that sums are exact in a double
_CODED_ROWS = 4096  # at a time, whose bits' places take 8 bytes each


def pairwise_counts(a: Any, b: Any = None) -> Tensor:
    """float32 (n, m): `sum(min(x, y)) / sum(max(x, y))` for each x of `a` and y of `b`, or of `a`.

    Two rows of zeros score 0.
    """
    x, y = _operands(a, b, ("a", "b"))
    with _search.room_for_scores(x.height, y.height, x.rows.device):
        scores = x.rows.new_empty((x.height, y.height), dtype=torch.float32)
        for first, part in _parts(x, y):
            found = part if isinstance(part, Tensor) else _search.pairwise(*part)
            scores[first : first + len(found)] = found
    return scores


def top_k_counts(queries: Any, targets: Any, k: int) -> Nearest:
    """As `top_k`, with the scores of `pairwise_counts`."""
    x, y = _operands(queries, targets, ("queries", "targets"))
    k = _search.possible_k(as_count("k", k), y.height, 0 if targets is None else -1)
    with _search.room_for_best(x.height, k, x.rows.device):
        indices = x.rows.new_empty((x.height, k))
        scores = torch.empty_like(indices, dtype=torch.float32)
    for first, part in _parts(x, y):
        if isinstance(part, Tensor):
            if targets is None:
                part[0, first] = -1
            found = Nearest(*(each[:, :k] for each in part.sort(descending=True, stable=True)))
        else:
            found = _search.nearest(*part, k, Scoring(), first if targets is None else -1)
        rows = slice(first, first + len(found.scores))
        scores[rows], indices[rows] = found
    return Nearest(scores, indices)


def _operands(queries: Any, targets: Any, names: tuple[str, str]) -> tuple[Entries, Entries]:
    """Their columns are the queries' features, and one more for all that no query has."""
    x = _counts(names[0], queries)
    y = x if targets is None else _counts(names[1], targets)
    if x.width != y.width and x.height and y.height:
        raise ValueError(
            f"foldnorm: {names[0]} has {x.width} features and {names[1]} has {y.width}, but they "
            "must have the same length"
        )
    rows, columns, values = (each.to(x.rows.device) for each in (y.rows, y.columns, y.values))
    features, own = torch.unique(x.columns, return_inverse=True)
    other = torch.searchsorted(features, columns.contiguous())
    other[torch.cat([features, features.new_zeros(1)])[other] != columns] = len(features)
    width = len(features) + 1
    return x._replace(columns=own, width=width), Entries(rows, other, values, y.height, width)


def _counts(name: str, value: Any) -> Entries:
    form = form_of(name, value)
    if isinstance(form, Bits):
        form = unpack(form.packed, form.num_bits)
    found = form if isinstance(form, Entries) else entries_of(name, form)
    if found.values.is_complex():
        raise TypeError(f"foldnorm: {name} must hold counts, got {found.values.dtype}")
    counts = found.values.long()
    is_wrong = (counts != found.values) | (counts < 0) | (counts > _MOST_COUNT)
    if is_wrong.any():
        raise ValueError(
            f"foldnorm: {name} has the value {found.values[is_wrong][0].item()} in row "
            f"{int(found.rows[is_wrong][0])}, but counts are whole numbers from 0 to 2^32. "
            "foldnorm.pairwise_tanimoto scores other vectors"
        )
    return found._replace(rows=found.rows.contiguous(), values=counts)


def _parts(x: Entries, y: Entries) -> Iterator[tuple[int, tuple[Tensor, Tensor] | Tensor]]:
    """Yields (first query, the codes of some queries and of all targets).

    Codes for fewer queries are shorter. Where even one query's is too long, it yields its scores.
    """
    if x.height == 0 or y.height == 0:
        return
    most_of_y, sums_of_y = _largest(y), _sums(y)
    waiting = [slice(0, x.height)]
    while waiting:
        rows = waiting.pop()
        some = _rows(x, rows)
        # What only one side reaches is never shared, so it needs no place of its own: each side
        # has one run of bits for all of it.
        levels = _largest(some).minimum(most_of_y)
        shared, own, other = map(int, (levels.sum(), _sums(some).max(), sums_of_y.max()))
        if (length := max(shared + own + other, 1)) <= MAX_BITS:
            codes = _unary(some, levels, shared, length), _unary(y, levels, shared + own, length)
            yield rows.start, codes
        elif some.height > 1:
            middle = (rows.start + rows.stop) // 2
            waiting += [slice(middle, rows.stop), slice(rows.start, middle)]
        else:
            minima = _sums(y._replace(values=levels[y.columns].minimum(y.values)))
            maxima = (own + sums_of_y - minima).clamp_(min=1)
            yield rows.start, (minima.double() / maxima).float()[None]


def _unary(x: Entries, levels: Tensor, first_extra: int, length: int) -> Tensor:
    starts = levels.cumsum(0) - levels
    codes = []
    for part in (_rows(x, rows) for rows in slices(x.height, _CODED_ROWS)):
        kept = part.values.minimum(levels[part.columns])
        extra = _sums(part._replace(values=part.values - kept))
        # A run of bits for each feature, and one for each row's extra counts.
        rows = torch.cat([part.rows, torch.arange(part.height, device=levels.device)])
        firsts = torch.cat([starts[part.columns], torch.full_like(extra, first_extra)])
        lengths = torch.cat([kept, extra])
        run = torch.repeat_interleave(lengths)
        places = (firsts - lengths.cumsum(0) + lengths)[run]
        places += torch.arange(len(run), device=levels.device)
        codes.append(with_bits_at(rows[run], places, part.height, length))
    return torch.cat(codes)


def _rows(x: Entries, rows: slice) -> Entries:
    start, stop, _ = rows.indices(x.height)
    inside = slice(*torch.searchsorted(x.rows, x.rows.new_tensor([start, stop])).tolist())
    return Entries(
        x.rows[inside] - start, x.columns[inside], x.values[inside], stop - start, x.width
    )


def _sums(x: Entries) -> Tensor:
    return x.values.new_zeros(x.height).scatter_add_(0, x.rows, x.values)


def _largest(x: Entries) -> Tensor:
    return x.values.new_zeros(x.width).scatter_reduce_(0, x.columns, x.values, "amax")
