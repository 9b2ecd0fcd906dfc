"""GroupNorm, the EvoNorms and the channel norms against their formulas."""

import itertools
import random

import pytest
import torch
from torch.nn import functional

import foldnorm

from common.oracle import assert_accurate, channels_last, padded, shifted, widened
from image_norm.oracle import (
    FAMILIES,
    FORMULAS,
    check_image,
    check_module,
    exact_image_norm,
    make_image,
    make_module,
)


@pytest.fixture(params=[False, True], ids=["nchw", "nhwc"])
def last(request):
    return request.param


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.mark.parametrize("formula", FORMULAS)
def test_every_formula(formula, last, dtype, device):
    check_image(formula, (3, 24, 12, 10), 4, dtype, device, last)
    check_image(formula, (2, 15, 7, 7), 5, dtype, device, last)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 32, 9, 8), 32),
        ((2, 96, 14, 14), 32),
        ((2, 320, 32, 32), 32),
        ((3, 2048, 7, 7), 32),
        ((2, 2560, 8, 8), 1),
        ((2, 3001, 3, 4), 1),
        ((1, 16, 300, 301), 2),
        ((1, 32, 512, 256), 8),
        ((40, 64, 28, 28), 32),
        ((5, 1, 31, 33), 1),
        ((4, 64, 1, 1), 2),
        ((1, 12, 1, 50), 3),
    ],
    ids=str,
)
def test_shapes(shape, groups, family, last, device):
    check_image(family, shape, groups, torch.float32, device, last)


@pytest.mark.parametrize("seed", range(6))
def test_random_problems(seed, device):
    pick = random.Random(seed).choice
    for _ in range(20):
        formula, groups = pick(FORMULAS), pick([1, 2, 3, 8, 32])
        channels = groups * pick([1, 3, 4, 10]) + groups * 7 * (formula in ("layer", "rms"))
        shape = (pick([1, 2, 5]), channels, pick([3, 4, 7, 16, 33]), pick([4, 5, 14, 40]))
        dtype = pick([torch.float32, torch.float16, torch.bfloat16])
        x = make_image(shape, dtype, device, pick([False, True]))
        module = make_module(formula, channels, groups, pick([dtype, torch.float32]), device)
        check_module(formula, module, pick([x, x, shifted(x, pick([1, 2, 4]))]))


@pytest.mark.parametrize("shape", [(9, 48), (3, 12, 50), (2, 12, 3, 4, 5), (2, 12, 2, 3, 2, 3)])
def test_group_norm_of_every_rank(shape, last, device):
    x = make_image(shape, torch.float32, device, last and len(shape) < 6)
    check_module("gn silu", make_module("gn silu", shape[1], 3, x.dtype, device), x)


@pytest.mark.parametrize(
    ("shape", "groups"), [((70_000, 8, 2, 2), 1), ((2, 70_000, 2, 4), 70_000)], ids=str
)
def test_more_samples_or_groups_than_a_grid_is_high(shape, groups, family, device):
    check_image(family, shape, groups, torch.float32, device)


def test_operands_that_start_one_element_into_a_buffer(family, last, dtype, device):
    module = make_module(family, 16, 2, dtype, device)
    for tensor in module.state_dict(keep_vars=True).values():
        tensor.data = shifted(tensor.data)

    def moved(tensor):
        return shifted(tensor.movedim(1, -1)).movedim(-1, 1) if last else shifted(tensor)

    x = make_image((2, 16, 8, 8), dtype, device, last)
    check_module(family, module, moved(x))
    check_module(family, module, x, arrange=moved)


INCOMING = {
    "contiguous": torch.Tensor.contiguous,
    "channels-last": channels_last,
    "of a sum": lambda grad: grad[:1, :1, :1, :1].expand_as(grad),
    "of a pool": lambda grad: grad[:, :, :1, :1].expand_as(grad),
    "of a sum over channels": lambda grad: grad[:, :1].expand_as(grad),
    "transposed": lambda grad: grad.mT.contiguous().mT,
}


