"""Any `dim`, layout and broadcasting; the sums; and all pairs."""

import itertools
import random

import pytest
import torch

import foldnorm

from common.oracle import assert_accurate, channels_last, padded, shifted
from tanimoto.oracle import check_pairwise, check_sums, check_tanimoto, exact_tanimoto, related_pair


def positive_pair(left, right, dtype, device):
    """With y above x the terms of a broadcast gradient have one sign, and do not cancel."""
    return torch.rand(left, device=device).to(dtype), (2 + torch.rand(right, device=device)).to(
        dtype
    )


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("last", [False, True])
def test_every_set_of_dimensions(keepdim, last, device):
    x, y = (
        channels_last(t) if last else t for t in related_pair((3, 4, 5, 8), torch.float32, device)
    )
    for count in range(1, 5):
        for dim in itertools.combinations((3, 0, -2, 1), count):
            _, *gradients = check_tanimoto(x, y, dim, keepdim=keepdim)
            assert all(gradient.stride() == x.stride() for gradient in gradients)
            check_sums(x, y, list(dim), keepdim=keepdim)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 300_000, 3),
        (2, 70_000, 14),
        (3, 4000, 64),
        (2, 700, 1028),
        (5, 14, 9001),
        (2, 3, 100_000),
        (70_000, 5, 4),
    ],
)
def test_columns(shape, dtype, device):
    check_tanimoto(*related_pair(shape, dtype, device), 1)


def test_columns_of_every_small_width(dtype, device):
    for width in range(2, 70):
        check_tanimoto(*related_pair((3, 37, width), dtype, device), 1)


def test_columns_with_any_alignment_and_strides(dtype, device):
    x, y = related_pair((3, 50, 40), dtype, device)
    for pair in [
        (shifted(x), y),
        (x, padded(y, 4)),
        (padded(x, 3, 1), y),
        (x[..., ::2], y[..., :20]),
    ]:
        check_tanimoto(*pair, 1)
    check_tanimoto(x, y, 1, frozen=["x"])
    check_tanimoto(x, y, 1, frozen=["y"])


@pytest.mark.parametrize(
    ("left", "right", "dim"),
    [
        ((1, 64), (900, 64), None),
        ((101,), (900, 101), None),
        ((1, 5003), (9, 5003), None),
        ((4, 1, 32), (1, 5, 32), -1),
        ((3, 4, 1, 33), (3, 1, 5, 33), -1),
        ((2, 1, 3, 1, 8), (1, 4, 1, 5, 8), -1),
        ((1, 16, 1, 1), (3, 16, 6, 6), 1),
        ((3, 1, 6, 6), (3, 16, 6, 6), (2, 3)),
        ((4, 1), (4, 9), None),
        ((4, 1), (1, 9), None),
        ((), (4, 9), 1),
    ],
)
def test_broadcasting(left, right, dim, dtype, device):
    x, y = positive_pair(left, right, dtype, device)
    for pair in [(x, y), (y, x)]:
        check_tanimoto(*pair, dim)
        check_sums(*pair, dim)
        check_tanimoto(*pair, dim, frozen=["x"])


def test_a_query_that_is_already_expanded(dtype, device):
    x, y = positive_pair((1, 70), (300, 70), dtype, device)
    check_tanimoto(x.expand_as(y), y)


def test_random_problems_of_any_layout(device):
    choose = random.Random(4)

    def operand(shape, dtype, offset):
        order = (
            choose.sample(range(len(shape)), len(shape))
            if choose.random() < 0.5
            else range(len(shape))
        )
        step = choose.choice([1, 1, 2])
        sizes = [1 if choose.random() < 0.2 else shape[dim] for dim in order]
        tensor = offset + torch.rand([*sizes[:-1], sizes[-1] * step], device=device)
        tensor = shifted(tensor.to(dtype), choose.choice([0, 0, 1, 3]))[..., ::step]
        return tensor.permute([list(order).index(dim) for dim in range(len(shape))])

    for _ in range(300):
        shape = [choose.choice([1, 2, 3, 4, 8, 13]) for _ in range(choose.randint(1, 5))]
        dtype = choose.choice([torch.float32, torch.float16, torch.bfloat16])
        dim = choose.sample(range(len(shape)), choose.randint(1, len(shape)))
        check = choose.choice([check_tanimoto, check_sums])
        check(operand(shape, dtype, 0), operand(shape, dtype, 2), dim)


