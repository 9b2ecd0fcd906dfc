"""Modulation, gates, rotary tables, and weights for each head."""

import itertools

import pytest
import torch

import foldnorm

from common.oracle import EPS, padded, shifted
from row_norm.sides import FORMS, check_sides, random_operands, usual_operands

SHAPE = (3, 37, 48)
SIDES = [(48,), (3, 1, 48), (1, 37, 48), SHAPE]


@pytest.mark.parametrize("width", [2, 6, 44, 128, 510, 1152, 2050, 20000, 65536])
@pytest.mark.parametrize("form", FORMS)
def test_widths(form, width, dtype, device):
    with foldnorm.plans.watch() as plans:
        operands = usual_operands(form, (2, 5 if width > 2050 else 21, width), device, dtype)
        if width == 2:  # two values that happen to be close are ill-conditioned
            operands["residual" if "add" in form else "x"][..., 0] += 30
        check_sides(form, operands, frozen=["x", "residual", "gate"] if width == 2 else [])
    assert len(plans) == (0 if form == "rotary" and width > 512 else 2)


def test_wider_rows_take_the_composite_form(device):
    with foldnorm.plans.watch() as plans:
        check_sides("add rms", usual_operands("add rms", (2, 2, 65537), device, torch.float32))
    assert not plans


@pytest.mark.parametrize(
    ("scale", "shift", "gate"), list(itertools.product(SIDES, repeat=3)), ids=str
)
def test_sides_that_broadcast_in_each_way(scale, shift, gate, device):
    operands = usual_operands("add layer", SHAPE, device, torch.bfloat16)
    operands |= random_operands(device, torch.bfloat16, scale=scale, shift=shift, gate=gate)
    with foldnorm.plans.watch() as plans:
        check_sides("add layer", operands)
    assert len(plans) == 2


@pytest.mark.parametrize("activation", [None, "relu", "silu", "gelu"])
@pytest.mark.parametrize("side", SIDES[1::2], ids=str)
@pytest.mark.parametrize("names", ["scale", "shift", "scale shift weight"])
def test_activations(names, side, activation, norm, device):
    shapes = {name: (48,) if name == "weight" else side for name in names.split()}
    operands = random_operands(device, torch.float16, x=SHAPE, **shapes)
    check_sides(norm, operands, activation=activation, weight_offset=1.0)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("norm_before_gate", [False, True])
@pytest.mark.parametrize("weight", [None, (48,), (4, 48)], ids=str)
def test_gates(weight, norm_before_gate, activation, dtype, device):
    x, gate = torch.randn(2, 9, 4, 2 * 48, device=device, dtype=dtype).chunk(2, -1)
    operands = {"x": x, "gate": gate}
    operands |= random_operands(device, torch.float32, weight=weight) if weight else {}
    check_sides("gated", operands, activation=activation, norm_before_gate=norm_before_gate)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("width", "rotated"), [(128, 128), (256, 64), (40, 16), (72, 24), (12, 4), (7, 6), (512, 510)]
)
def test_rotations(width, rotated, interleaved, dtype, device):
    operands = usual_operands("rotary", (2, 11, 3, width), device, dtype, rotated)
    operands["cos"] = operands["cos"].float()
    check_sides("rotary", operands, interleaved=interleaved, weight_offset=1.0)


@pytest.mark.parametrize("weight", [(64,), (4, 64)], ids=str)
@pytest.mark.parametrize("tables", [(9, 1, 64), (2, 9, 1, 64), (64,)], ids=str)
def test_heads_of_a_packed_tensor(tables, weight, device):
    heads = torch.randn(2, 9, 3, 4, 64, device=device, dtype=torch.bfloat16)[:, :, 1]
    operands = random_operands(device, torch.bfloat16, weight=weight, cos=tables, sin=tables)
    check_sides("rotary", {"x": heads, **operands})


