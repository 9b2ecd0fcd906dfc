"""Tools that look for PyTorch's functions and classes, on patched modules and on foldnorm's own."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.overrides import TorchFunctionMode

import foldnorm

from patching.test_patch import IMAGE, ROWS, Permuting, kernel_calls, patched_twin, randomized

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range)")

# (PyTorch's, foldnorm's, the input's shape)
TWINS = {
    "LayerNorm": (lambda: nn.LayerNorm(12), lambda: foldnorm.nn.LayerNorm(12), ROWS),
    "GroupNorm": (lambda: nn.GroupNorm(3, 12), lambda: foldnorm.nn.GroupNorm(3, 12), IMAGE),
    "LayerNorm2d": (lambda: Permuting(12, 1e-6), lambda: foldnorm.nn.LayerNorm2d(12), IMAGE),
    "with SiLU": (
        lambda: nn.Sequential(nn.GroupNorm(3, 12), nn.SiLU()),
        lambda: nn.Sequential(foldnorm.nn.GroupNorm(3, 12, activation="silu")),
        IMAGE,
    ),
}


def twins(name, is_patched, device):
    theirs, ours, shape = TWINS[name]
    module = randomized(theirs())
    twin = patched_twin(module) if is_patched else ours()
    twin.load_state_dict(module.state_dict())
    return module.to(device), twin.to(device), torch.randn(shape, device=device)


@pytest.mark.parametrize("is_patched", [True, False])
@pytest.mark.parametrize("trains_weight", [True, False])
@pytest.mark.parametrize("name", TWINS)
def test_per_sample_gradients(name, trains_weight, is_patched, device):
    *modules, x = twins(name, is_patched, device)
    found = []
    for module in modules:
        next(module.parameters()).requires_grad_(trains_weight)
        module(x)
        call_for_per_sample_grads(module)(x).sin().sum().backward()
        found.append([each.grad_sample for each in module.parameters() if each.requires_grad])
    torch.testing.assert_close(*found)
    assert kernel_calls(modules[1], x) == 1


def quantized(norm, x):
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(quantization.QuantStub(), norm, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.default_qconfig
    model = quantization.prepare(model)
    model(x)
    return quantization.convert(model)


@pytest.mark.parametrize("is_patched", [True, False])
@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm"])
def test_static_quantization(name, is_patched):
    module, twin, x = twins(name, is_patched, "cpu")
    ours, theirs = quantized(twin, x), quantized(module, x)
    assert type(ours[1]) is type(theirs[1])
    torch.testing.assert_close(ours(x), theirs(x))


def test_static_quantization_never_drops_an_activation():
    with pytest.raises(ValueError, match="no quantized GroupNorm with an activation"):
        quantized(foldnorm.nn.GroupNorm(3, 12, activation="silu"), torch.randn(IMAGE))


def test_a_mode_sees_pytorchs_function():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 2 * result if function is functional.layer_norm else result

    module, twin, x = twins("LayerNorm", True, "cpu")
    with Doubling():
        assert torch.equal(twin(x), module(x))
    with torch.device("cpu"):
        assert kernel_calls(twin, x) == 1


def test_a_subclass_sees_pytorchs_function():
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result if function is functional.layer_norm else result

    class Plain(torch.Tensor):
        pass

    module, twin, x = twins("LayerNorm", True, "cpu")
    assert torch.equal(twin(x.as_subclass(Doubled)), module(x.as_subclass(Doubled)))
    assert kernel_calls(twin, x.as_subclass(Plain)) == 1