@pytest.mark.parametrize("incoming", INCOMING)
def test_layouts_of_the_incoming_gradient(incoming, family, last, device):
    check_image(family, (3, 16, 8, 12), 2, torch.float32, device, last, arrange=INCOMING[incoming])


def test_strided_input(family, last, device):
    module = make_module(family, 16, 2, torch.float32, device)
    x = make_image((4, 48, 8, 12), torch.float32, device, last)
    for view in (x[:, 16:32], x[::2, 3:19], x[:, :16, ::2, 1:], x[:1, :16].expand(3, -1, -1, -1)):
        check_module(family, module, view)
    check_module(family, module, padded(x[:, :16].flatten(2), 4).unflatten(2, (8, 12)))


def test_every_subset_of_gradients(family, last, device):
    names = ["x", "weight", "bias", "v"]
    for count in range(1, 5):
        for frozen in itertools.combinations(names, count):
            check_image(family, (2, 8, 6, 6), 2, torch.float32, device, last, frozen=frozen)


@pytest.mark.parametrize("formula", ["gn silu", "layer", "rms"])
def test_without_parameters(formula, last, device):
    module = make_module(formula, 12, 2, torch.float32, device, affine=False)
    check_module(formula, module, make_image((2, 12, 6, 6), torch.float32, device, last))


def test_a_weight_of_zero(family, device):
    module = make_module(family, 12, 2, torch.float32, device)
    torch.nn.init.zeros_(module.weight)
    check_module(family, module, make_image((2, 12, 6, 6), torch.float32, device))


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("side", [7, 32])
def test_out_dtype(out_dtype, side, last, dtype, device):
    x = make_image((2, 16, side, side), dtype, device, last).requires_grad_()
    exact = widened(x).requires_grad_()
    output = foldnorm.group_norm(x, 2, activation="gelu", out_dtype=out_dtype)
    expected = functional.gelu(functional.group_norm(exact, 2))
    assert output.dtype == out_dtype
    assert_accurate(output, expected)
    incoming = torch.randn_like(output)
    assert_accurate(
        *torch.autograd.grad(output, x, incoming),
        *torch.autograd.grad(expected, exact, widened(incoming)),
    )


@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (2, 8, 0, 4)])
def test_empty(shape, family, device):
    module = make_module(family, 8, 2, torch.float32, device)
    before = [buffer.clone() for buffer in module.buffers()]
    x = torch.empty(shape, device=device, requires_grad=True)
    output = module(x)
    assert output.shape == shape
    output.sum().backward()
    assert x.grad.shape == shape
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in module.parameters())
    assert all(map(torch.equal, before, module.buffers()))


@pytest.mark.parametrize("formula", FORMULAS)
def test_one_element(formula, device):
    module = make_module(formula, 1, 1, torch.float32, device)
    x = torch.full((1, 1, 1, 1), 1e6, device=device, requires_grad=True)
    output = module(x)
    output.backward()
    gradients = [leaf.grad for leaf in (x, *module.parameters())]
    assert all(each.isfinite().all() for each in (output, *gradients, *module.buffers()))
    if formula in ("gn", "layer"):
        assert output.item() == module.bias.item()
        assert module.weight.grad.item() == 0


@pytest.mark.parametrize("shape", [(2, 64, 56, 56), (1, 16, 512, 512), (2, 30, 7, 7)], ids=str)
@pytest.mark.parametrize("formula", ["gn", "layer", "S0", "B0"])
def test_large_mean(formula, shape, last, device):
    module = make_module(formula, shape[1], 2, torch.float32, device, eps=1e-8)
    module.reset_parameters()
    x = 100 + 0.01 * torch.randn(shape, device=device)
    state = {name: widened(tensor) for name, tensor in module.state_dict().items()}
    exact, _ = exact_image_norm(formula, module, widened(x), state)
    found = widened(module(channels_last(x) if last else x))
    assert ((found - exact).abs() / exact.abs().clamp(min=1)).max() < 0.005


