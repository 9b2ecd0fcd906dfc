"""Values and sizes at which float32 arithmetic could give a plausible wrong number."""

import pytest
import torch

import foldnorm

from common.oracle import assert_accurate
from image_norm.oracle import FORMULAS, check_module, make_image, make_module
from loss.oracle import exact_loss
from row_norm.oracle import check_norm, make_parameters, our_norm


@pytest.fixture(params=["kernel", "composite"])
def run(request):
    """Calls a function of tensors. Under vmap, the composite form serves it."""
    if request.param == "kernel":
        return lambda function, *tensors: function(*tensors)
    return lambda function, *tensors: torch.vmap(function)(*(t[None] for t in tensors))[0]


def test_one_wrong_element_fails_the_check():
    exact = torch.randn(2000, 2000, dtype=torch.float64)
    found = exact.bfloat16()
    assert_accurate(found, exact)
    found[500, 500] += 0.9
    with pytest.raises(AssertionError, match=r"element \(500, 500\)"):
        assert_accurate(found, exact)


@pytest.mark.parametrize("width", [4, 4098, 300_000])
def test_a_row_whose_squares_overflow_is_nan(norm, width, run, device):
    signs = torch.tensor([1.0, -1.0], device=device).repeat(2, width // 2)
    x = signs * torch.tensor([[1e19], [1e15]], device=device)
    output = run(lambda x: our_norm(norm, x, (width,))[0], x)
    assert output[0].isnan().all()
    torch.testing.assert_close(output[1], signs[1])


@pytest.mark.parametrize("formula", [each for each in FORMULAS if each != "S0 plain"])
@pytest.mark.parametrize("last", [False, True])
def test_an_image_whose_squares_overflow_is_nan(formula, last, device):
    module = make_module(formula, 64, 4, torch.float32, device)
    scale = 1e19 if formula in ("layer", "rms") else 1e18
    assert module(scale * make_image((2, 64, 56, 56), torch.float32, device, last)).isnan().all()


def test_a_batch_whose_variance_overflows_is_nan(device):
    x = torch.tensor([1e19, -1e19] * 2, device=device).view(4, 1, 1, 1)
    assert foldnorm.nn.EvoNorm2dB0(1, device=device)(x).isnan().all()


def test_the_composite_group_norm_is_nan_where_squares_overflow(device):
    x = torch.tensor([1e19, -1e19] * 2, device=device).view(1, 1, 4)
    assert torch.vmap(lambda x: foldnorm.group_norm(x, 1))(x).isnan().all()


@pytest.mark.parametrize(
    "similarity",
    [
        foldnorm.tanimoto,
        foldnorm.pairwise_tanimoto,
        lambda x, y: foldnorm.tanimoto(x.repeat(1, 8), y.repeat(1, 8), 0),
        lambda x, y: foldnorm.tanimoto(x.repeat(2, 3, 2) / 2, y.repeat(2, 3, 2) / 2, (0, 2)),
    ],
    ids=["rows", "pairwise", "columns", "two runs"],
)
def test_a_similarity_whose_sums_overflow_is_nan(similarity, run, device):
    x, y = torch.tensor([[[1.5e19]], [[1.2e19]]], device=device)
    assert run(similarity, x, y).isnan().all()
    found = run(similarity, x / 4, y / 4)
    torch.testing.assert_close(found, torch.full_like(found, 20 / 21))


def test_exact_mode_overflows_as_the_eager_expression_does(device):
    x, y = torch.tensor([[[1.5e19]], [[1.2e19]]], device=device)
    assert foldnorm.tanimoto(x, y, exact=True) == 0


@pytest.mark.parametrize("value", [0.1, 1e20, 3e38])
def test_a_constant_gives_the_bias(value, run, device):
    x, bias = torch.full((3, 4, 33, 31), value, device=device), torch.randn(4, device=device)
    expected = bias[:, None, None].expand_as(x)
    assert torch.equal(run(lambda x: foldnorm.group_norm(x, 2, None, bias), x), expected)
    assert torch.equal(run(lambda x: foldnorm.layer_norm_2d(x, None, bias), x), expected)


@pytest.mark.parametrize(
    ("formula", "value"), [("B0", 2.5), ("B1", -3.0), ("B2", 0.7), ("B2", 30.0)]
)
@pytest.mark.parametrize("shape", [(4, 8, 3, 3), (4, 8, 28, 28)], ids=str)
@pytest.mark.parametrize("last", [False, True])
def test_the_gradient_of_a_constant_channel(formula, value, shape, last, device):
    x = make_image(shape, torch.float32, device, last)
    x[:, 3] = value
    module = make_module(formula, 8, 1, torch.float32, device)
    if formula == "B0":
        module.v.data[3] = -1  # so that the batch's side of the maximum is the larger
    check_module(formula, module, x, frozen=["weight", "bias", "v"])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("width", "card"), [(16384, "hopper=0"), (16387, "hopper=0"), (200_000, ""), (200_004, "")]
)
@pytest.mark.parametrize("residual_dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_split_rows_with_a_residual_of_any_dtype(norm, width, card, dtype, residual_dtype):
    x, residual = torch.randn(2, 3, width, device="cuda")
    parameters = make_parameters(norm, width, dtype, "cuda")
    with foldnorm.plans.watch(card, card):
        check_norm(norm, x.to(dtype), (width,), *parameters, residual=residual.to(residual_dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(65536, 168), (6_000_000, 2, 2)], ids=str)
@pytest.mark.parametrize("batch", [False, True])
def test_a_mean_of_millions_of_losses(shape, batch):
    logits = 0.01 * torch.randn(shape, device="cuda")
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device="cuda")
    options = {"activation": "softmax", "batch": batch}
    assert_accurate(
        foldnorm.dice_loss(logits, labels, **options), exact_loss("dice", logits, labels, **options)
    )


@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=["kernel", "composite"])
def test_an_empty_background_that_is_left_out_spoils_nothing(precision, device):
    p = torch.rand(2, 3, 50, device=device).index_fill(1, torch.tensor(0, device=device), 0)
    labels = torch.randint(1, 3, (2, 50), device=device)
    p = p.to(precision).requires_grad_()
    loss = foldnorm.dice_loss(p, labels, include_background=False, eps=0.0)
    expected = exact_loss("dice", p[:, 1:], labels - 1, eps=0.0)
    assert_accurate(loss, expected)
    assert_accurate(torch.autograd.grad(loss, p)[0], torch.autograd.grad(expected, p)[0].double())
