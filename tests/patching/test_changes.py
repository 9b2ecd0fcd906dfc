"""A module that changes after `patch` gives what it would have given without."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import foldnorm

from patching.test_patch import (
    IMAGE,
    ROWS,
    Custom,
    EvoNorm,
    GroupNormAct,
    assert_same_step,
    kernel_calls,
    llama,
    patched_twin,
    randomized,
    rms,
)

SCALE = 1


class Flexible(nn.Module):
    factor = 1

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(12))
        self.eps, self.with_scale, self.data_format = 1e-6, True, "channels_last"
        self.config = SimpleNamespace(offset=0.0)

    @property
    def is_last(self):
        return self.data_format == "channels_last"

    def normalized(self, x):
        return rms(x, self.eps, -1 if self.is_last else 1)

    def forward(self, x):
        x = self.normalized(x) * self.factor * SCALE
        if self.with_scale:
            weight = self.weight + self.config.offset
            x = x * (weight if self.is_last else weight[:, None, None])
        return x + self.extra if hasattr(self, "extra") else x


def setting(**values):
    def change(module):
        for name, value in values.items():
            setattr(module, name, copy.deepcopy(value))

    return change


def with_silu():
    return GroupNormAct(nn.SiLU())


def doubling(_, __, output):
    return 2 * output


SQUARE = (3, 12, 5, 12)  # fits a norm of the channels, and one of the last dimension
VECTOR = nn.Parameter(torch.linspace(1, 2, 12))
# (the module, its change, the kernel calls afterwards)
CHANGES = {
    "a bias": (lambda: nn.LayerNorm(12, bias=False), setting(bias=VECTOR), 1),
    "no weight": (lambda: nn.LayerNorm(12), setting(weight=None), 1),
    "normalized_shape": (
        lambda: nn.LayerNorm(12, elementwise_affine=False),
        setting(normalized_shape=(5, 12)),
        1,
    ),
    "eps and groups": (with_silu, setting(eps=0.5, num_groups=2), 1),
    "with_scale": (Flexible, setting(with_scale=False), 1),
    "data_format": (Flexible, setting(data_format="channels_first"), 1),
    "an attribute over the class's": (Flexible, setting(factor=3), 0),
    "a parameter that was missing": (Flexible, setting(extra=VECTOR), 1),
    "a configuration": (Flexible, lambda m: setattr(m.config, "offset", 1.0), 1),
    "a method on the instance": (Flexible, setting(normalized=torch.sin), 0),
    "a tensor over the parameter": (Flexible, lambda m: vars(m).update(weight=m.weight * 0 + 2), 1),
    "apply_act": (lambda: EvoNorm(nn.SiLU()), setting(apply_act=False), 1),
    "an EvoNorm's act": (lambda: EvoNorm(nn.SiLU()), setting(act=nn.ReLU()), 1),
    "a hook on an EvoNorm's act": (
        lambda: EvoNorm(nn.SiLU()),
        lambda m: m.act.register_forward_hook(doubling),
        0,
    ),
    "act": (with_silu, setting(act=nn.Tanh()), 1),
    "act's setting": (
        lambda: GroupNormAct(nn.GELU()),
        lambda m: setattr(m.act, "approximate", "tanh"),
        1,
    ),
    "act's forward": (with_silu, lambda m: setattr(m.act, "forward", torch.cos), 1),
    "a hook on act": (with_silu, lambda m: m.act.register_forward_hook(doubling), 1),
    "a backward hook on drop": (
        with_silu,
        lambda m: m.drop.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
        1,
    ),
}


def used_pair(make, device):
    module, x = randomized(make()).to(device), torch.randn(SQUARE, device=device)
    twin = patched_twin(module)
    assert kernel_calls(twin, x) == 1
    return module, twin, x


@pytest.mark.parametrize(("make", "change", "calls"), CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_module_counts(make, change, calls, device):
    module, twin, x = used_pair(make, device)
    sibling, before = copy.deepcopy(twin), twin(x)
    for each in (module, twin):
        change(each)
        each.to(device)
    assert_same_step(twin, module, x)
    assert kernel_calls(twin, x) == calls
    assert torch.equal(sibling(x), before)


def adapted(forward):
    return lambda self, x, scale=0.5: forward(self, x) + scale * x


THIS = sys.modules[__name__]
# (the module, and the arguments for `setattr`)
OUTSIDE = {
    "its class's forward": (
        lambda: nn.GroupNorm(3, 12),
        nn.GroupNorm,
        "forward",
        adapted(nn.GroupNorm.forward),
    ),
    "its base's forward": (with_silu, nn.GroupNorm, "forward", adapted(nn.GroupNorm.forward)),
    "its act's forward": (with_silu, nn.SiLU, "forward", adapted(nn.SiLU.forward)),
    "a method": (Flexible, Flexible, "normalized", adapted(Flexible.normalized)),
    "a property": (Flexible, Flexible, "is_last", False),
    "a property over a parameter": (
        Flexible,
        Flexible,
        "weight",
        property(lambda m: 2 * m._parameters["weight"]),
    ),
    "a class attribute": (Flexible, Flexible, "factor", 3),
    "a global": (Flexible, THIS, "SCALE", 3),
    "a helper": (Flexible, THIS, "rms", lambda x, eps, dim: x),
    "PyTorch's function": (
        lambda: nn.LayerNorm(12),
        functional,
        "layer_norm",
        lambda x, _, w, b, eps: x * w + b,
    ),
    "a helper's defaults": (lambda: Custom(llama), rms, "__defaults__", (1,)),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_change_outside_the_module_counts(name, device, monkeypatch):
    make, *change = OUTSIDE[name]
    module, twin, x = used_pair(make, device)
    with monkeypatch.context() as context:
        context.setattr(*change, raising=False)
        assert_same_step(twin, module, x)
        foldnorm.patch(again := copy.copy(module))
        assert_same_step(again, module, x)
    assert_same_step(twin, module, x)
    assert kernel_calls(twin, x) == 1


def test_an_adapter_may_add_arguments(monkeypatch):
    module, twin, x = used_pair(lambda: nn.GroupNorm(3, 12), "cpu")
    monkeypatch.setattr(nn.GroupNorm, "forward", adapted(nn.GroupNorm.forward))
    assert torch.equal(twin(x, scale=2), module(x, scale=2))


def test_a_list_or_a_closure_that_changes_counts():
    dims, factor = [-1], 1
    module = Custom(lambda m, x: rms(x, m.eps, m.dims) * factor)
    module.dims = dims
    twin, x = copy.copy(module), torch.randn(ROWS)
    assert foldnorm.patch(twin).patched
    assert kernel_calls(twin, x) == 1
    dims.append(-2)
    torch.testing.assert_close(twin(x), module(x))
    factor = 3
    assert torch.equal(twin(x), module(x))


def test_a_hook_on_every_module_sees_the_activation():
    module, twin, x = used_pair(with_silu, "cpu")
    with nn.modules.module.register_module_forward_hook(doubling):
        assert_same_step(twin, module, x)


@pytest.mark.parametrize("name", ["a bias", "data_format", "act", "a global", "its base's forward"])
def test_a_change_after_compiling_counts(name, monkeypatch):
    make, *change = (CHANGES | OUTSIDE)[name]
    module, twin, x = used_pair(make, "cpu")
    torch.compiler.reset()
    compiled = torch.compile(twin, fullgraph=True, backend="eager")
    assert kernel_calls(compiled, x) == 1
    if name in OUTSIDE:
        monkeypatch.setattr(*change)
    else:
        for each in (module, twin):
            change[0](each)
    assert_same_step(compiled, module, x)


def test_modules_that_are_alike_share_a_compiled_graph():
    torch.compiler.reset()
    blocks = [patched_twin(nn.Sequential(randomized(Flexible()))) for _ in range(3)]
    run = torch.compile(lambda block, x: block(x), fullgraph=True, backend="eager")
    x = torch.randn(ROWS)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert all(torch.equal(run(block, x), block(x)) for block in blocks)


def test_dropout_in_a_layer_is_still_applied():
    module = GroupNormAct(nn.SiLU(), nn.Dropout(0.5))
    assert 0.4 < (patched_twin(module)(torch.randn(IMAGE)) == 0).float().mean() < 0.6


def test_a_child_is_called_in_the_mode_that_the_module_sets():
    class Frozen(GroupNormAct):
        def forward(self, x):
            x = nn.GroupNorm.forward(self, x)
            with torch.no_grad():
                return self.act(x)

    module = Frozen(nn.Softmax(1))
    foldnorm.patch(module)
    assert not module(torch.randn(IMAGE)).requires_grad


def test_a_weight_of_integers_is_left_to_the_module():
    twin, x = patched_twin(Custom(llama)), torch.randn(ROWS)
    twin.weight = nn.Parameter(torch.arange(12), requires_grad=False)
    assert torch.equal(twin(x), llama(twin, x))


def test_what_cannot_be_proved_is_tried_only_once(monkeypatch):
    class Adapter:
        def shifted(self, x):
            return x + 1

    adapter, forward = Adapter(), nn.GroupNorm.forward
    module, twin, x = used_pair(lambda: nn.GroupNorm(3, 12), "cpu")
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda m, x: adapter.shifted(forward(m, x)))
    assert torch.equal(twin(x), module(x))
    monkeypatch.delattr(foldnorm._patching.routing, "prove")
    assert torch.equal(twin(x), module(x))
