"""`explain`, and what `patch` chooses and reports."""

import random

import pytest
import torch
from torch import nn

import foldnorm

from fusing.oracle import Block, assert_same, kernel_calls, stack, summary


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(dropout=0.1), Block(dropout=0.1))
        self.batch, self.local = nn.BatchNorm1d(5), nn.LocalResponseNorm(2)
        self.running = nn.InstanceNorm1d(5, track_running_stats=True)
        self.unused, self.ours = nn.LayerNorm(3), foldnorm.nn.RMSNorm(16)
        self.calls = []

    def forward(self, x):
        self.calls.append(random.random())
        x = self.running(self.local(self.batch(self.blocks(x.mul_(2)))))
        return nn.functional.normalize(self.ours(x))


def test_every_norm_is_named(device):
    report = foldnorm.explain(Mixed().to(device), torch.randn(2, 5, 16, device=device))
    fused = {each.module: (each.operator, each.took) for each in report.fused}
    assert fused == {
        **{f"blocks.{i}.norm1": ("layer_norm", ("residual's gradient",) * i) for i in (0, 1)},
        **{f"blocks.{i}.norm2": ("layer_norm", ("add",)) for i in (0, 1)},
        "batch": ("batch_norm", ()),
        "running": ("instance_norm", ()),
        "ours": ("nn.RMSNorm", ()),
    }
    reasons = {each.module: each.reason for each in report.left}
    assert reasons.keys() == {"", "local", "unused"}
    assert "not called" in reasons["unused"]


@pytest.mark.parametrize("is_fused", [False, True])
def test_it_changes_nothing(is_fused, device):
    def snapshot():
        tensors = [x, *model.buffers(), torch.get_rng_state()]
        tensors += [torch.cuda.get_rng_state()] if device == "cuda" else []
        kinds = [(type(each), list(vars(each))) for each in model.modules()]
        return [each.tolist() for each in tensors], kinds, random.getstate(), list(model.calls)

    model, x = Mixed().to(device), torch.randn(2, 5, 16, device=device)
    if is_fused:
        foldnorm.fuse(model)
    before = snapshot()
    first = foldnorm.explain(model, x)
    assert snapshot() == before
    with pytest.raises(RuntimeError):
        foldnorm.explain(model, x[..., :3])
    assert snapshot() == before
    assert foldnorm.explain(model, x) == first


def test_alike_norms_share_a_line():
    x = torch.randn(2, 16, requires_grad=True)
    lines = str(foldnorm.explain(stack(depth=30), x)).splitlines()
    assert lines[0] == "foldnorm fuses 61 and leaves 0 norms"
    assert ["30", "layer_norm", "+", "add", "*.norm2"] in [line.split() for line in lines]
    assert len(lines) < 9


def test_it_says_why_a_norm_stands_alone():
    model, x = Block(), torch.randn(2, 16)
    model.mix.register_forward_hook(lambda *_: None)
    report = foldnorm.explain(model, x)
    assert summary(report) == ["layer_norm"] * 2
    assert "hooks" in report.fused[0].note
    assert "no kernel" in foldnorm.explain(Block().double(), x.double()).left[0].reason


def test_methods_functions_and_lazy_models():
    def broken(x):
        print(end="")
        return nn.functional.layer_norm(x, (16,))

    x = torch.randn(2, 16)
    assert summary(foldnorm.explain(Block().forward, x))[1] == "layer_norm add"
    assert "one graph" in foldnorm.explain(foldnorm.fuse(broken), x).left[0].reason
    with pytest.raises(ValueError, match="wait for a first input"):
        foldnorm.explain(nn.LazyLinear(3), x)


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"include": "*.norm1"}, ["0.norm1", "1.norm1"]),
        ({"include": ["1", "2"]}, ["1.norm1", "1.norm2", "2"]),
        ({"exclude": Block}, ["2"]),
        ({"include": nn.LayerNorm, "exclude": ("*.norm2", "0")}, ["1.norm1", "2"]),
        ({"include": []}, []),
    ],
)
def test_include_and_exclude(choices, expected):
    model = stack(depth=2)
    report = foldnorm.patch(model, **choices)
    assert report.patched == expected
    assert len(report.skipped) == 5 - len(expected)
    assert kernel_calls(model, torch.randn(2, 16)) == len(expected)


def test_a_wrong_choice_patches_nothing():
    model = stack()
    with pytest.raises(TypeError, match="exclude takes name globs and classes, got LayerNorm"):
        foldnorm.patch(model, exclude=["0", model[3]])
    assert foldnorm.unpatch(model) == []


def test_patch_names_what_it_leaves_on_few_lines():
    report = foldnorm.patch(nn.Sequential(*(nn.SyncBatchNorm(3) for _ in range(50))))
    assert len(report.skipped) == 50
    assert str(report).splitlines()[1:] == [
        "  0, 1, 2 and 47 more: a SyncBatchNorm takes its statistics across ranks, and is left to "
        "PyTorch"
    ]


@pytest.mark.parametrize("is_offloaded_first", [False, True])
def test_offloaded_models(is_offloaded_first, device):
    accelerate = pytest.importorskip("accelerate")
    model, x = stack(), torch.randn(2, 16)
    expected = model(x).to(device)
    steps = [foldnorm.fuse, lambda model: accelerate.cpu_offload(model, torch.device(device))]
    for each in steps[:: -1 if is_offloaded_first else 1]:
        each(model)
    assert_same([model(x.to(device))], [expected])
    assert kernel_calls(model, x.to(device)) == 7
    foldnorm.unpatch(model)
    assert kernel_calls(model, x.to(device)) == 0


def test_fuse_leaves_what_is_excluded():
    model, x = foldnorm.fuse(stack(depth=2), exclude="0.norm2"), torch.randn(2, 16)
    assert kernel_calls(model, x) == 4
    assert type(model[0].norm2) is nn.LayerNorm
    with pytest.raises(TypeError, match="got a function"):
        foldnorm.fuse(torch.sin, exclude="0")


def test_a_stem_before_a_stack_takes_its_activation():
    model = nn.Sequential(nn.InstanceNorm1d(5), nn.ReLU(), Block(), Block())
    assert summary(foldnorm.explain(model, torch.randn(2, 5, 16)))[0] == "instance_norm relu"
