"""LayerNorm and RMSNorm: shapes, layouts and options."""

import itertools
import random

import pytest
import torch

import foldnorm

from common.oracle import assert_accurate, padded, shifted
from row_norm.oracle import check_norm, check_rows, exact_norm, make_parameters, our_norm

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def test_every_small_width(norm, dtype, device):
    for width in range(1, 131):
        check_rows(norm, 37, width, dtype, device)


@pytest.mark.parametrize(
    "width",
    [256, 512, 768, 1024, 1200, 2048, 3584, 4096, 8192, 12288, 16384, 32768, 65536, 131072, 262144],
)
def test_wide_rows_and_their_neighbours(norm, width, dtype, device):
    for step in (-8, -1, 0, 1, 8):
        check_rows(norm, 3, width + step, dtype, device)


@pytest.mark.parametrize(
    ("rows", "width"),
    [
        (1, 4096),
        (300, 768),
        (1100, 2050),
        (70_000, 24),
        (66_000, 33),
        (2, 1_200_001),
        (300, 20_000),
        (3000, 301),
        (150, 40_001),
        (30, 300_000),
    ],
)
def test_few_and_many_rows(norm, rows, width, dtype, device):
    check_rows(norm, rows, width, dtype, device)


def test_millions_of_rows_keep_parameter_gradients_accurate(norm, device):
    x = torch.randn(2_100_000, 8, device=device) + torch.arange(8, device=device)
    check_norm(
        norm,
        x,
        (8,),
        *make_parameters(norm, 8, torch.float32, device),
        incoming=[torch.rand_like(x)],
    )


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((7,), 1),
        ((4, 6), 2),
        ((3, 1, 5), 2),
        ((2, 3, 4, 5), 3),
        ((2, 1, 3, 1, 8), 1),
        ((2, 3, 2, 4, 1), 2),
    ],
)
def test_ranks(norm, shape, dims, dtype, device):
    x = torch.randn(shape, dtype=dtype, device=device)
    check_norm(norm, x, shape[-dims:], *make_parameters(norm, shape[-dims:], dtype, device))


@pytest.mark.parametrize("width", [24, 1024, 1027])
@pytest.mark.parametrize("moved", ["x", "weight", "bias", "residual", "gradient"])
def test_an_operand_one_element_into_its_buffer(norm, width, moved, dtype, device):
    x, residual, gradient = torch.randn(3, 19, width, dtype=dtype, device=device)
    weight, bias = make_parameters(norm, width, dtype, device)
    operands = {
        "x": x.clone(),
        "weight": weight,
        "bias": bias,
        "residual": residual.clone(),
        "gradient": gradient.clone(),
    }
    if operands[moved] is not None:
        operands[moved] = shifted(operands[moved])
    gradient = operands.pop("gradient")
    check_norm(norm, shape=(width,), incoming=[gradient, gradient], **operands)


