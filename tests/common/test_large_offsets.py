"""Offsets past 2^31 and 2^32 elements."""

import mmap

import pytest
import torch

import foldnorm

from common.oracle import assert_accurate
from image_norm.oracle import FAMILIES, check_module, make_module
from loss.oracle import check_loss
from row_norm.oracle import check_norm, make_parameters, our_norm
from tanimoto.oracle import check_tanimoto, eager_tanimoto, related_pair

pytestmark = pytest.mark.xdist_group("memory")


def far_apart(rows, device):
    """A copy of three rows, 2^31 elements and a little apart. The CPU never touches the gaps."""
    stride = 2**31 + 8
    size = 2 * stride + rows.shape[1]
    if device == "cpu":
        buffer = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=torch.float16)
    else:
        need_memory(2 * size)
        buffer = torch.empty(size, dtype=torch.float16, device=device)
    return buffer.as_strided(rows.shape, (stride, 1)).copy_(rows)


def need_memory(size):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < size + (2 << 30):
        pytest.skip(f"needs {size >> 30} GiB on the card")


@pytest.mark.parametrize("width", [4096, 4099])
def test_rows_far_apart(norm, width, device):
    x, y = related_pair((3, width), torch.float16, device)
    spread = far_apart(x, device)
    check_norm(
        norm, spread, (width,), *make_parameters(norm, width, x.dtype, device), incoming=[spread]
    )
    check_tanimoto(spread, y)


@pytest.mark.parametrize("width", [20, 4096, 4099])
def test_columns_and_classes_far_apart(width, device):
    x, y = related_pair((3, width), torch.float16, device)
    spread = far_apart(x, device)
    check_tanimoto(spread, y, 0)
    check_tanimoto(spread, y, 1)
    check_loss("dice", spread[None], y.argmax(0)[None], activation="softmax", reduction="sum")
    check_loss("tanimoto", spread[:, None], y[:, None] > 0, activation="sigmoid")


@pytest.mark.parametrize("formula", FAMILIES)
def test_samples_channels_and_positions_far_apart(formula, device):
    spread = far_apart(torch.randn(3, 4096, device=device).half(), device)
    stride = spread.stride(0)
    samples = spread.unflatten(1, (16, 16, 16))
    rows = spread.as_strided((1, 16, 1, 3), (3 * stride, 1, 3 * stride, stride))
    for x in (samples, spread.unflatten(1, (64, 64))[None], rows):
        module = make_module(formula, x.shape[1], 1, torch.float32, device)
        check_module(formula, module, x, arrange=lambda _, x=x: x)


@pytest.mark.cuda
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("formula", ["gn silu", "layer"])
def test_a_huge_image(formula, last):
    need_memory(6 * 2**32)
    pattern = torch.randn(1, 16, 1, 1024, dtype=torch.bfloat16, device="cuda")
    repeats = 2**18 + 1
    huge = (
        pattern.movedim(1, -1).repeat(1, repeats, 1, 1).movedim(-1, 1)
        if last
        else pattern.repeat(1, 1, repeats, 1)
    )
    module = make_module(formula, 16, 2, torch.float32, "cuda")
    results = []
    for x, count in ((huge, repeats), (pattern.double(), 1)):
        output = module.to(torch.promote_types(x.dtype, torch.float32))(x.requires_grad_())
        by_x, by_weight = torch.autograd.grad(output, (x, module.weight), x.detach())
        results.append(
            [output[:, :, -1].detach().clone(), by_x[:, :, -1].clone(), by_weight / count]
        )
    for found, expected in zip(*results, strict=True):
        assert_accurate(found, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("last", [False, True])
def test_a_loss_of_a_huge_sample(last):
    need_memory(6 * 2**32)
    pattern = torch.randn(1, 4, 1024, dtype=torch.bfloat16, device="cuda")
    labels = torch.randint(4, (1, 1024), dtype=torch.uint8, device="cuda")
    repeats = 2**20 + 1
    huge = pattern.mT.repeat(1, repeats, 1).mT if last else pattern.repeat(1, 1, repeats)
    loss = foldnorm.dice_loss(
        huge.requires_grad_(), labels.repeat(1, repeats), activation="softmax"
    )
    small = pattern.double().requires_grad_()
    expected = foldnorm.dice_loss(small, labels, activation="softmax")
    assert_accurate(loss, expected)
    (gradient,) = torch.autograd.grad(loss * repeats, huge)
    assert_accurate(gradient[..., -1024:], torch.autograd.grad(expected, small)[0])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "parts"),
    [((2**19, 1024), 1), ((2**19 + 1, 1024), 2), ((5, 250_000_001), 3), ((1, 1_100_000_003), 4)],
)
def test_exact_tanimoto_where_pytorch_cuts_the_tensor(shape, parts):
    need_memory(16 * shape[0] * shape[1])
    x, y = torch.randn(shape, device="cuda"), torch.randn(shape, device="cuda")
    with foldnorm.plans.watch() as plans:
        found = foldnorm.tanimoto(x, y, exact=True)
    assert plans[0].endswith(f"parts={parts}")
    assert torch.equal(found, eager_tanimoto(x, y, 1))


@pytest.mark.cuda
@pytest.mark.parametrize(("elements", "width"), [(2**31, 4096), (2**32, 4096), (2**32, 4099)])
def test_the_last_rows_of_a_huge_tensor(norm, elements, width):
    need_memory(6 * elements)
    x = torch.randn(
        elements // width + 5, width, dtype=torch.float16, device="cuda", requires_grad=True
    )
    weight = torch.randn(width, device="cuda", requires_grad=True)

    def step(rows):
        (output,) = our_norm(norm, rows, (width,), weight)
        grad, _ = torch.autograd.grad(output, (rows, weight), rows.detach())
        return output[-4:].detach().clone(), grad[-4:].clone()

    found, alone = step(x), step(x[-4:].detach().clone().requires_grad_())
    assert torch.equal(found[0], alone[0])
    torch.testing.assert_close(found[1], alone[1])


@pytest.mark.cuda
def test_one_huge_row():
    need_memory(5 * 2**32)
    pattern = torch.randn(1024, dtype=torch.float16, device="cuda")
    x = pattern.repeat(2**22 + 1)[None]
    expected = torch.nn.functional.layer_norm(pattern.double(), (1024,))
    assert_accurate(foldnorm.layer_norm(x, x.shape[1])[0, -1024:], expected)
    y = x / 2
    assert_accurate(
        foldnorm.tanimoto(x, y), foldnorm.tanimoto(x[:, :1024].double(), y[:, :1024].double())
    )


@pytest.mark.cuda
def test_fingerprints_past_2_to_the_32():
    fp = foldnorm.fingerprints
    targets = torch.randint(256, (17_000_000, 256), dtype=torch.uint8, device="cuda")
    assert fp.top_k(targets[-20:], targets, 1).indices[:, 0].tolist() == list(
        range(16_999_980, 17_000_000)
    )
    assert fp.within(targets[-1:], targets, 0.9).indices.tolist() == [16_999_999]
    some = targets[:66_000, :21]
    assert torch.equal(fp.pairwise(some)[-5:], fp.pairwise(some[-5:], some))
