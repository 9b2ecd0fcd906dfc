"""What the rewriter finds around row norms: modulation, gates and rotary embeddings."""

import pytest
import torch
from torch.nn import functional as F

import foldnorm

from fusing.oracle import assert_same, check_found, kernel_calls, operators_in, step, summary

ROWS, SIDE, HEADS, VECTOR = (3, 5, 8), (3, 1, 8), (3, 5, 2, 8), (8,)


def ln(x):
    return F.layer_norm(x, x.shape[-1:])


def rms(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def dit(x, residual, embedding):
    gate, shift, scale = embedding.chunk(3, 1)
    total = gate.unsqueeze(1) * x + residual
    return ln(total) * (1 + scale[:, None]) + shift[:, None], total


def mamba(x, gate, w):
    wide = x.float() * F.silu(gate.float())
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def delta_net(x, gate, w):
    return (rms(x, w) * F.silu(gate.float())).to(x.dtype)


def tables(x, *shape):
    angles = torch.arange(float(torch.Size(shape).numel()), device=x.device).view(shape)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def halves(y):
    half = y.shape[-1] // 2
    return torch.cat((-y[..., half:], y[..., :half]), dim=-1)


def qwen(x, w, turn=halves):
    y, (cos, sin) = rms(x, w).transpose(1, 2), tables(x, 5, 8)
    return y * cos + turn(y) * sin


def flux(x, w):
    y, (cos, sin) = F.rms_norm(x, (8,), w), tables(x.float(), 5, 1, 8)
    real, imaginary = y.reshape(*y.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(3)
    return (y.float() * cos + turned.float() * sin).to(y.dtype)


def partly(x, w):
    y, (cos, sin) = rms(x, 1 + w).permute(0, 2, 1, 3), tables(x, 5, 4)
    first, rest = y[..., :4], y[..., 4:]
    turned = torch.stack((-first[..., 1::2], first[..., ::2]), -1).flatten(-2)
    return torch.cat([sin * turned + cos * first, rest], -1)


def also_unrotated(x, w):
    y, (cos, sin) = rms(x, w), tables(x, 8)
    return y * cos + halves(y) * sin, y


# (function, the shapes of its inputs, what is fused)
FOUND = {
    "modulation": (
        lambda x, s, h: ln(x) * (1 + s) + h,
        [ROWS, SIDE, SIDE],
        "layer_norm scale shift",
    ),
    "for each token": (
        lambda x, w, s, h: F.silu(h + (s + 1.0) * rms(x, w)),
        [ROWS, VECTOR, ROWS, ROWS],
        "rms_norm scale shift silu",
    ),
    "a factor": (lambda x, s: ln(x) * s, [ROWS, SIDE], "layer_norm scale"),
    "a large factor": (lambda x, s: ln(x) * s, [ROWS, ROWS], "layer_norm"),
    "a number for each row": (lambda x, s: ln(x) * (1 + s), [ROWS, (3, 5, 1)], "layer_norm"),
    "a residual after it": (lambda x, r: r + ln(x), [ROWS, ROWS], "layer_norm"),
    "DiT": (dit, [ROWS, ROWS, (3, 24)], "layer_norm gate add scale shift"),
    "a layer's scale": (lambda x, r, g: ln(r + x * g), [ROWS, ROWS, VECTOR], "layer_norm gate add"),
    "Mamba": (mamba, [ROWS, ROWS, VECTOR], "rms_norm silu gate"),
    "DeltaNet": (delta_net, [ROWS, ROWS, VECTOR], "rms_norm silu gate"),
    "sigmoid": (
        lambda x, z, w: z.sigmoid() * rms(x, w),
        [ROWS, ROWS, VECTOR],
        "rms_norm sigmoid gate",
    ),
    "a gate of LayerNorm": (lambda x, z: ln(x) * F.silu(z), [ROWS, ROWS], "layer_norm"),
    "each head": (rms, [HEADS, (2, 8)], "rms_norm"),
    "Qwen": (qwen, [HEADS, VECTOR], "rms_norm rotary"),
    "Flux": (flux, [HEADS, VECTOR], "rms_norm rotary"),
    "partly": (partly, [HEADS, VECTOR], "rms_norm rotary"),
    "chunks": (
        lambda x, w: qwen(x, w, lambda y: torch.cat([-y.chunk(2, -1)[1], y.chunk(2, 3)[0]], 3)),
        [HEADS, VECTOR],
        "rms_norm rotary",
    ),
    "no sign": (lambda x, w: qwen(x, w, lambda y: y.roll(4, -1)), [HEADS, VECTOR], "rms_norm"),
    "backwards": (lambda x, w: qwen(x, w, lambda y: -halves(y)), [HEADS, VECTOR], "rms_norm"),
    "a rotation with two uses": (also_unrotated, [HEADS, VECTOR], "rms_norm"),
}


@pytest.mark.parametrize("name", FOUND)
def test_found(name, device):
    check_found(*FOUND[name], device)


@pytest.mark.parametrize("name", ["DiT", "Mamba", "DeltaNet", "Qwen", "Flux", "partly"])
def test_sixteen_bits_and_changing_sizes(name, device):
    function, shapes, expected = FOUND[name]
    fused = foldnorm.fuse(function)
    for batch in (2, 3, 7, 1):
        sized = [shape if shape == VECTOR else (batch, *shape[1:]) for shape in shapes]
        inputs = [torch.randn(shape, device=device, dtype=torch.float16) for shape in sized]
        found, right = step(fused, *inputs), step(function, *inputs)
        assert_same(found, right, roundings=8)
        assert kernel_calls(step, fused, *inputs) == 2
        assert batch == 1 or summary(foldnorm.explain(function, *inputs)) == [expected]


def joined(text, image, w, cos, sin, prepare=lambda y: y, dim=1):
    y = torch.cat([rms(text, w), prepare(rms(image, 2 * w))], dim)
    real, imaginary = y.reshape(*y.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(3)
    cos, sin = (each.detach()[None, :, None] for each in (cos, sin))
    return (y.float() * cos + turned.float() * sin).to(y.dtype)


def joined_inputs(device, text, image, dtype=torch.float32):
    shapes = [(2, text, 3, 8), (2, image, 3, 8), VECTOR, (text + image, 8), (text + image, 8)]
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("make", [foldnorm.fuse, torch.compile(backend="foldnorm")])
def test_joined_tokens_are_rotated_by_their_own_rows_of_the_tables(make, dtype, device):
    fused = make(joined)
    for text, image in [(2, 5), (4, 6), (7, 3)]:
        inputs = joined_inputs(device, text, image, dtype)
        assert_same(step(fused, *inputs), step(joined, *inputs))
        assert "aten::neg" not in operators_in(step, fused, *inputs)
        assert kernel_calls(step, fused, *inputs) == 4


def test_joined_heads_share_the_tables(device):
    def function(*inputs):
        return joined(*inputs, dim=2)

    *parts, cos, sin = joined_inputs(device, 5, 5)
    inputs = (*parts, cos[:5], sin[:5])
    assert summary(foldnorm.explain(function, *inputs)) == ["rms_norm rotary"] * 2
    assert_same(step(foldnorm.fuse(function), *inputs), step(function, *inputs))


def test_a_join_with_something_else_stays(device):
    def function(*inputs):
        return joined(*inputs, prepare=torch.sin)

    inputs = joined_inputs(device, 2, 5)
    assert summary(foldnorm.explain(function, *inputs)) == ["rms_norm"] * 2
    assert_same(step(foldnorm.fuse(function), *inputs), step(function, *inputs))


def test_under_autocast_the_stream_stays_wide(device):
    def function(x, residual, embedding, m):
        y, total = dit(x, residual, embedding)
        return y @ m, total

    x, residual, embedding, m = (
        torch.randn(s, device=device) for s in (ROWS, ROWS, (3, 24), (8, 8))
    )
    inputs = (x.bfloat16(), residual, embedding.bfloat16(), m)
    with torch.autocast(device, torch.bfloat16):
        assert summary(foldnorm.explain(function, *inputs)) == [f"{FOUND['DiT'][2]} cast"]
        assert_same(step(foldnorm.fuse(function), *inputs), step(function, *inputs))


def test_the_backend_takes_a_modulation_between_products(device):
    def function(x, residual, embedding, m):
        y, total = dit(x @ m, residual, embedding)
        return y @ m, total

    inputs = [torch.randn(shape, device=device) for shape in (ROWS, ROWS, (3, 24), (8, 8))]
    with foldnorm.plans.watch() as plans:
        found = step(torch.compile(function, backend="foldnorm"), *inputs)
    assert len(plans) == 2
    assert_same(found, step(function, *inputs))
