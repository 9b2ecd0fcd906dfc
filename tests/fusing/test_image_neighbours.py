"""What the rewriter finds around image norms, and what it must leave."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import foldnorm

from common.oracle import channels_last
from fusing.oracle import (
    assert_same,
    fused_twin,
    kernel_calls,
    operators_in,
    perturbed,
    step,
    summary,
)

pytestmark = pytest.mark.usefixtures("full_precision")

IMAGES, EMBEDDING, VECTOR, KERNEL = (3, 8, 4, 6), (3, 8, 1, 1), (8,), (8, 8, 1, 1)
VIDEO = (2, 8, 3, 4, 5)


def gn(x):
    return F.group_norm(x, 2)


def bn(x, *affine):
    return F.batch_norm(x, None, None, *affine, training=True)


def film(x, embedding):
    scale, shift = embedding[:, :, None, None].chunk(2, 1)
    return F.silu(gn(x) * (1 + scale) + shift)


def block_end(x, residual):
    y = bn(x)
    y += residual
    return y.relu_()


def into_the_residual(x, residual):
    own = residual * 2
    other_name = own.view(-1)
    own += bn(x)
    return own, other_name


def embedded_in_place(x, embedding):
    own = x * 2
    other_name = own.view(-1)
    own += embedding
    return gn(own), other_name


def changed_afterwards(x, residual):
    own = residual * 2
    y = F.silu(bn(x) + own)
    return y, own.zero_()


def convolved(x, kernel, bias, embedding):
    return F.silu(gn(F.conv2d(x, kernel, bias) + embedding))


# (function, the shapes of its inputs, what is fused)
FOUND = {
    "batch": (lambda x, w, b: bn(x, w, b).relu(), [IMAGES, VECTOR, VECTOR], "batch_norm relu"),
    "rows of a batch": (lambda x: F.leaky_relu(bn(x)), [(9, 8)], "batch_norm leaky_relu"),
    "a block's end": (block_end, [IMAGES, IMAGES], "batch_norm residual relu"),
    "a residual alone": (lambda x, r: r + gn(x), [IMAGES, IMAGES], "group_norm residual"),
    "after the gate": (lambda x, r: bn(x).relu() + r, [IMAGES, IMAGES], "batch_norm relu"),
    "a broadcast residual": (lambda x, r: bn(x) + r, [IMAGES, (4, 6)], "batch_norm"),
    "into the residual": (into_the_residual, [IMAGES, IMAGES], "batch_norm"),
    "a residual that changes": (changed_afterwards, [IMAGES, IMAGES], "batch_norm"),
    "time": (lambda x, t: F.silu(gn(x + t)), [IMAGES, EMBEDDING], "group_norm input's bias silu"),
    "time for all": (lambda x, t: bn(t + x), [IMAGES, (8, 1, 1)], "batch_norm input's bias"),
    "a bias along the width": (lambda x, t: gn(x + t), [(3, 8, 4, 8), VECTOR], "group_norm"),
    "a sum with two uses": (
        lambda x, t: gn(s := x + t).sin() * s,
        [IMAGES, EMBEDDING],
        "group_norm",
    ),
    "time in place": (embedded_in_place, [IMAGES, EMBEDDING], "group_norm"),
    "FiLM": (film, [IMAGES, (3, 16)], "group_norm scale shift silu"),
    "a plain factor": (
        lambda x, w, a, b: a * F.group_norm(x, 2, w) + b,
        [IMAGES, VECTOR, EMBEDDING, EMBEDDING],
        "group_norm scale shift",
    ),
    "convolution": (
        lambda x, k, b: F.group_norm(F.conv_transpose2d(x, k, b), 2),
        [IMAGES, KERNEL, VECTOR],
        "group_norm convolution's bias",
    ),
    "convolution and time": (
        convolved,
        [IMAGES, KERNEL, VECTOR, EMBEDDING],
        "group_norm convolution's bias input's bias silu",
    ),
    "a convolution with two uses": (
        lambda x, k, b: gn(y := F.conv2d(x, k, b)).sin() * y,
        [IMAGES, KERNEL, VECTOR],
        "group_norm",
    ),
    "video": (
        lambda x, w: F.silu(F.normalize(x, dim=1) * 8**0.5 * w + 0.0),
        [VIDEO, (8, 1, 1, 1)],
        "normalize silu",
    ),
    "embeddings": (lambda x: F.normalize(x, dim=-1, eps=2.5), [IMAGES], "normalize"),
    "channels of a video": (
        lambda x, w: F.gelu(x * (x.square().mean(1, True) + 1e-6).rsqrt() * w),
        [VIDEO, (8, 1, 1, 1)],
        "rms_norm_2d gelu",
    ),
    "ours": (
        lambda x, r: (foldnorm.batch_norm(x, None, None, training=True) + r).relu(),
        [IMAGES, IMAGES],
        "batch_norm residual relu",
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_found(name, device):
    function, shapes, expected = FOUND[name]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    assert summary(foldnorm.explain(function, *inputs)) == [expected]
    fused = foldnorm.fuse(function)
    found, right = step(fused, *inputs), step(function, *inputs)
    if name == "time for all":  # its gradient is 0, but for rounding
        assert found.pop().abs().max() < 1e-4 > right.pop().abs().max()
    assert_same(found, right)
    assert found[0].stride() == right[0].stride()
    assert kernel_calls(fused, *inputs) == 1


class Residual(nn.Module):
    def __init__(self, channels, widens, **options):
        super().__init__()
        wide = channels * (2 if widens else 1)
        self.first, self.second = nn.Conv2d(channels, 8, 1), nn.Conv2d(8, wide, 3, 1, 1, bias=False)
        self.norm1, self.norm2 = nn.BatchNorm2d(8, **options), nn.BatchNorm2d(wide, **options)
        self.relu, self.shortcut = nn.ReLU(inplace=True), nn.Identity()
        if widens:
            self.shortcut = nn.Sequential(
                nn.Conv2d(channels, wide, 1, bias=False), nn.BatchNorm2d(wide, **options)
            )

    def forward(self, x):
        y = self.norm2(self.second(self.relu(self.norm1(self.first(x)))))
        y += self.shortcut(x).view(y.size(0), -1, *y.shape[2:])
        return self.relu(y)


def small_resnet(device, **options):
    blocks = [Residual(*each, **options) for each in ((4, True), (8, False), (8, False))]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)]
    return perturbed(nn.Sequential(*blocks, *head)).to(device)


def assert_same_buffers(fused, model):
    for (name, own), theirs in zip(fused.named_buffers(), model.buffers(), strict=True):
        torch.testing.assert_close(own, theirs, rtol=1e-4, atol=1e-5, msg=name)


def test_a_resnets_blocks(device):
    report = foldnorm.explain(small_resnet(device), torch.randn(6, 4, 9, 9, device=device))
    block = ["batch_norm convolution's bias relu", "batch_norm residual relu"]
    assert summary(report) == [*block, "batch_norm", *block, *block]


@pytest.mark.parametrize("last", [False, True])
def test_training_gives_the_same_losses_and_statistics(last, device):
    model = small_resnet(device)
    fused, curves = fused_twin(model), []
    for each in (fused, model):
        torch.manual_seed(0)
        optimizer, losses = torch.optim.SGD(each.parameters(), 0.05, momentum=0.9), []
        for index in range(30):
            labels = torch.randint(5, (12 + index % 3,), device=device)
            x = torch.randn(len(labels), 4, 9, 9, device=device) + labels.view(-1, 1, 1, 1)
            loss = F.cross_entropy(each.train(index != 12)(channels_last(x) if last else x), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    assert curves[1][-3:].mean() < 0.8 * curves[1][:3].mean()
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    for own, theirs in zip(fused.buffers(), model.buffers(), strict=True):
        assert (own - theirs).double().norm() <= 2e-3 * theirs.double().norm()
    assert kernel_calls(fused, x) == 7


@pytest.mark.parametrize("how", ["checkpointed", "cumulative"])
def test_buffers_move_as_the_originals(how, device):
    model = small_resnet(device, momentum=None if how == "cumulative" else 0.3)
    fused = fused_twin(model)
    for _ in range(2):
        x = torch.randn(6, 4, 9, 9, device=device)
        for each in (fused, model):
            torch.utils.checkpoint.checkpoint(each, x, use_reentrant=False).sum().backward()
    assert_same_buffers(fused, model)


class Twice(nn.Module):
    """The order of its two updates shows in the running statistics."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(8, momentum=0.5)

    def forward(self, x):
        first = self.norm(x)
        seen = self.norm.running_mean.clone()
        return (first + self.norm(x * 3 + 1)).relu(), seen


