"""The order in which a tensor's dimensions lie in memory."""

import functools
from collections.abc import Sequence

# For each dimension, how many others lie inside it. None for one that is broadcast.
Layout = tuple[int | None, ...]
Order = tuple[int, ...]  # dimensions, from the outermost

MOST_DIMENSIONS = 8  # a proof's samples grow fourfold with each
CONTIGUOUS: tuple[Layout, ...] = tuple(
    tuple(reversed(range(rank))) for rank in range(MOST_DIMENSIONS + 1)
)


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> Layout | None:
    """None if a dimension starts within another. PyTorch's choice of strides for a result then
    depends on more than their order, even if that dimension has size 1."""
    layout: list[int | None] = []
    for dim, stride in enumerate(strides):
        inside = 0
        for other, theirs in enumerate(strides):
            if (other > dim and theirs <= stride) or (other < dim and theirs < stride):
                if stride < theirs * shape[other]:
                    return None
                inside += 1
        layout.append(None if stride == 0 else inside)
    return tuple(layout)


remembered_layout_of = functools.lru_cache(maxsize=4096)(layout_of)


def order_of(layout: Layout | None) -> Order | None:
    if layout is None or None in layout:
        return None
    return tuple(layout.index(inside) for inside in reversed(range(len(layout))))


def inverse(order: Order) -> Order:
    return tuple(order.index(dim) for dim in range(len(order)))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)
