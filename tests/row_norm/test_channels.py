"""The norms over channels at any rank and with an activation, and `normalize`."""

import pytest
import torch
from torch.nn import functional

import foldnorm

from common.oracle import GATES, assert_accurate, terms_like, widened
from image_norm.oracle import make_image

SHAPES = [(9, 24), (3, 24, 101), (2, 24, 6, 10), (2, 24, 3, 5, 7), (2, 24, 2, 3, 2, 4)]


def check(ours, exact, operands, incoming=None):
    leaves = [each.detach().requires_grad_() for each in operands]
    wide = [widened(each).requires_grad_() for each in operands]
    with foldnorm.plans.watch() as plans:
        output = ours(*leaves)
        incoming = torch.randn_like(output) if incoming is None else incoming.expand_as(output)
        found = torch.autograd.grad(output, leaves, incoming)
    assert len(plans) == (0 if output.dtype == torch.float64 else 2)
    assert_accurate(output, expected := exact(*wide))
    right = torch.autograd.grad(expected, wide, widened(incoming))
    for index, (gradient, each) in enumerate(zip(found, right, strict=True)):
        assert_accurate(
            gradient, each, f"gradient {index}", terms_like(incoming, each) * bool(index)
        )
    return output


def check_channels(norm, x, activation, incoming=None):
    parameters = torch.randn(2 if norm == "layer" else 1, x.shape[1], device=x.device)

    def exact(x, *affine):
        rows = getattr(functional, f"{norm}_norm")(
            x.movedim(1, -1), x.shape[1:2], *affine, eps=1e-6
        )
        return GATES[activation](rows.movedim(-1, 1))

    def ours(*operands):
        return getattr(foldnorm, f"{norm}_norm_2d")(*operands, activation=activation)

    return check(ours, exact, [x, *parameters], incoming)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=len)
def test_any_rank_keeps_its_layout(shape, last, activation, norm, dtype, device):
    x = make_image(shape, dtype, device, last)
    assert check_channels(norm, x, activation).stride() == x.stride()


@pytest.mark.parametrize("shape", [(2, 37, 50, 52), (3, 5, 7, 7), (1, 2050, 3, 3), (1, 3000, 2, 2)])
def test_sizes_with_an_activation(shape, device):
    check_channels("layer", make_image(shape, torch.bfloat16, device), "gelu")


def test_the_gradient_of_a_sum(device):
    x = make_image(SHAPES[2], torch.float16, device)
    check_channels("rms", x, "silu", incoming=torch.ones((), device=device, dtype=x.dtype))


def test_parameter_gradients_alone(device):
    x, weight = torch.randn(SHAPES[2], device=device), torch.randn(24, device=device)
    check(
        lambda w: foldnorm.rms_norm_2d(x, w, activation="silu"),
        lambda w: functional.silu(foldnorm.rms_norm_2d(widened(x), w)),
        [weight],
    )


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("dim", [1, -1])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [*SHAPES[:4], (3, 70001), (40, 30, 1024)], ids=str)
def test_normalize(shape, last, dim, kind, device):
    x = make_image(shape, kind, device, last)
    check(lambda x: foldnorm.normalize(x, dim=dim), lambda x: functional.normalize(x, dim=dim), [x])


@pytest.mark.parametrize("kind", [torch.float32, torch.float64])
@pytest.mark.parametrize("eps", [1e-12, 1e-3])
@pytest.mark.parametrize("dim", [1, -1])
@pytest.mark.parametrize("length", [0, 0.5, 2])
def test_normalize_divides_short_rows_by_eps(length, dim, eps, kind, device):
    x = (
        functional.normalize(torch.randn(2, 24, 40, device=device, dtype=kind), dim=dim)
        * length
        * eps
    )
    check(
        lambda x: foldnorm.normalize(x, 2, dim, eps),
        lambda x: functional.normalize(x, 2, dim, eps),
        [x],
    )


def test_second_derivatives_of_normalize(device):
    x = torch.randn(2, 5, 7, device=device)
    x[0] *= 0.01

    def second(normalize, x):
        y = normalize(x.requires_grad_(), eps=0.1)
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    found, expected = second(foldnorm.normalize, x), second(functional.normalize, widened(x))
    torch.testing.assert_close(found.double(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("options", [{"p": 1}, {"dim": 0}, {"dim": 2}, {"dim": (1, 2)}], ids=str)
def test_other_lengths_are_pytorchs(options, device):
    x = torch.randn(SHAPES[2], device=device)
    assert torch.equal(foldnorm.normalize(x, **options), functional.normalize(x, **options))


def test_normalize_under_autocast_has_pytorchs_dtype(device):
    x = torch.randn(SHAPES[2], device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert foldnorm.normalize(x).dtype == functional.normalize(x).dtype
