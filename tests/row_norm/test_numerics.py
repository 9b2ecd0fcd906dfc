"""LayerNorm and RMSNorm on values and sizes that have broken other kernels."""

import pytest
import torch

import foldnorm

from common.oracle import assert_accurate, shifted
from row_norm.oracle import check_norm, exact_norm, make_parameters, our_norm

# One for each way to hold a row.
WIDTHS = [5, 96, 301, 1000, 4099, 32768, 70_001, 600_000]


@pytest.mark.parametrize("shape", [(0, 16), (3, 0, 4099), (0, 0), (4, 0)])
def test_empty(norm, shape, dtype, device):
    x = torch.empty(shape, dtype=dtype, device=device, requires_grad=True)
    parameters = [
        p.requires_grad_() for p in make_parameters(norm, shape[-1], dtype, device) if p is not None
    ]
    (output,) = our_norm(norm, x, shape[-1:], *parameters)
    output.sum().backward()
    assert output.shape == x.grad.shape == shape
    for parameter in parameters:
        assert torch.equal(parameter.grad, torch.zeros_like(parameter))


def test_one_element_gives_the_bias(device):
    x = torch.full((7, 1), 1e6, device=device)
    weight, bias = make_parameters("layer", 1, torch.float32, device)
    output, grad_x, grad_weight, _ = check_norm("layer", x, (1,), weight, bias)
    assert torch.equal(output, bias.expand(7, 1))
    assert not grad_x.any()
    assert not grad_weight.any()


@pytest.mark.parametrize("width", WIDTHS[1:])
def test_large_mean(width, device):
    x = 100 + 0.01 * torch.randn(4, width, device=device)
    exact = exact_norm("layer", x, (width,))
    # Half a unit in the last place of 100, over the deviation, is 4e-4.
    assert (foldnorm.layer_norm(x, width) - exact).abs().max() < 1.5e-3


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("place", [0, -1])
def test_an_outlier(norm, width, place, device):
    x = torch.randn(4, width, device=device)
    x[:, place] = 1e5
    check_norm(norm, x, (width,), *make_parameters(norm, width, torch.float32, device))


@pytest.mark.parametrize("width", WIDTHS)
def test_constant_rows_give_the_bias(width, dtype, device):
    limits = torch.finfo(dtype)
    values = torch.tensor(
        [0, 0.1, -1234.567, limits.max, limits.min, limits.tiny / 4], dtype=dtype, device=device
    )
    weight, bias = make_parameters("layer", width, dtype, device)
    output = foldnorm.layer_norm(values[:, None].repeat(1, width), width, weight, bias, 1e-12)
    assert torch.equal(output, bias.expand_as(output))


def test_rms_norm_of_zeros(dtype, device):
    x = torch.zeros(3, 100, dtype=dtype, device=device)
    assert torch.equal(foldnorm.rms_norm(x, 100, eps=1e-12), x)


@pytest.mark.parametrize("width", [2, 4096, 4098, 600_000])
def test_float16_does_not_overflow(norm, width, device):
    signs = torch.tensor([1, -1], dtype=torch.float16, device=device).repeat(3, width // 2)
    assert torch.equal(our_norm(norm, 20000 * signs, (width,))[0], signs)


def test_denormals_are_kept(device):
    x = torch.tensor([[1e-40, -1e-40] * 8], device=device)
    assert torch.equal(foldnorm.layer_norm(x, 16, eps=1.0), x)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_element_spoils_only_its_row(norm, width, poison, dtype, device):
    def output_and_gradient(x):
        x = x.clone().requires_grad_()
        (output,) = our_norm(norm, x, (width,))
        return output, *torch.autograd.grad(output, x, gradient)

    x, gradient = torch.randn(2, 4, width, dtype=dtype, device=device)
    clean = output_and_gradient(x)
    x[1, -1] = x[2, 0] = poison
    for found, expected in zip(output_and_gradient(x), clean, strict=True):
        assert not found[1:3].isfinite().all(1).any()
        assert torch.equal(found[::3], expected[::3])


def test_negative_eps(norm, device):
    check_norm(norm, 3 * torch.randn(4, 256, device=device), (256,), eps=-0.5)


@pytest.mark.parametrize("width", [7, 96, 130, 768, 1001, 4096, 4099, 8191, 8192])
def test_a_row_has_the_same_bits_alone_and_among_thousands(norm, width, dtype, device):
    x = torch.randn(4096, width, dtype=dtype, device=device)
    parameters = make_parameters(norm, width, dtype, device)
    (together,) = our_norm(norm, x, (width,), *parameters)
    for rows in (slice(0, 1), slice(1, 2), slice(2051, 2052), slice(4095, 4096), slice(3, 300)):
        for alone in (x[rows], x[rows].clone(), shifted(x[rows])):
            assert torch.equal(our_norm(norm, alone, (width,), *parameters)[0], together[rows])


def test_a_residual_form_of_whole_packs_has_the_bits_of_its_two_steps(norm, dtype, device):
    for width in (96, 1000, 4096):
        x, residual = torch.randn(2, 9, width, dtype=dtype, device=device)
        for parameters in ((), make_parameters(norm, width, dtype, device)):
            assert torch.equal(
                our_norm(norm, x, (width,), *parameters, residual=residual)[0],
                our_norm(norm, x + residual, (width,), *parameters)[0],
            )


@pytest.mark.parametrize(
    ("rows", "width"), [(16, 16384), (3000, 768), (700, 4099), (100, 32768), (2, 600_000)]
)
def test_the_same_bits_every_time(norm, rows, width, device):
    x, gradient = torch.randn(2, rows, width, device=device)
    leaves = [
        t.requires_grad_()
        for t in (x, *make_parameters(norm, width, x.dtype, device))
        if t is not None
    ]

    def step():
        (output,) = our_norm(norm, leaves[0], (width,), *leaves[1:])
        return output, *torch.autograd.grad(output, leaves, gradient)

    first = step()
    for _ in range(100):
        assert all(map(torch.equal, step(), first))


def test_aliasing(norm, device):
    a, b = (torch.randn(6, 64, device=device, requires_grad=True) for _ in range(2))
    gradient = torch.randn_like(a)
    kept = gradient.clone()
    (our_norm(norm, a, (64,))[0].relu_() + b).backward(gradient)
    exact = a.detach().double().requires_grad_()
    exact_norm(norm, exact, (64,)).relu().backward(kept.double())
    assert_accurate(a.grad, exact.grad)
    assert torch.equal(b.grad, kept)
    assert torch.equal(gradient, kept)
    check_norm(norm, a, (64,), residual=a)


def test_input_and_residual_get_separate_grads(norm, device):
    x, residual = (torch.randn(6, 64, device=device, requires_grad=True) for _ in range(2))
    our_norm(norm, x, (64,), residual=residual)[0].backward(torch.randn_like(x))
    assert x.grad.data_ptr() != residual.grad.data_ptr()
