import pytest
import torch

import foldnorm

from common.oracle import assert_accurate, padded, shifted
from tanimoto.oracle import check_tanimoto, exact_tanimoto, related_pair


def test_every_small_width(dtype, device):
    for width in range(1, 131):
        check_tanimoto(*related_pair((37, width), dtype, device))


@pytest.mark.parametrize(
    "shape",
    [
        (1000,),
        (1, 1200),
        (5, 3584),
        (7, 4099),
        (32, 8, 56, 56),
        (2, 3, 4, 5, 6),
        (1, 3_000_001),
        (70_000, 24),
        (700, 9001),
    ],
)
def test_shapes(shape, dtype, device):
    check_tanimoto(*related_pair(shape, dtype, device))


@pytest.mark.parametrize("width", [40, 5003, 200_000])
def test_alignment_and_strides(width, dtype, device):
    x, y = related_pair((5, width), dtype, device)
    for pair in [
        (shifted(x), y),
        (x, shifted(y, 3)),
        (shifted(x), shifted(y)),
        (padded(x, 8), padded(y, 3, 1)),
        (x.t().contiguous().t(), y),
    ]:
        check_tanimoto(*pair)


def test_channels_last(dtype, device):
    x, y = related_pair((3, 8, 5, 7), dtype, device)
    last_x, last_y = (t.contiguous(memory_format=torch.channels_last) for t in (x, y))
    for pair in [(last_x, last_y), (last_x, y), (x, last_y)]:
        check_tanimoto(*pair)


def test_scalars(device):
    x, y = torch.tensor([2.0, 3.0], device=device)
    assert_accurate(foldnorm.tanimoto(x, y), exact_tanimoto(x[None], y[None]))


@pytest.mark.parametrize("frozen", ["x", "y"])
def test_one_input_frozen(frozen, dtype, device):
    check_tanimoto(*related_pair((6, 1001), dtype, device), frozen=[frozen])


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (torch.bool, torch.bool, torch.float32),
        (torch.uint8, torch.int64, torch.float32),
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.bool, torch.float32),
        (torch.float8_e4m3fn, torch.float32, torch.float32),
        (torch.int32, torch.float64, torch.float64),
    ],
)
def test_conversion(left, right, result, device):
    x, y = (torch.randint(0, 3, (4, 300), device=device).to(each) for each in (left, right))
    similarity = foldnorm.tanimoto(x, y)
    assert similarity.dtype == result
    assert_accurate(similarity, exact_tanimoto(x, y))


def test_device_moves_both_inputs(device):
    x, y = related_pair((4, 30), torch.float32, "cpu")
    similarity = foldnorm.nn.Tanimoto(device=device)(x.requires_grad_(), y.to(device))
    assert similarity.device.type == device
    assert_accurate(similarity.cpu(), exact_tanimoto(x, y))
    similarity.sum().backward()
    assert x.grad.device.type == "cpu"


def test_eps(device):
    x, y = related_pair((4, 30), torch.float32, device)
    assert_accurate(foldnorm.nn.Tanimoto(eps=5, dim=0)(x, y), exact_tanimoto(x, y, 0, 5))


@pytest.mark.parametrize("shape", [(3, 100), (3, 0), (0, 5)])
def test_zeros_and_nothing_give_one(shape, dtype, device):
    x = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)
    similarity = foldnorm.tanimoto(x, x)
    similarity.sum().backward()
    assert torch.equal(similarity, torch.ones(shape[0], device=device))
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_float16_sums_do_not_overflow(device):
    ones = torch.ones(2, 262_144, dtype=torch.float16, device=device)
    assert foldnorm.tanimoto(ones, ones).tolist() == [1, 1]


def test_a_tensor_with_itself(device):
    x = torch.randn(4, 5000, device=device, requires_grad=True)
    similarity = foldnorm.tanimoto(x, x)
    similarity.sum().backward()
    assert similarity.tolist() == [1] * 4
    assert x.grad.abs().max() < 1e-9


@pytest.mark.parametrize("width", [5, 4099, 300_000])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_element_spoils_only_its_row(width, poison, dtype, device):
    x, y = related_pair((3, width), dtype, device)
    clean = foldnorm.tanimoto(x, y)
    x[1, -1] = poison
    similarity = foldnorm.tanimoto(x, y)
    assert not similarity[1].isfinite()
    assert torch.equal(similarity[::2], clean[::2])


def test_the_result_may_be_changed_in_place(device):
    x, y = related_pair((4, 50), torch.float32, device)
    x.requires_grad_()
    (found,) = torch.autograd.grad(foldnorm.tanimoto(x, y).mul_(2).sum(), x)
    assert_accurate(found, torch.autograd.grad(2 * exact_tanimoto(x, y).sum(), x)[0].double())


def test_the_same_bits_every_time(device):
    x, y = (t.requires_grad_() for t in related_pair((4, 300_000), torch.float32, device))

    def step():
        similarity = foldnorm.tanimoto(x, y)
        return similarity, *torch.autograd.grad(similarity.sum(), (x, y))

    first = step()
    for _ in range(100):
        assert all(map(torch.equal, step(), first))
