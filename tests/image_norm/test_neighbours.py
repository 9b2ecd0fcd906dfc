"""The bias before an image norm, and the scale, shift and residual after it."""

import pytest
import torch
from torch.nn import functional

import foldnorm

from common.oracle import assert_accurate, channels_last, shifted
from image_norm.neighbours import (
    EVERYTHING,
    KINDS,
    check_neighbours,
    check_operands,
    make_operands,
)
from image_norm.oracle import make_image

SHAPE = (3, 12, 10, 14)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("neighbours", ["", "input_bias", "INPUT_BIAS", "residual", EVERYTHING])
@pytest.mark.parametrize("kind", KINDS)
def test_each_norm(kind, neighbours, last, dtype, device):
    with foldnorm.plans.watch() as plans:
        output, *_ = check_neighbours(kind, SHAPE, neighbours, dtype, device, last, gate="silu")
    assert len(plans) == 2
    assert output.dtype == dtype
    assert output.is_contiguous(memory_format=torch.channels_last) == last


@pytest.mark.parametrize(
    "neighbours",
    [
        "scale",
        "SCALE",
        "shift",
        "SHIFT",
        "scale SHIFT",
        "SCALE shift input_bias",
        "scale INPUT_BIAS",
    ],
)
def test_sides_for_all_samples_and_for_each(neighbours, device):
    check_neighbours("group", SHAPE, neighbours, torch.float32, device, groups=3)


@pytest.mark.parametrize("gate", [None, "relu", "gelu", "leaky_relu", 0.3, 0.0, -1.5])
@pytest.mark.parametrize("kind", ["group", "batch"])
def test_a_residual_before_each_activation(kind, gate, dtype, device):
    check_neighbours(kind, SHAPE, "residual", dtype, device, last=True, gate=gate)


@pytest.mark.parametrize(
    ("shape", "last"),
    [
        ((9, 6), False),
        ((300, 64), False),
        ((2, 6, 301), False),
        ((5, 14, 7, 7), False),
        ((5, 14, 7, 7), True),
        ((1, 8, 130, 132), True),
        ((2, 4, 130, 131), False),
        ((2, 8, 3, 4, 5), True),
        ((2, 1100, 3, 3), True),
        ((7, 1, 5, 6), False),
    ],
)
@pytest.mark.parametrize("neighbours", ["residual", "input_bias", EVERYTHING])
@pytest.mark.parametrize("kind", ["group", "batch", "frozen"])
def test_shapes(kind, neighbours, shape, last, device):
    check_neighbours(kind, shape, neighbours, torch.bfloat16, device, last, gate="relu", groups=1)


@pytest.mark.parametrize("wanted", ["input", "weight", "input_bias", "shift", "residual"])
@pytest.mark.parametrize("neighbours", ["INPUT_BIAS shift", EVERYTHING])
@pytest.mark.parametrize("kind", KINDS)
def test_one_gradient_alone(kind, neighbours, wanted, device):
    operands = make_operands(kind, make_image(SHAPE, torch.float16, device), neighbours)
    check_operands(kind, operands, "silu", frozen=operands.keys() - {wanted})


@pytest.mark.parametrize("kind", ["group", "batch"])
def test_operands_are_read_where_they_lie(kind, device):
    x = make_image(SHAPE, torch.bfloat16, device, last=True)
    operands = make_operands(kind, x, EVERYTHING)
    embedding = torch.randn(3, 3 * 12 + 1, 1, 1, device=device, dtype=x.dtype)
    operands["input_bias"] = torch.randn(1, 12, device=device).expand(3, 12)
    if kind == "group":
        operands["scale"], operands["shift"] = embedding[:, 1:13], embedding[:, 13:37:2]
    for residual in (x.flip(0).contiguous(), shifted(x.flip(1).contiguous()), x[:1].expand_as(x)):
        check_operands(
            kind, operands | {"residual": residual}, "relu", arrange=torch.Tensor.contiguous
        )
    check_operands(
        kind, operands, "silu", arrange=lambda grad: grad[:1, :1, :1, :1].expand_as(grad)
    )