def test_one_norm_that_is_called_twice(device):
    model, x = Twice().to(device), torch.randn(IMAGES, device=device)
    fused = fused_twin(model)
    assert_same(fused(x), model(x))
    assert_same_buffers(fused, model)


def test_the_backend_moves_the_buffers_once(device):
    model, x = small_resnet(device)[0], torch.randn(6, 4, 9, 9, device=device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend="foldnorm", fullgraph=True)
    weights = [[each.first.weight, each.norm2.bias] for each in (twin, model)]
    with foldnorm.plans.watch() as plans:
        found = step(compiled, x, parameters=weights[0])
    assert len(plans) == 6
    assert_same(found, step(model, x, parameters=weights[1]))
    assert_same_buffers(twin, model)


class PreActivation(nn.Module):
    def __init__(self, projects, factor=1.0):
        super().__init__()
        self.norm, self.convolution = nn.GroupNorm(2, 16), nn.Conv2d(16, 16, 1)
        self.shortcut, self.factor = nn.Conv2d(16, 16, 1) if projects else nn.Identity(), factor

    def forward(self, x):
        return (self.shortcut(x) + self.convolution(F.silu(self.norm(x)))) / self.factor


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("projects", [False, True])
@pytest.mark.parametrize("autocasts", [False, True])
def test_inference_ends_a_block_in_one_pass(layout, projects, autocasts, device):
    model = perturbed(PreActivation(projects)).to(device, memory_format=layout)
    x = torch.randn(4, 16, 128, 128, device=device).contiguous(memory_format=layout)
    fused, x = fused_twin(model), x.bfloat16() if autocasts and device == "cuda" else x
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, autocasts):
        found, right = fused(x), model(x)
        narrowest = torch.bfloat16 if autocasts else torch.float32  # the convolution's
        assert_same([found.to(narrowest)], [right.to(narrowest)], roundings=4)
        assert (found.dtype, found.stride()) == (right.dtype, right.stride())
        assert "aten::div" not in operators_in(fused, x)
        is_mixed = right.dtype == torch.float32 and autocasts
        assert kernel_calls(fused, x) == (1 if is_mixed else 2)


@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_training_keeps_the_end_of_a_block(factor, device):
    model = perturbed(PreActivation(True, factor)).to(device)
    x, fused = torch.randn(4, 16, 128, 128, device=device), fused_twin(model)
    assert_same(step(fused, x), step(model, x), roundings=1000)
    assert kernel_calls(fused, x) == 1
    assert ("aten::div" in operators_in(fused, x)) == (factor != 1)