def test_a_transposed_view_keeps_its_order(device):
    x = torch.randn(2, 9, 3, 4, 64, device=device)[:, :, 0].transpose(1, 2)
    tables = random_operands(device, x.dtype, cos=(2, 1, 9, 64), sin=(9, 64), weight=(64,))
    output, gradient, _ = check_sides("rotary", {"x": x, **tables}, arrange=torch.Tensor.contiguous)
    assert output.transpose(1, 2).is_contiguous()
    assert gradient.stride() == output.stride()


class Rotary(torch.nn.Module):
    def forward(self, operands):
        return FORMS["rotary"](**operands)


@pytest.mark.parametrize("is_exported", [False, True])
def test_tables_that_need_gradients_get_them(is_exported, device):
    operands, rotary = usual_operands("rotary", (2, 5, 8), device, torch.float32), Rotary()
    operands["x"] = operands["x"].transpose(0, 1).contiguous().transpose(0, 1)
    if is_exported:
        rotary = torch.export.export(rotary, (operands,)).run_decompositions().module()
    cos = operands["cos"].requires_grad_()
    output = rotary(operands)
    assert output.stride() == operands["x"].stride()
    output.sum().backward()
    expected = foldnorm.rms_norm(operands["x"], 8, operands["weight"], EPS).sum(0)
    torch.testing.assert_close(cos.grad, expected)


@pytest.mark.parametrize("parameters", [(4, 16), (5, 4, 16), (3, 5, 4, 16)], ids=str)
@pytest.mark.parametrize("scale", [None, (3, 1, 1, 16), (3, 5, 1, 16), (16,)], ids=str)
def test_parameters_for_each_head(scale, parameters, dtype, device):
    shapes = {"weight": parameters, "bias": parameters[-2:]} | ({"scale": scale} if scale else {})
    check_sides("layer", random_operands(device, dtype, x=(3, 5, 4, 16), **shapes))


def test_several_normalized_dimensions(device):
    x, weight, scale = random_operands(
        device, torch.float32, x=(3, 5, 4, 6), w=(5, 4, 6), s=(3, 1, 4, 6)
    ).values()
    expected = torch.nn.functional.layer_norm(x, (4, 6)) * weight * (1 + scale)
    torch.testing.assert_close(foldnorm.layer_norm(x, (4, 6), weight, scale=scale), expected)


def test_chunks_are_not_copied(device):
    operands = usual_operands("add layer", SHAPE, device, torch.bfloat16)
    chunks = torch.randn(3, 6 * 48, device=device, dtype=torch.bfloat16)[:, None].chunk(6, -1)
    operands |= dict(zip(("shift", "scale", "gate"), chunks[3:], strict=True))
    check_sides("add layer", operands)
    leaves = {name: each.detach().requires_grad_() for name, each in operands.items()}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(
            FORMS["add layer"](**leaves), list(leaves.values()), [operands["x"]] * 2
        )
    assert not {each.name for each in profile.events()} & {"aten::copy_", "aten::sum"}


@pytest.mark.parametrize(
    "place",
    [
        shifted,
        lambda t: padded(t, 4),
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: padded(t.transpose(0, -2), 8).transpose(0, -2) if t.dim() > 1 else t,
        lambda t: t[:1].expand_as(t),
    ],
    ids=["shifted", "padded", "transposed", "reordered", "repeated"],
)
@pytest.mark.parametrize("form", FORMS)
def test_layouts(form, place, device):
    operands = usual_operands(form, (2, 3, 4, 5, 16), device, torch.float16)
    check_sides(form, {name: place(each) for name, each in operands.items()}, arrange=place)


