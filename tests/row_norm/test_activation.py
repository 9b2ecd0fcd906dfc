"""`activation=` on the row norms: their fused epilogue."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import foldnorm

from common.oracle import GATES, assert_accurate, padded, shifted
from row_norm.oracle import check_norm, check_rows, make_parameters, our_norm


@pytest.fixture(params=["relu", "silu", "gelu"])
def activation(request):
    return request.param


@pytest.mark.parametrize(("rows", "width"), [(37, 64), (300, 101), (5, 4096), (2, 70_001)])
def test_values_and_gradients(norm, activation, rows, width, dtype, device):
    check_rows(norm, rows, width, dtype, device, activation=activation)


@pytest.mark.parametrize("frozen", [("x",), ("x", "weight"), ("x", "bias"), ("weight", "bias")])
def test_a_frozen_parameter_still_moves_the_activation(frozen, activation, device):
    check_rows("layer", 300, 40, torch.float32, device, frozen=frozen, activation=activation)


@pytest.mark.parametrize("place", [torch.clone, shifted, partial(padded, extra=8)])
@pytest.mark.parametrize("absent", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_with_the_other_options(place, absent, dtype, device):
    x = place(torch.randn(19, 72, dtype=dtype, device=device))
    both = zip(("weight", "bias"), make_parameters("layer", 72, torch.float32, device), strict=True)
    parameters = {name: place(each) for name, each in both if name not in absent}
    for options in [{"weight_offset": 1.0}, {"out_dtype": torch.float32}, {"residual": x.flip(0)}]:
        check_norm("layer", x, (72,), **parameters, **options, activation="silu")


def test_it_takes_one_pass_each_way_and_saves_no_result(norm, activation, device):
    x = torch.randn(8, 64, device=device, requires_grad=True)
    parameters, saved = make_parameters(norm, 64, x.dtype, device), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with foldnorm.plans.watch() as plans, hooks:
        our_norm(norm, x, 64, *parameters, activation=activation)[0].sum().backward()
    assert len(plans) == 2
    assert [each.data_ptr() for each in saved if each.shape == x.shape] == [x.data_ptr()]


def test_only_an_activation_needs_the_bias_unchanged(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    weight, bias = make_parameters("layer", 8, x.dtype, device)
    plain, fused = (foldnorm.layer_norm(x, 8, weight, bias, activation=a) for a in (None, "relu"))
    bias.add_(1)
    plain.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fused.sum().backward()


def test_huge_values_and_nan(activation, device):
    x = torch.randn(3, 19, device=device)
    x[2, 0] = torch.nan
    bias = torch.tensor([1e30, -1e30, 100, -100, *[0] * 11, 1e30, -1e30, 100, -100], device=device)
    leaves = [x.requires_grad_(), x.detach().double().requires_grad_()]
    found = foldnorm.layer_norm(x, 19, None, bias, activation=activation)
    exact = GATES[activation](functional.layer_norm(leaves[1], (19,), None, bias.double()))
    assert found[2].isnan().all()
    torch.testing.assert_close(found[:2], exact[:2].float())
    (found.sum() + exact.sum()).backward()
    assert_accurate(leaves[0].grad[:2], leaves[1].grad[:2])


def test_float64_has_first_and_second_derivatives(activation, device):
    x = torch.randn(3, 5, dtype=torch.float64, device=device)
    leaves = [each.requires_grad_() for each in (x, *make_parameters("layer", 5, x.dtype, device))]

    def function(x, weight, bias):
        return foldnorm.layer_norm(x, 5, weight, bias, activation=activation)

    exact = GATES[activation](functional.layer_norm(x, (5,), *leaves[1:]))
    torch.testing.assert_close(function(*leaves), exact)
    assert torch.autograd.gradgradcheck(function, leaves)


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        (torch.nn.SiLU, functional.silu),
        (torch.nn.GELU("tanh"), partial(functional.gelu, approximate="tanh")),
        ("mish", functional.mish),
        (torch.tanh, torch.tanh),
    ],
)
def test_any_activation_is_taken(norm, given, meaning, device):
    x = torch.randn(5, 24, device=device)
    expected = meaning(our_norm(norm, x, 24)[0])
    torch.testing.assert_close(our_norm(norm, x, 24, activation=given)[0], expected)


def test_an_unknown_activation_is_named(norm):
    with pytest.raises(ValueError, match="'sulu' is unknown"):
        our_norm(norm, torch.ones(2, 8), 8, activation="sulu")
    with pytest.raises(TypeError, match="an activation must be"):
        our_norm(norm, torch.ones(2, 8), 8, activation=3)


def test_nested_input(device):
    parts = [torch.randn(length, 8, device=device) for length in (2, 5)]
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged)
    found = foldnorm.rms_norm(nested, 8, activation="silu").unbind()
    for part, each in zip(parts, found, strict=True):
        assert torch.equal(each, foldnorm.rms_norm(part, 8, activation="silu"))


def test_a_row_has_the_same_bits_in_any_batch_and_at_any_address(norm, dtype, device):
    for width in (24, 101, 768, 8192):
        x = torch.randn(70, width, dtype=dtype, device=device)
        parameters = make_parameters(norm, width, dtype, device)
        whole, alone = (
            our_norm(norm, each, width, *parameters, activation="gelu")[0]
            for each in (x, shifted(x[3:4]))
        )
        assert torch.equal(whole[3:4], alone)


def test_compiled_autograd_tells_activations_apart(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    compiler = torch.compile(backend="eager")
    for name in GATES:
        (expected,) = torch.autograd.grad(foldnorm.rms_norm(x, 8, activation=name).sum(), x)
        with torch._dynamo.compiled_autograd._enable(compiler):
            (found,) = torch.autograd.grad(foldnorm.rms_norm(x, 8, activation=name).sum(), x)
        assert torch.equal(found, expected)
