import copy
import io
import pickle

import pytest
import torch

import foldnorm

from common.oracle import assert_accurate
from row_norm.oracle import exact_norm

TWINS = [
    ("LayerNorm", {}),
    ("LayerNorm", {"bias": False, "eps": 0.1}),
    ("LayerNorm", {"elementwise_affine": False}),
    ("RMSNorm", {}),
    ("RMSNorm", {"elementwise_affine": False, "eps": 0.1}),
]


def randomized(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize(("name", "options"), TWINS)
def test_a_twin_of_torchs_module(name, options, device):
    theirs = randomized(getattr(torch.nn, name)([3, 40], device=device, **options))
    ours = getattr(foldnorm.nn, name)([3, 40], device=device, **options)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    x = torch.randn(5, 3, 40, device=device)
    with foldnorm.plans.watch() as plans:
        torch.testing.assert_close(ours(x), theirs(x))
    assert len(plans) == 1


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_meta_then_reset(name, device):
    module = getattr(foldnorm.nn, name)(16, device="meta")
    assert module(torch.empty(2, 16, device="meta")).shape == (2, 16)
    module.to_empty(device=device).reset_parameters()
    x = torch.randn(2, 16, device=device)
    torch.testing.assert_close(module(x), getattr(torch.nn, name)(16, device=device)(x))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_pickle_and_deepcopy(duplicate, device):
    x = torch.randn(4, 16, device=device)
    for module in (foldnorm.nn.LayerNorm(16), foldnorm.nn.RMSNorm(16)):
        randomized(module).to(device)
        assert torch.equal(duplicate(module)(x), module(x))
    lazy = foldnorm.nn.LazyLayerNorm()
    assert torch.equal(duplicate(lazy)(x), lazy(x))
    assert torch.equal(duplicate(lazy)(x), lazy(x))
    similarity = foldnorm.nn.Tanimoto(0.5, 0)
    assert torch.equal(duplicate(similarity)(x, x.flip(0)), similarity(x, x.flip(0)))


def test_lazy_takes_its_shape_and_device_from_the_first_input(device):
    module = foldnorm.nn.LazyLayerNorm(eps=0.01)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    x = torch.randn(4, 3, 10, device=device)
    output = module(x)
    assert_accurate(output, exact_norm("layer", x, (3, 10), eps=0.01))
    assert type(module) is foldnorm.nn.LayerNorm
    assert module.normalized_shape == module.weight.shape == (3, 10)
    assert module.bias.device == x.device
    output.sum().backward()
    optimizer.step()
    torch.testing.assert_close(module.bias, torch.full_like(x[0], -0.4))


def test_lazy_with_a_given_shape(device):
    module = foldnorm.nn.LazyLayerNorm(10)
    x = torch.randn(4, 3, 10, device=device)
    assert_accurate(module(x), exact_norm("layer", x, (10,)))


def test_lazy_without_parameters(device):
    module = foldnorm.nn.LazyLayerNorm(elementwise_affine=False)
    x = torch.randn(4, 3, 10, device=device)
    assert_accurate(module(x), exact_norm("layer", x, (3, 10)))
    assert not module.state_dict()


def test_lazy_keeps_what_was_loaded_before_its_first_call(device):
    theirs = randomized(torch.nn.LayerNorm(10))
    stored = io.BytesIO()
    torch.save(theirs.state_dict(), stored)
    module = foldnorm.nn.LazyLayerNorm()
    module.load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
    x = torch.randn(4, 3, 10, device=device)
    torch.testing.assert_close(module(x), theirs.to(device)(x))


def test_lazy_can_train_after_a_first_call_in_inference_mode(device):
    module = foldnorm.nn.LazyLayerNorm()
    x = torch.randn(4, 10, device=device)
    with torch.inference_mode():
        module(x)
    module(x).sum().backward()
    assert torch.equal(module.bias.grad, torch.full_like(x[0], 4))


def test_lazy_survives_a_first_input_that_it_refuses():
    module = foldnorm.nn.LazyLayerNorm()
    with pytest.raises(ValueError, match=r"at least two dimensions, got shape \[5\]"):
        module(torch.randn(5))
    assert module(torch.randn(2, 5)).shape == (2, 5)