def test_a_float32_stream_beside_sixteen_bits(device):
    operands = usual_operands("add layer", SHAPE, device, torch.bfloat16)
    operands |= random_operands(device, torch.float32, residual=SHAPE, weight=48, gate=(3, 1, 48))
    output, total, *_ = check_sides("add layer", operands)
    assert (output.dtype, total.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("wanted", ["x", "residual", "weight", "bias", "scale", "shift", "gate"])
def test_one_gradient_alone(wanted, device):
    operands = usual_operands("add layer", SHAPE, device, torch.float32)
    check_sides("add layer", operands, frozen=operands.keys() - {wanted})


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_alone(used, device):
    operands = usual_operands("add rms", SHAPE, device, torch.float32)

    def gradients(dtype):
        leaves = {name: each.to(dtype).requires_grad_() for name, each in operands.items()}
        result = FORMS["add rms"](**leaves)[used]
        return torch.autograd.grad(result.sum(), [leaves["x"], leaves["gate"]])

    torch.testing.assert_close(
        gradients(torch.float32), gradients(torch.float64), check_dtype=False, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("form", FORMS)
def test_composite_form_and_second_derivatives(form, device):
    operands = usual_operands(form, (2, 3, 8), device, torch.float32)
    check_sides(form, {name: each.double() for name, each in operands.items()})

    def second(dtype):
        leaves = {
            n: t.to(dtype).requires_grad_(n not in ("cos", "sin")) for n, t in operands.items()
        }
        wanted = [each for each in leaves.values() if each.requires_grad]
        loss = sum(each.sin().sum() for each in FORMS[form](**leaves))
        first = torch.autograd.grad(loss, wanted, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), wanted)

    torch.testing.assert_close(
        second(torch.float32), second(torch.float64), check_dtype=False, atol=2e-3, rtol=2e-3
    )


@pytest.mark.parametrize("form", FORMS)
def test_no_rows(form, device):
    operands = usual_operands(form, (2, 0, 8), device, torch.float32)
    assert not any(each.any() for each in check_sides(form, operands))


@pytest.mark.parametrize("form", FORMS)
def test_the_same_bits_each_time(form, device):
    operands, runs = usual_operands(form, (4, 300, 256), device, torch.bfloat16), []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(check_sides(form, operands))
    assert all(map(torch.equal, *runs))


def test_a_large_mean_a_constant_row_and_an_overflow(device):
    x, scale = torch.randn(3, 2, 512, device=device), torch.randn(3, 1, 512, device=device)
    expected = foldnorm.layer_norm((x + 1e4).double(), 512, scale=scale.double())
    x += 1e4
    x[1], x[2, 1] = 1234.567, x[2, 1] * 1e30
    found = foldnorm.layer_norm(x, 512, scale=scale)
    assert (found[0] - expected[0]).abs().max() < 0.02
    assert not found[1].any()
    assert found[2].isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize(
    "shape", [(), (3,), (3, 48), (3, 1, 1), (2, 1, 48), (1, 3, 1, 48)], ids=str
)
@pytest.mark.parametrize("name", ["scale", "shift", "gate"])
def test_a_side_of_another_shape(name, shape, device):
    operands = random_operands(device, torch.float32, x=SHAPE, residual=SHAPE, **{name: shape})
    with pytest.raises(RuntimeError, match=rf"{name} has shape .* end in \[48\] .* \[3, 37, 48\]"):
        FORMS["add layer"](**operands)


def test_wrong_use(device):
    x = torch.randn(SHAPE, device=device)
    with pytest.raises(RuntimeError, match=r"weight has shape \[3, 48\]"):
        foldnorm.rms_norm(x, 48, x[:, 0])
    with pytest.raises(RuntimeError, match=r"gate has shape .* the input's shape"):
        foldnorm.gated_rms_norm(x, x[0], 48)
    with pytest.raises(ValueError, match="must be one of 'silu', 'sigmoid'"):
        foldnorm.gated_rms_norm(x, x, 48, activation="relu")
    for table in (x[..., :7], x.repeat(1, 1, 2)):
        with pytest.raises(RuntimeError, match=r"cos has shape .* must be even"):
            foldnorm.rotary_rms_norm(x, None, table, table)
    with pytest.raises(RuntimeError, match="sin has shape"):
        foldnorm.rotary_rms_norm(x, None, x, x[..., :24])