@pytest.mark.parametrize("shape", [(12,), (12, 1, 1), (1, 12), (1, 12, 1, 1), (3, 12, 1)])
def test_trailing_ones(shape, device):
    x, side = torch.randn(SHAPE, device=device), torch.randn(shape, device=device)
    expected = functional.group_norm(x.double() + side.view(-1, 12, 1, 1), 2)
    assert_accurate(foldnorm.group_norm(x, 2, input_bias=side), expected)


def test_a_wider_residual_widens_the_result(device):
    operands = make_operands("batch", make_image(SHAPE, torch.bfloat16, device), "residual")
    operands["residual"] = torch.randn(SHAPE, device=device)
    assert check_operands("batch", operands, "relu")[0].dtype == torch.float32


@pytest.mark.parametrize("kind", ["group", "batch"])
def test_a_large_bias_costs_no_more_than_its_addition(kind, device):
    x = make_image(SHAPE, torch.float32, device)
    bias = torch.full((12,), 4096.0, device=device)
    if kind == "group":
        found = foldnorm.group_norm(x, 2, input_bias=bias)
        expected = functional.group_norm(x.double(), 2)
    else:
        found = foldnorm.batch_norm(x, None, None, training=True, input_bias=bias)
        expected = functional.batch_norm(x.double(), None, None, training=True)
    assert (found - expected).abs().max() < 8 * 4096 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("gate", ["relu", 0.2, "silu"])
@pytest.mark.parametrize("kind", KINDS)
def test_composite_form(kind, gate, device):
    operands = make_operands(kind, make_image(SHAPE, torch.float64, device), EVERYTHING)
    with foldnorm.plans.watch() as plans:
        check_operands(kind, {n: t.double() for n, t in operands.items()}, gate)
    assert not plans


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
@pytest.mark.parametrize("training", [False, True])
def test_second_derivatives(training, activation, device):
    operands = make_operands("batch", torch.randn(4, 3, 5, device=device), EVERYTHING)
    running = torch.rand(2, 3, device=device) + 0.5

    def second(dtype):
        leaves = {n: t.detach().to(dtype).requires_grad_() for n, t in operands.items()}
        x, *affine = list(leaves.values())[:3]
        options = dict(list(leaves.items())[3:], activation=activation)
        y = foldnorm.batch_norm(x, *running.to(dtype, copy=True), *affine, training, **options)
        first = torch.autograd.grad(y.sin().sum(), list(leaves.values()), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), list(leaves.values()))

    for found, expected in zip(second(torch.float32), second(torch.float64), strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=1e-3, atol=1e-3)


def test_the_same_bits_each_time(device):
    operands = make_operands(
        "group", make_image((4, 32, 40, 40), torch.bfloat16, device), EVERYTHING
    )
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(check_operands("group", operands, "silu"))
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
def test_a_residual_saves_no_more_than_pytorch(activation, device):
    x, residual = (channels_last(torch.randn(SHAPE, device=device)).requires_grad_() for _ in "xr")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = foldnorm.batch_norm(
            x, None, None, None, None, True, activation=activation, residual=residual
        )
    kept = {None: [], "silu": [residual]}.get(activation, [y])
    assert [t.data_ptr() for t in saved if t.shape == x.shape] == [t.data_ptr() for t in (x, *kept)]


@pytest.mark.parametrize("shape", [(), (3,), (2, 12), (3, 12, 10, 14), (12, 3), (3, 1, 12)])
@pytest.mark.parametrize("name", ["input_bias", "scale", "shift"])
def test_a_side_of_another_shape(name, shape, device):
    with pytest.raises(RuntimeError, match=rf"{name} has shape .* must be \(12\) or \(3, 12\)"):
        foldnorm.group_norm(
            torch.randn(SHAPE, device=device), 2, **{name: torch.randn(shape, device=device)}
        )


def test_a_residual_of_another_shape(device):
    x = torch.randn(SHAPE, device=device)
    with pytest.raises(RuntimeError, match="residual has shape"):
        foldnorm.instance_norm(x, residual=x[:1])
