"""Fingerprint searches by the definition, in float64 and whole matrices."""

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


def counts(a, b):
    x, y = (fp.unpack(each.to(a.device), 8 * each.shape[1]).double() for each in (a, b))
    common = x @ y.T
    return common.long(), (x.sum(1, keepdim=True) + y.sum(1) - common).long()


def exact_scores(a, b, empty=0.0):
    common, either = counts(a, b)
    return torch.where(either == 0, empty, common.double() / either).float()


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def check_pairwise(a, b, empty=0.0):
    assert_equal(fp.pairwise(a, b, empty=empty), exact_scores(a, a if b is None else b, empty))


def check_top_k(a, b, k, empty=0.0):
    scores = exact_scores(a, a if b is None else b, empty)
    if b is None:
        scores.fill_diagonal_(-torch.inf)
    best, order = scores.sort(dim=1, descending=True, stable=True)
    kept = max(min(k, scores.shape[1] - (b is None)), 0)
    assert_equal(tuple(fp.top_k(a, b, k, empty=empty)), (best[:, :kept], order[:, :kept]))


def check_within(a, b, threshold, empty=0.0):
    others = a if b is None else b
    common, either = counts(a, others)
    least = Fraction(str(threshold))
    reaches = common * least.denominator >= least.numerator * either
    passes = torch.where(either == 0, empty >= threshold, reaches)
    if b is None:
        passes.fill_diagonal_(False)
    offsets = torch.nn.functional.pad(passes.sum(1).cumsum(0), (1, 0))
    expected = (offsets, passes.nonzero()[:, 1], exact_scores(a, others, empty)[passes])
    assert_equal(tuple(fp.within(a, b, threshold, empty=empty)), expected)


def check_all(a, b, k=5, threshold=0.6, empty=0.0):
    check_pairwise(a, b, empty)
    check_top_k(a, b, k, empty)
    check_within(a, b, threshold, empty)
