"""Butina's clusters and splits without leaks. Both see the neighbours pass by, and store none."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.random import RandomState
from torch import Tensor

from foldnorm.fingerprints._operands import operand
from foldnorm.fingerprints._progress import progress_bar
from foldnorm.fingerprints._scoring import Scoring, as_count, as_number, as_threshold
from foldnorm.fingerprints._search import matches, unordered_matches

_BATCH_MATCHES = 1 << 20  # which take some tens of MB
# Queries that keep a device busy. More would repeat pairs, or try centres that are soon taken.
_BATCH_QUERIES = {"cpu": 512, "cuda": 8192}
_DEALS = 200  # of groups to parts, before sizes are given up on


class Clusters(NamedTuple):
    labels: Tensor  # each fingerprint's cluster
    centres: Tensor  # each cluster's fingerprint


class SplitError(ValueError):
    """Groups of similar fingerprints cannot be dealt into parts of the sizes asked for."""


def butina(packed: Any, threshold: float, *, progress: bool = False) -> Clusters:
    """Clusters whose members have a Tanimoto of `threshold` or more with their centre.

    Of those in no cluster yet, the one with the most neighbours in all is the next centre, with
    ties to the higher index as in RDKit. It takes all its neighbours that are in none.
    """
    packed, threshold = operand("packed", packed), as_threshold(threshold)
    counted = packed.new_zeros(len(packed), dtype=torch.int64)
    for pair in _neighbours(packed, threshold, progress):
        counted += torch.cat(pair).bincount(minlength=len(packed))
    neighbours = counted.cpu().numpy()
    order = neighbours.argsort(kind="stable")[::-1]
    waiting, alone = order[neighbours[order] > 0], order[neighbours[order] == 0]
    labels, centres = numpy.full(len(packed), -1), list[int]()
    with progress_bar("clustering", len(waiting), progress) as bar:
        while len(waiting):
            expected = neighbours[waiting[: _BATCH_QUERIES[packed.device.type]]].cumsum()
            batch = waiting[: max(int(expected.searchsorted(_BATCH_MATCHES)), 1)]
            free = packed.index_select(0, torch.as_tensor(waiting, device=packed.device))
            found = matches(free[: len(batch)], free, threshold, Scoring(), 0)
            near, offsets = waiting[found.indices.cpu().numpy()], found.offsets.tolist()
            for centre, ends in zip(batch.tolist(), itertools.pairwise(offsets), strict=True):
                if labels[centre] < 0:
                    members = near[slice(*ends)]
                    labels[members[labels[members] < 0]] = labels[centre] = len(centres)
                    centres.append(centre)
            bar.update(int((labels[waiting] >= 0).sum()))
            waiting = waiting[labels[waiting] < 0]
    labels[alone] = len(centres) + numpy.arange(len(alone))
    return Clusters(counted.new_tensor(labels), counted.new_tensor(centres + alone.tolist()))


def split(
    packed: Any,
    threshold: float,
    fractions: Sequence[float] = (0.8, 0.1, 0.1),
    *,
    seed: int = 0,
    tolerance: float = 0.02,
    progress: bool = False,
) -> tuple[Tensor, ...]:
    """Each part's rising indices. No pair from two parts has a Tanimoto of `threshold` or more.

    A part's share may be `tolerance` from its fraction, or one fingerprint. Beyond that, or if a
    part would be empty, it raises SplitError.
    """
    packed, threshold = operand("packed", packed), as_threshold(threshold)
    shares = [as_number("fractions", each) for each in fractions]
    if not (all(each >= 0 for each in shares) and math.isclose(sum(shares), 1, abs_tol=1e-6)):
        raise ValueError(f"foldnorm: fractions are {shares}, but must be 0 or more and add up to 1")
    if not (tolerance := as_number("tolerance", tolerance)) >= 0:
        raise ValueError(f"foldnorm: tolerance is {tolerance}, but must be 0 or more")
    chance = RandomState(as_count("seed", seed) % 2**32)  # whose draws no release will change
    roots = _roots(packed, threshold, progress)
    _, groups, sizes = torch.unique(roots, return_inverse=True, return_counts=True)
    # Rounded at their borders, so that they add up.
    borders = [round(each / sum(shares) * len(packed)) for each in itertools.accumulate(shares)]
    wanted = numpy.diff([0, *borders])
    slack = max(tolerance * len(packed), 1)
    parts, got = _best_deal(sizes.cpu().numpy(), wanted, slack, chance)
    if abs(got - wanted).max() > slack or (
        len(packed) and (got[numpy.array(shares) > 0] == 0).any()
    ):
        raise SplitError(
            f"foldnorm: parts of {', '.join(map(str, wanted))} cannot be had without a leak, and "
            f"the nearest found are {', '.join(map(str, got))}. At threshold {threshold}, chains "
            f"of neighbours join the {len(packed)} fingerprints into {len(sizes)} groups, the "
            f"largest of {int(sizes.max())}. Raise the threshold or tolerance, or change the parts"
        )
    part_of = groups.new_tensor(parts)[groups]
    return tuple((part_of == part).nonzero()[:, 0] for part in range(len(wanted)))


def _neighbours(
    packed: Tensor, threshold: float, progress: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each pair of neighbours once, in batches of about _BATCH_MATCHES at most."""
    first, step = 0, 1
    with progress_bar("comparing", math.comb(len(packed), 2), progress, " pairs") as bar:
        while first < len(packed):
            some, later, count = packed[first : first + step], packed[first:], 0
            for rows, columns, _ in unordered_matches(some, later, threshold, Scoring(), 0):
                count += len(rows)
                is_later = columns > rows
                yield rows[is_later] + first, columns[is_later] + first
            bar.update(math.comb(len(later), 2) - math.comb(len(later) - len(some), 2))
            first += step
            fitting = max(step * _BATCH_MATCHES // max(count, 1), 1)
            step = min(2 * step, fitting, _BATCH_QUERIES[packed.device.type])


def _roots(packed: Tensor, threshold: float, progress: bool) -> Tensor:
    """For each fingerprint, the first that a chain of neighbours joins it to: a union-find."""
    roots = torch.arange(len(packed), device=packed.device)
    for a, b in _neighbours(packed, threshold, progress):
        while (is_apart := roots[a] != roots[b]).any():
            a, b = roots[a[is_apart]], roots[b[is_apart]]
            roots.scatter_reduce_(0, a.maximum(b), a.minimum(b), "amin")
            while not torch.equal(above := roots[roots], roots):
                roots = above
    return roots


def _best_deal(sizes: Any, wanted: Any, slack: float, chance: RandomState) -> tuple[Any, Any]:
    """Each group's part, and the parts' sizes."""
    is_hopeless = sizes.max(initial=0) > wanted.max() + slack
    least = (math.inf, math.inf)
    for _ in range(1 if is_hopeless else _DEALS):
        parts = _deal(sizes, wanted, chance)
        got = numpy.bincount(parts, sizes, len(wanted)).astype(int)
        if (miss := (((got == 0) & (wanted > 0)).sum(), abs(got - wanted).max())) < least:
            best, least = (parts, got), miss
        if miss <= (0, slack):
            break
    return best


def _deal(sizes: Any, wanted: Any, chance: RandomState) -> Any:
    """The largest groups go first, each to a part that it fits, drawn by the room that is left."""
    parts, room = numpy.zeros(len(sizes), int), wanted.copy()
    for group in (-sizes).argsort(kind="stable")[: (sizes > 1).sum()]:
        fitting = (room * (room >= sizes[group])).cumsum()
        # If it fits none, the roomiest overflows least.
        part = (
            fitting.searchsorted(chance.randint(fitting[-1]), "right")
            if fitting[-1]
            else room.argmax()
        )
        parts[group] = part
        room[part] -= sizes[group]
    seats = chance.permutation(numpy.arange(len(room)).repeat(room.clip(0)))
    parts[sizes == 1] = seats[: (sizes == 1).sum()]
    return parts
