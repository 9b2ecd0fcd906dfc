"""What the rewriter finds in plain functions, and what it must leave."""

import pytest
import torch
from torch.nn import functional as F

import foldnorm

from common.oracle import channels_last
from fusing.oracle import assert_same, check_found, kernel_calls, step, summary

ROWS, IMAGES, VECTOR = (3, 5, 8), (2, 8, 4, 6), (8,)


def ln(x, *affine):
    return F.layer_norm(x, x.shape[-1:], *affine)


def rms(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def by_hand(x, w, b, dim=-1):
    centered = x - x.mean(dim, keepdim=True)
    return centered / torch.sqrt((centered * centered).mean(dim, keepdim=True) + 1e-5) * w + b


def in_place(x, w):
    y = x * x.square().mean(-1, keepdim=True).add_(1e-6).rsqrt()
    y.mul_(w)
    return y.relu_()


def groups(x, w):
    grouped = x.reshape(len(x), 4, -1)
    variance, mean = torch.var_mean(grouped, -1, correction=0, keepdim=True)
    return ((grouped - mean) * (variance + 1e-5).rsqrt()).view(x.shape) * w.view(1, -1, 1, 1)


def tanimoto(x, y, above=1e-6, dim=(1, 2), **options):
    dot, xx, yy = (each.sum(dim, **options) for each in (x * y, x**2, y.square()))
    return (dot + above) / (xx + yy - dot + 1e-6)


def with_sum(x, r, w):
    total = r + x
    return rms(total, w), total


def viewed(x, w):
    y = F.instance_norm(x, weight=w)
    return y.view(len(x), -1)


# (function, the shapes of its inputs, what is fused)
FOUND = {
    "layer_norm": (ln, [ROWS, VECTOR, VECTOR], "layer_norm"),
    "by hand": (by_hand, [ROWS, VECTOR, VECTOR], "layer_norm"),
    "Llama's": (rms, [ROWS, VECTOR], "rms_norm"),
    "Gemma's": (
        lambda x, w: F.rms_norm(x.float(), (8,)) * (1 + w.float()),
        [ROWS, VECTOR],
        "rms_norm",
    ),
    "a computed weight": (lambda x, w: rms(x, w.tanh() * 2), [ROWS, VECTOR], "rms_norm"),
    "in place": (in_place, [ROWS, VECTOR], "rms_norm relu"),
    "transposed": (lambda x: ln(x.transpose(1, 2)).transpose(1, 2), [ROWS], "layer_norm_2d"),
    "channels": (
        lambda x, w, b: by_hand(x, w[:, None, None], b[:, None, None], 1),
        [IMAGES, VECTOR, VECTOR],
        "layer_norm_2d",
    ),
    "groups": (groups, [IMAGES, VECTOR], "group_norm"),
    "groups of one sample": (groups, [(1, 8, 4, 1), VECTOR], "group_norm"),
    "groups of equal sizes": (groups, [(4, 8, 4, 4), VECTOR], "group_norm"),
    "groups that split channels": (groups, [(3, 10, 2, 2), (10,)], "layer_norm"),
    "silu": (lambda x: F.silu(F.group_norm(x, 2)), [IMAGES], "group_norm silu"),
    "gelu": (lambda x: F.gelu(ln(x)), [ROWS], "layer_norm gelu"),
    "another gelu": (lambda x: F.gelu(ln(x), approximate="tanh"), [ROWS], "layer_norm"),
    "leaky": (
        lambda x: F.leaky_relu(F.instance_norm(x), 0.3, True),
        [IMAGES],
        "instance_norm leaky_relu",
    ),
    "leaky after rows": (lambda x: F.leaky_relu(ln(x)), [ROWS], "layer_norm"),
    "two users": (lambda x: (y := ln(x)).relu() + y, [ROWS], "layer_norm"),
    "an earlier view": (lambda x: ((y := ln(x)).view(-1), y.relu_()), [ROWS], "layer_norm"),
    "add": (with_sum, [ROWS, ROWS, VECTOR], "rms_norm add"),
    "add and silu": (lambda x, r: F.silu(ln(x + r)), [ROWS, ROWS], "layer_norm add silu"),
    "a broadcast add": (lambda x, r: ln(x + r), [ROWS, VECTOR], "layer_norm"),
    "a scaled add": (lambda x, r: ln(torch.add(x, r, alpha=2)), [ROWS, ROWS], "layer_norm"),
    "a sum used first": (lambda x, r: (t := x + r).cos() * ln(t), [ROWS, ROWS], "layer_norm"),
    "stream": (lambda x: x + ln(x).sin(), [ROWS], "layer_norm residual's gradient"),
    "ours": (lambda x: foldnorm.group_norm(x, 2).relu(), [IMAGES], "group_norm relu"),
    "our rows": (lambda x, r: foldnorm.rms_norm(x + r, 8), [ROWS, ROWS], "rms_norm add"),
    "tanimoto": (tanimoto, [ROWS, ROWS], "tanimoto"),
    "tanimoto with one eps": (
        lambda x, y: 1 - tanimoto(x, y, 0, -1, keepdim=True),
        [ROWS, ROWS],
        "tanimoto",
    ),
    "flat tanimoto": (
        lambda x, y: tanimoto(x.flatten(1).float(), y.flatten(1).float(), dim=1),
        [ROWS, ROWS],
        "tanimoto",
    ),
}


def inputs_of(shapes, device, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("name", FOUND)
def test_found(name, device):
    check_found(*FOUND[name], device)


@pytest.mark.parametrize(
    "name", ["Llama's", "Gemma's", "add", "groups", "leaky", "stream", "flat tanimoto"]
)
def test_sixteen_bits_and_changing_sizes(name, device):
    function, shapes, _ = FOUND[name]
    fused = foldnorm.fuse(function)
    for batch in (2, 3, 7, 1):
        sized = [shape if shape == VECTOR else (batch, *shape[1:]) for shape in shapes]
        inputs = inputs_of(sized, device, torch.float16)
        found = step(fused, *inputs)
        assert [each.dtype for each in found] == [each.dtype for each in step(function, *inputs)]
        exact = step(function, *(each.float() for each in inputs))
        for own, theirs in zip(found, exact, strict=True):
            assert (own - theirs).norm() <= 3e-3 * theirs.norm()
        assert kernel_calls(step, fused, *inputs) == 2


def changed_between(x, w):
    scale = x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    x.mul_(2)
    return x * scale * w


def partly_without_gradients(x, w):
    with torch.no_grad():
        scale = x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    return x * scale * w


def changed_afterwards(x, w):
    x = x.half()
    y = rms(x, w)
    x += 1
    return x, y


def shared_statistics(x, w):
    scale = x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    return x * scale * w, scale


LEFT = {
    "unbiased": lambda x, w: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "eps outside": lambda x, w: x / (x.square().mean(-1, True).sqrt() + 1e-2),
    "clamped": lambda x, w: x * x.square().mean(-1, True).clamp(min=0.9).rsqrt(),
    "detached": lambda x, w: x * (x.square().mean(-1, True).detach() + 1e-6).rsqrt(),
    "over the batch": lambda x, w: x * (x.square().mean(0, True) + 1e-6).rsqrt(),
    "of another tensor": lambda x, w: x * (x.cos().square().mean(-1, True) + 1e-6).rsqrt(),
    "float64": lambda x, w: ln(x.double().sin()),
    "dice": lambda x, w: (
        2 * (x * x.cos()).sum(-1) / (x.square().sum(-1) + x.cos().square().sum(-1))
    ),
    "changed between": lambda x, w: changed_between(x.clone(), w).detach(),
    "partly without gradients": partly_without_gradients,
    "shared statistics": shared_statistics,
}


@pytest.mark.parametrize("name", LEFT)
def test_left(name, device):
    function, inputs = LEFT[name], inputs_of([ROWS, VECTOR], device)
    fused = foldnorm.fuse(function)
    with foldnorm.plans.watch() as plans:
        found = step(fused, *inputs)
    assert plans == []
    assert all(map(torch.equal, found, step(function, *inputs)))


@pytest.mark.parametrize(
    ("after", "takes"),
    [
        (lambda y, m: y @ m, True),
        (
            lambda y, m: F.linear(F.pad(y, (0, 0, 1, 1)).transpose(0, 1), m) + F.linear(y[0, 0], m),
            True,
        ),
        (lambda y, m: (y @ m, y), False),
        (lambda y, m: (y * 2) @ m, False),
        (lambda y, m: F.dropout(y) @ m, False),
        (lambda y, m: F.pad(y, (0, 0, 1, 1), value=0.1) @ m, False),
    ],
)
def test_autocast_is_taken_only_for_products(after, takes, device):
    def function(x, m):
        return after(ln(x), m)

    inputs = inputs_of([ROWS, (8, 8)], device)
    with torch.autocast(device, torch.bfloat16):
        assert summary(foldnorm.explain(function, *inputs)) == ["layer_norm" + " cast" * takes]
        assert_same(step(foldnorm.fuse(function), *inputs), step(function, *inputs))


def test_a_float32_stream_beside_sixteen_bits(device):
    x, r, w = inputs_of([ROWS, ROWS, VECTOR], device)
    for inputs in ((x.bfloat16(), r, w), (x, r.bfloat16(), w)):
        assert summary(foldnorm.explain(with_sum, *inputs)) == ["rms_norm add"]
        assert_same(step(foldnorm.fuse(with_sum), *inputs), step(with_sum, *inputs))


def test_an_input_that_is_changed_afterwards_is_not_saved(device):
    inputs = inputs_of([ROWS, VECTOR], device)
    assert_same(step(foldnorm.fuse(changed_afterwards), *inputs), step(changed_afterwards, *inputs))


def test_a_frozen_sum_stays_frozen(device):
    x, r, w = inputs_of([ROWS, ROWS, VECTOR], device)
    assert not foldnorm.fuse(with_sum)(x, r, w.requires_grad_())[1].requires_grad


def test_a_view_after_channels_last_still_works(device):
    def written(x, w):
        y = F.instance_norm(x, weight=w).sin()
        y.view(len(x), -1).mul_(2)
        return y

    x, w = inputs_of([IMAGES, VECTOR], device)
    x = channels_last(x)
    for function in (viewed, written):
        fused = foldnorm.fuse(function)
        assert_same(step(fused, x, w), step(function, x, w))
        assert kernel_calls(fused, x, w) == 1


def test_settings_that_change_are_followed(device):
    def function(x, eps, slope):
        return F.leaky_relu(F.instance_norm(x, eps=eps), slope)

    fused, (x,) = foldnorm.fuse(function), inputs_of([IMAGES], device)
    for index in range(12):
        settings = (0.1 * (index + 1), 0.05 * index)
        assert_same([fused(x, *settings)], [function(x, *settings)])