@pytest.mark.parametrize("formula", ["gn", "layer"])
def test_an_outlier_in_first_place(formula, last, device):
    x = make_image((2, 64, 32, 32), torch.float32, device, last)
    x[:, 0, 0, 0] = 1e6
    check_module(formula, make_module(formula, 64, 2, x.dtype, device), x)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0, torch.float16), (0.1, torch.float32), (-3e38, torch.float32), (6e4, torch.float16)],
)
@pytest.mark.parametrize("shape", [(2, 30, 7, 7), (2, 40, 64, 64), (1, 8, 600, 600)], ids=str)
@pytest.mark.parametrize("formula", ["gn", "layer"])
def test_constant_rows_give_the_bias(formula, shape, value, dtype, last, device):
    module = make_module(formula, shape[1], 2, dtype, device, eps=1e-12)
    x = torch.full(shape, value, dtype=dtype, device=device)
    output = module(channels_last(x) if last else x)
    assert torch.equal(output, module.bias[:, None, None].expand(shape))


@pytest.mark.parametrize("formula", ["gn", "S2", "B1", "layer", "rms"])
def test_float16_whose_squares_overflow(formula, last, device):
    x = 20000 * make_image((2, 32, 16, 16), torch.float16, device, last).sign()
    check_module(formula, make_module(formula, 32, 2, torch.float32, device), x)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("formula", ["gn relu", "gn gelu", "S0", "S1 relu", "B0", "B2", "layer"])
def test_a_bad_element_spoils_only_what_shares_its_statistics(formula, bad, last, device):
    module = make_module(formula, 12, 4, torch.float32, device)
    x = make_image((3, 12, 7, 7), torch.float32, device, last)
    clean = module(x)
    x[1, 4, 2, 3] = bad
    spoiled = torch.zeros_like(x, dtype=torch.bool)
    sharing = {"B": (slice(None), 4), "l": (1, slice(None), 2, 3)}
    spoiled[sharing.get(formula[0], (1, slice(3, 6)))] = True
    output = module(x)
    assert torch.equal(output.isfinite(), ~spoiled)
    assert torch.equal(output[~spoiled], clean[~spoiled])


def test_an_in_place_activation_after_the_norm(family, last, device):
    module = make_module(family, 8, 2, torch.float32, device)
    x = make_image((2, 8, 6, 6), torch.float32, device, last).requires_grad_()
    found, expected = (
        torch.autograd.grad(relu(module(x)).square().sum(), [x, *module.parameters()])
        for relu in (torch.relu_, torch.relu)
    )
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("shape", [(8, 64, 56, 56), (1, 16, 512, 512)], ids=str)
def test_the_same_bits_every_time(shape, family, last, device):
    module = make_module(family, shape[1], 4, torch.float32, device)
    x = make_image(shape, torch.float32, device, last).requires_grad_()

    def step():
        output = module(x)
        return output, *torch.autograd.grad(output, [x, *module.parameters()], x.detach())

    first = step()
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        for _ in range(100 if device == "cuda" else 1):
            assert all(map(torch.equal, step(), first))
    finally:
        torch.set_num_threads(threads)


def test_backward_saves_only_the_input_parameters_and_statistics(family, last, device):
    module = make_module(family, 32, 4, torch.float32, device)
    x = make_image((4, 32, 16, 16), torch.float32, device, last).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        module(x)
    operands = {leaf.data_ptr() for leaf in (x, *module.parameters())}
    assert sum(t.numel() for t in saved if t.data_ptr() not in operands) <= x.numel() // 16


def test_evaluation_remembers_the_running_var_that_it_used(device):
    module = make_module("B0 eval", 8, 1, torch.float32, device)
    x = make_image((2, 8, 6, 6), torch.float32, device).requires_grad_()
    expected = torch.autograd.grad(module(x).square().sum(), x)
    loss = module(x).square().sum()
    module.train()(5 * x)
    assert torch.equal(*torch.autograd.grad(loss, x), *expected)
