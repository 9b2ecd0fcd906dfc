"""Fingerprint searches by the definition, in float64 and whole matrices."""

import math
from fractions import Fraction

import torch

from foldnorm import fingerprints as fp


def make_bits(count, bits, density=0.1, families=7):
    """Near-duplicates of a few patterns, with some copies, so that ties are common."""
    patterns = torch.rand(families, bits) < density * 2 * torch.rand(families, 1)
    made = patterns[torch.randint(families, (count,))]
    changed = torch.rand(count, bits) < density * (torch.rand(count, 1) - 0.2)
    return made ^ changed


def make_sets(queries, targets, bits, device, **options):
    made = fp.pack(make_bits(queries + targets, bits, **options)).to(device)
    return made[:queries].clone(), made[queries:].clone()


def fraction(a, b, metric="tanimoto"):
    """Each pair's numerator and denominator."""
    metric = {"tanimoto": fp.Tversky(1, 1), "dice": fp.Tversky(0.5, 0.5)}.get(metric, metric)
    alpha, beta = Fraction(str(metric.alpha)), Fraction(str(metric.beta))
    unit = math.lcm(alpha.denominator, beta.denominator)
    x, y = (fp.unpack(each.to(a.device), 8 * each.shape[1]).double() for each in (a, b))
    common = (x @ y.T).long()
    own, other = x.sum(1, keepdim=True).long() - common, y.sum(1).long() - common
    return unit * common, unit * common + int(unit * alpha) * own + int(unit * beta) * other


def exact_scores(a, b, empty=0.0, metric="tanimoto"):
    common, either = fraction(a, b, metric)
    return torch.where(either == 0, empty, common.double() / either).float()


def passing(a, b, threshold, empty=0.0, metric="tanimoto"):
    common, either = fraction(a, a if b is None else b, metric)
    least = Fraction(str(threshold))
    reaches = common * least.denominator >= least.numerator * either
    passes = torch.where(either == 0, empty >= threshold, reaches)
    return passes.fill_diagonal_(False) if b is None else passes


def reported(scores, threshold):
    """Those that were rounded below the threshold are rounded up instead."""
    return torch.where(scores.double() < threshold, scores.nextafter(scores + 1), scores)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def check_pairwise(a, b, empty=0.0, metric="tanimoto"):
    expected = exact_scores(a, a if b is None else b, empty, metric)
    assert_equal(fp.pairwise(a, b, empty=empty, metric=metric), expected)


def check_top_k(a, b, k, empty=0.0, metric="tanimoto", threshold=None):
    scores = exact_scores(a, a if b is None else b, empty, metric)
    if threshold is not None:
        scores[~passing(a, b, threshold, empty, metric)] = -torch.inf
    if b is None:
        scores.fill_diagonal_(-torch.inf)
    kept = max(min(k, scores.shape[1] - (b is None)), 0)
    best, order = (each[:, :kept] for each in scores.sort(dim=1, descending=True, stable=True))
    if threshold is not None:
        order[best == -torch.inf] = -1
        best = torch.where(order < 0, torch.nan, reported(best, threshold))
    found = fp.top_k(a, b, k, threshold=threshold, empty=empty, metric=metric)
    assert_equal(tuple(found), (best, order))


def check_within(a, b, threshold, empty=0.0, metric="tanimoto"):
    passes = passing(a, b, threshold, empty, metric)
    scores = reported(exact_scores(a, a if b is None else b, empty, metric)[passes], threshold)
    offsets = torch.nn.functional.pad(passes.sum(1).cumsum(0), (1, 0))
    found = fp.within(a, b, threshold, empty=empty, metric=metric)
    assert_equal(tuple(found), (offsets, passes.nonzero()[:, 1], scores))
    assert (found.scores.double() >= threshold).all()


def check_all(a, b, k=5, threshold=0.6, empty=0.0, metric="tanimoto"):
    check_pairwise(a, b, empty, metric)
    check_top_k(a, b, k, empty, metric)
    check_within(a, b, threshold, empty, metric)
