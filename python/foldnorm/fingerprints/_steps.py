"""Cuts a search into steps, between which Ctrl-C and a result that cannot fit are noticed."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from foldnorm.fingerprints._streaming import pieces_on

# Pairs of 2048 bits. One CPU thread takes a tenth of a second for them, or half if they are dense.
_STEP_PAIRS = {"cuda": 1 << 35, "cpu": 1 << 25}
_LEAST_BYTES = 128  # shorter fingerprints are hardly quicker
_BLOCK_QUERIES = 128  # that share each target that the CPU loads
_GROUP_QUERIES = 16  # that the kernels take at a time


class Step(NamedTuple):
    rows: slice  # of the queries
    first: int  # of the targets
    piece: Tensor  # some targets, on the queries' device
    first_own: int  # the first query's place in the piece, if all of them lie in it; else -1


def pairs_in_step(queries: Tensor) -> int:
    if not queries.is_cpu:
        return _STEP_PAIRS["cuda"]
    scaled = _STEP_PAIRS["cpu"] * 256 // max(queries.shape[1], _LEAST_BYTES)
    return scaled * torch.get_num_threads()


def steps(queries: Tensor, targets: Tensor, first_own: int, extra_pairs: int = 0) -> Iterator[Step]:
    """If `first_own` is not negative, query q is target `first_own + q`.

    `extra_pairs` stands for a query's other work in each step.
    """
    count, pairs = len(queries), pairs_in_step(queries)
    pieces = pieces_on(queries.device, targets)
    if queries.is_cpu:
        most = max(pairs // max(min(count, _BLOCK_QUERIES), 1), 1)
        pieces = ((first, targets[first : first + most]) for first in range(0, len(targets), most))
    for first, piece in pieces:
        stride = max(pairs // max(len(piece) + extra_pairs, 1) // _GROUP_QUERIES, 1)
        inside = range(first - first_own, first - first_own + len(piece) * (first_own >= 0))
        edges = [each for each in (inside.start, inside.stop) if inside and 0 < each < count]
        for start, stop in pairwise(
            sorted({*range(0, count, stride * _GROUP_QUERIES), *edges, count})
        ):
            own = start - inside.start if start in inside else -1
            yield Step(slice(start, stop), first, piece, own)


def slices(count: int, most: int) -> Iterator[slice]:
    step = max(most, _GROUP_QUERIES)
    return (slice(first, first + step) for first in range(0, count, step))