LAYOUTS = {
    "transposed": lambda t: t.transpose(-1, -2).contiguous().transpose(-1, -2),
    "leading_swapped": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "padded": lambda t: padded(t, 16, 8),
    "padded_oddly": lambda t: padded(t, 3, 1),
    "heads_of_qkv": lambda t: torch.stack([t, t, t], 2)[:, :, 1],
    "every_other": lambda t: torch.stack([t, t], -1)[..., 0],
    "expanded": lambda t: t[:1].expand(t.shape),
    "one_value": lambda t: t[0, 0, 0, 0].expand(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [1, 3])
def test_layouts_give_the_bits_of_a_contiguous_copy(norm, layout, dims, dtype, device):
    x, gradient = torch.randn(2, 3, 5, 4, 64, dtype=dtype, device=device)
    shape = x.shape[-dims:]
    parameters = make_parameters(norm, shape, dtype, device)
    check_norm(norm, x, shape, *parameters, incoming=[LAYOUTS[layout](gradient)])
    if layout != "one_value":
        strided = LAYOUTS[layout](x)
        output = check_norm(norm, strided, shape, *parameters, incoming=[gradient])[0]
        assert torch.equal(output, our_norm(norm, strided.contiguous(), shape, *parameters)[0])


def test_strided_parameters(norm, device):
    weight, bias = (
        p if p is None else p.t() for p in make_parameters(norm, (6, 4), torch.float32, device)
    )
    check_norm(norm, torch.randn(5, 4, 6, device=device), (4, 6), weight, bias)


@pytest.mark.parametrize(("rows", "width"), [(9, 40), (9, 1001), (2100, 1024)])
def test_every_subset_of_parts_and_of_gradients(norm, rows, width, device):
    x, residual = torch.randn(2, rows, width, device=device)
    weight, bias = make_parameters(norm, width, torch.float32, device)
    optional = {"residual": residual, "weight": weight, "bias": bias}
    states = [
        ("absent",) if t is None else ("absent", "frozen", "trained") for t in optional.values()
    ]
    for x_state, *chosen in itertools.product(("frozen", "trained"), *states):
        state = dict(zip(optional, chosen, strict=True), x=x_state)
        present = {name: t for name, t in optional.items() if state[name] != "absent"}
        check_norm(
            norm, x, (width,), frozen=[name for name in state if state[name] == "frozen"], **present
        )


@pytest.mark.parametrize("width", [72, 1000, 1003])
def test_every_mix_of_dtypes(norm, width, device):
    for of_x, of_residual, of_parameters, of_output in itertools.product(
        DTYPES, (None, *DTYPES), DTYPES, DTYPES
    ):
        x = torch.randn(5, width, dtype=of_x, device=device)
        residual = of_residual and torch.randn_like(x, dtype=of_residual)
        check_norm(
            norm,
            x,
            (width,),
            *make_parameters(norm, width, of_parameters, device),
            residual=residual,
            out_dtype=of_output,
        )


def test_weight_and_bias_of_two_dtypes(device):
    x = torch.randn(5, 64, dtype=torch.bfloat16, device=device)
    check_norm("layer", x, (64,), torch.randn_like(x[0]), torch.randn(64, device=device))


@pytest.mark.parametrize("width", [64, 4099])
def test_weight_offset_is_added_before_any_rounding(norm, width, dtype, device):
    x = torch.randn(8, width, dtype=dtype, device=device)
    weight, bias = make_parameters(norm, width, dtype, device)
    check_norm(norm, x, (width,), weight / 100, bias, weight_offset=1.0)
    check_norm(norm, x, (width,), None, bias, weight_offset=3.0)


def test_a_weight_of_zero(norm, dtype, device):
    x = torch.randn(8, 96, dtype=dtype, device=device)
    weight, bias = make_parameters(norm, 96, dtype, device)
    check_norm(norm, x, (96,), torch.zeros_like(weight), bias)


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_result_of_a_residual_form_is_used(norm, used, device):
    x, residual = (torch.randn(4, 32, device=device, requires_grad=True) for _ in range(2))
    gradient = torch.randn_like(x)
    found = torch.autograd.grad(
        our_norm(norm, x, (32,), residual=residual)[used], (x, residual), gradient
    )
    total = (x + residual).double()
    (expected,) = torch.autograd.grad(
        (exact_norm(norm, total, (32,)), total)[used], total, gradient.double()
    )
    for each in found:
        assert_accurate(each, expected)


def test_default_eps_of_rms_norm_is_float32s(dtype, device):
    x = (torch.randn(4, 256, device=device) * 1e-3).to(dtype)
    assert_accurate(
        foldnorm.rms_norm(x, 256), exact_norm("rms", x, (256,), eps=torch.finfo(torch.float32).eps)
    )


def test_float64(norm, device):
    x = torch.randn(4, 33, dtype=torch.float64, device=device)
    parameters = make_parameters(norm, 33, torch.float64, device)
    torch.testing.assert_close(
        our_norm(norm, x, (33,), *parameters)[0],
        exact_norm(norm, x, (33,), *parameters),
        rtol=1e-12,
        atol=1e-12,
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_problems(seed, device):
    rng = random.Random(seed)

    def placed(shape, dtype):
        tensor = torch.randn(shape, dtype=dtype, device=device)
        extra = rng.choice([1, 5, 8, 64])
        return rng.choice(
            [
                tensor,
                tensor,
                shifted(tensor, rng.randint(1, 8)),
                padded(tensor, extra, rng.choice([0, extra])),
            ]
        )

    def some_dtype(usual):
        return rng.choice([usual, usual, torch.float32])

    for _ in range(25):
        norm, dtype = rng.choice(["layer", "rms"]), rng.choice(DTYPES)
        width = max(1, int(2 ** rng.uniform(0, 14))) * rng.choice([1, 8])
        shape = (rng.randint(1, 3), max(1, int(2 ** rng.uniform(0, 20)) // width), width)
        dtypes = [some_dtype(dtype) for _ in range(rng.choice([1, 1, 2]))]
        weight, bias = (
            placed((width,), some_dtype(dtype)) if rng.random() < 0.8 else None for _ in range(2)
        )
        check_norm(
            norm,
            placed(shape, dtype),
            (width,),
            weight,
            bias if norm == "layer" else None,
            residual=placed(shape, dtypes[1]) if dtypes[1:] else None,
            incoming=[placed(shape, each) for each in dtypes],
            weight_offset=rng.choice([0.0, 1.0]),
            out_dtype=dtypes[0],
        )


@pytest.mark.parametrize(
    ("rows", "width"), [(50, 17), (9, 768), (9, 4099), (3, 40_000), (2, 300_001)]
)
@pytest.mark.parametrize("layout", ["dense", "padded", "padded_oddly", "transposed"])
def test_in_place(rows, width, layout, dtype, device):
    x = torch.randn(rows, width, dtype=dtype, device=device)
    parameters = make_parameters("layer", width, dtype, device)
    target = x.clone() if layout == "dense" else LAYOUTS[layout](x)
    assert foldnorm.layer_norm_(target, width, *parameters) is target
    assert_accurate(target, exact_norm("layer", x, (width,), *parameters))
    if layout.startswith("padded"):
        assert target._base.isnan().sum() == target._base.numel() - x.numel()


def test_in_place_with_a_row_as_its_weight(device):
    x = torch.randn(600, 64, device=device)
    expected = exact_norm("layer", x, (64,), x[0])
    assert_accurate(foldnorm.layer_norm_(x, 64, x[0]), expected)


def test_in_place_tells_autograd(device):
    x = torch.randn(4, 8, device=device)
    product = x * torch.ones(8, device=device, requires_grad=True)
    foldnorm.layer_norm_(x, 8)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
