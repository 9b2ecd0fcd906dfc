"""Tanimoto similarity in float64."""

import torch

import foldnorm

from common.oracle import (
    compare_with_exact,
    leaves_of,
    widened,
)


def exact_sums(x, y, dim=None, keepdim=False):
    x, y = torch.broadcast_tensors(x.double(), y.double())
    if dim is None:
        dim = tuple(range(1, x.dim())) or (0,)
    return [(a * b).sum(dim, keepdim=keepdim) for a, b in ((x, y), (x, x), (y, y))]


def exact_tanimoto(x, y, dim=None, eps=1e-6, keepdim=False):
    dot, xx, yy = exact_sums(x, y, dim, keepdim)
    return (dot + eps) / (xx + yy - dot + eps)


def eager_tanimoto(x, y, dim, eps=1e-6):
    dot = (x * y).sum(dim)
    return (dot + eps) / ((x * x).sum(dim) + (y * y).sum(dim) - dot + eps)


def check_tanimoto(x, y, dim=None, *, keepdim=False, frozen=(), exact=False):
    operands = {"x": x, "y": y}
    ours, theirs = leaves_of(operands, frozen), leaves_of(operands, frozen, widened)
    output = foldnorm.tanimoto(**ours, dim=dim, keepdim=keepdim, exact=exact)
    return compare_with_exact(
        [output], ours, [exact_tanimoto(**theirs, dim=dim, keepdim=keepdim)], theirs
    )


def check_sums(x, y, dim=None, *, keepdim=False, frozen=()):
    operands = {"x": x, "y": y}
    ours, theirs = leaves_of(operands, frozen), leaves_of(operands, frozen, widened)
    sums = foldnorm.tanimoto_sums(**ours, dim=dim, keepdim=keepdim)
    assert all(each.is_contiguous() for each in sums)
    return compare_with_exact(sums, ours, exact_sums(**theirs, dim=dim, keepdim=keepdim), theirs)


def check_pairwise(x, y=None):
    operands = {"x": x, "y": y}
    ours, theirs = leaves_of(operands, ()), leaves_of(operands, (), widened)
    exact = exact_tanimoto(
        theirs["x"].unsqueeze(-2), theirs.get("y", theirs["x"]).unsqueeze(-3), -1
    )
    return compare_with_exact([foldnorm.pairwise_tanimoto(**ours)], ours, [exact], theirs)


def related_pair(shape, dtype, device):
    """Correlated, so that Σxy does not cancel."""
    x = torch.randn(shape, device=device)
    return x.to(dtype), (
        0.4 * x + 0.3 * x.sign() * torch.rand_like(x) + 0.2 * torch.randn_like(x)
    ).to(dtype)