@pytest.mark.parametrize("dim", [0, 1, (0, 2)])
def test_the_gradient_of_a_sum(dim, device):
    x, y = related_pair((5, 6, 7), torch.float32, device)
    found = torch.autograd.grad(foldnorm.tanimoto(x.requires_grad_(), y, dim).sum(), x)[0]
    assert_accurate(found, torch.autograd.grad(exact_tanimoto(x, y, dim).sum(), x)[0].double())


def test_a_bad_element_spoils_only_its_column(dtype, device):
    x, y = related_pair((2, 900, 12), dtype, device)
    clean = foldnorm.tanimoto(x, y, 1)
    x[1, -1, 5] = torch.nan
    similarity = foldnorm.tanimoto(x, y, 1)
    assert (similarity != clean).nonzero().tolist() == [[1, 5]]
    assert similarity[1, 5].isnan()


@pytest.mark.parametrize(("left", "right"), [((3, 0), (1, 0)), ((0, 5), (1, 5)), ((3, 1), (3, 0))])
def test_sums_of_nothing(left, right, device):
    x, y = (torch.ones(shape, device=device, requires_grad=True) for shape in (left, right))
    sums = foldnorm.tanimoto_sums(x, y)
    assert all(each.tolist() == [0] * left[0] for each in sums)
    sum(sums).sum().backward()
    assert not x.grad.any()
    assert not y.grad.any()


def test_sums_of_parts_add_up_in_place(device):
    x, y = related_pair((4, 100), torch.float32, device)
    x.requires_grad_()
    first, second = (
        foldnorm.tanimoto_sums(*part) for part in zip(x.chunk(2, 1), y.chunk(2, 1), strict=True)
    )
    xy, xx, yy = map(torch.Tensor.add_, first, second)
    similarity, expected = (xy + 1e-6) / (xx + yy - xy + 1e-6), exact_tanimoto(x, y)
    assert_accurate(similarity, expected)
    assert_accurate(
        torch.autograd.grad(similarity.sum(), x)[0],
        torch.autograd.grad(expected.sum(), x)[0].double(),
    )


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 33), (7, 33)),
        ((64, 256), (100, 256)),
        ((1, 9), (1, 9)),
        ((3, 5, 16), (3, 2, 16)),
        ((2, 1, 5, 8), (3, 1, 8)),
        ((9, 40), None),
        ((3, 6, 11), None),
    ],
)
def test_pairwise(left, right, dtype, device):
    x, y = positive_pair(left, right or (), dtype, device)
    check_pairwise(x, y if right else None)


def test_pairwise_of_long_rows(dtype, device):
    x, y = torch.rand(2, 64, 4096, device=device).to(dtype)
    exact = exact_tanimoto(x[:, None], y, -1)
    error = (foldnorm.pairwise_tanimoto(x, y) - exact).norm()
    # Tensor cores truncate as they add, so 16-bit input has a bound of its own.
    bound = 2e-6 * exact.norm() if dtype == torch.float32 else (exact.half() - exact).norm()
    assert error <= bound


def test_pairwise_takes_bits_and_zeros(device):
    bits = torch.rand(20, 166, device=device) < 0.3
    bits[3] = False
    similarity = foldnorm.pairwise_tanimoto(bits)
    assert_accurate(similarity, exact_tanimoto(bits[:, None], bits, -1))
    assert similarity.diagonal().tolist() == [1] * 20


def test_pairwise_float16_sums_do_not_overflow(device):
    large = torch.full((2, 4096), 256.0, dtype=torch.float16, device=device)
    assert foldnorm.pairwise_tanimoto(large).tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("left", "right"), [((0, 4), (3, 4)), ((2, 0), (3, 0)), ((0, 2, 4), (3, 4))]
)
def test_pairwise_of_nothing(left, right, dtype, device):
    x, y = (torch.ones(shape, dtype=dtype, device=device) for shape in (left, right))
    assert torch.equal(foldnorm.pairwise_tanimoto(x, y), torch.ones(*left[:-1], 3, device=device))
