"""The order in which a tensor's dimensions lie in memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from foldnorm._patching import formulas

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


def is_channels_last(order: Order | None) -> bool:
    """PyTorch has no such format at other ranks."""
    return order in (channels_last(4), channels_last(5))


def as_the_original(
    formula: formulas.Formula,
    apply: Callable[[Any], Any],
    x: Any,
    given: Order | None,
    wanted: Order,
) -> Any:
    """`apply(x)`, the formula's operator, with its result in the order that the original's has.

    `x` stands for a tensor in the `given` order, in source or in a graph.
    """
    rank = len(wanted)
    contiguous, last = tuple(range(rank)), channels_last(rank)
    if isinstance(formula, formulas.RowNorm):
        own: Order | None = contiguous
        first = formula.features(rank).start
        if wanted[first:] == contiguous[first:]:  # the rows stay whole
            return _permuted(apply(_permuted(x, wanted)), inverse(wanted))
    else:
        if isinstance(formula, formulas.ChannelNorm) and (given, wanted) == (contiguous, last):
            x, given = laid_out(x, last), last  # where its kernels are quickest
        own = given if given == contiguous or (given == last and rank in (4, 5)) else None
    is_kept = own == wanted or keeps_channels_last(formula, given)
    return apply(x) if is_kept else laid_out(apply(x), wanted)


def keeps_channels_last(formula: object, given: Order | None) -> bool:
    """Even where PyTorch's operator gives NCHW, which the next convolution would copy back."""
    is_last = is_channels_last(given)
    return is_last and isinstance(formula, formulas.ImageNorm)


def _permuted(x: Any, order: Order) -> Any:
    moved = [dim for index, dim in enumerate(order) if dim != index]
    if len(moved) == 2:  # a third quicker than `permute`
        return x.transpose(*moved)
    return x.permute(order) if moved else x


def laid_out(x: Any, order: Order) -> Any:
    """It copies only if it must."""
    return _permuted(_permuted(x, order).contiguous(), inverse(order))
