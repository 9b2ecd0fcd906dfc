"""BatchNorm's modules and running statistics, beside PyTorch's."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import foldnorm

from common.oracle import assert_accurate, widened
from image_norm.oracle import make_image

SHAPES = {1: (5, 6, 31), 2: (3, 6, 7, 9), 3: (2, 6, 3, 4, 5)}


def twins(rank, device, activation=None, **options):
    ours = getattr(foldnorm.nn, f"BatchNorm{rank}d")(6, activation=activation, **options)
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.normal_()
    exact = getattr(nn, f"BatchNorm{rank}d")(6, **options)
    assert not exact.load_state_dict(ours.state_dict(), strict=False).missing_keys
    assert isinstance(ours, type(exact))
    return ours.to(device), exact.to(device, torch.float64)


def assert_same_steps(ours, exact, rank, device, after=lambda y: y):
    for training in (True, True, False, True):
        x = make_image(SHAPES[rank], torch.float32, device)
        assert_accurate(ours.train(training)(x), after(exact.train(training)(x.double())))
        for name, buffer in exact.named_buffers():
            assert_accurate(getattr(ours, name).double(), widened(buffer), name)


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"momentum": 1.0}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
@pytest.mark.parametrize("rank", SHAPES)
def test_running_statistics(rank, options, device):
    with foldnorm.plans.watch() as plans:
        assert_same_steps(*twins(rank, device, "relu", **options), rank, device, torch.relu)
    assert len(plans) == 4


def test_tracking_that_is_turned_off_later(device):
    ours, exact = twins(2, device)
    ours.track_running_stats = exact.track_running_stats = False
    assert_same_steps(ours, exact, 2, device)


@pytest.mark.parametrize("rank", SHAPES)
def test_patched(rank, device):
    _, exact = twins(rank, device)
    ours = copy.deepcopy(exact).float()
    assert foldnorm.patch(ours).patched == [""]
    with foldnorm.plans.watch() as plans:
        assert_same_steps(ours, exact, rank, device)
    assert len(plans) == 4
    ours.momentum = exact.momentum = None
    assert_same_steps(ours, exact, rank, device)


def test_a_frozen_layer_that_is_written_by_hand_is_patched(device):
    frozen = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(6).to(device)
    for buffer in frozen.buffers():
        buffer.uniform_(0.5, 2)
    x, exact = make_image(SHAPES[2], torch.float32, device), copy.deepcopy(frozen).double()
    assert foldnorm.patch(frozen).patched == [""]
    with foldnorm.plans.watch() as plans:
        assert_accurate(frozen(x), exact(x.double()))
    assert len(plans) == 1


def test_a_frozen_call_keeps_the_statistics_that_it_used(device):
    ours, _ = twins(2, device)
    x = make_image(SHAPES[2], torch.float32, device).requires_grad_()
    (expected,) = torch.autograd.grad(ours.eval()(x).sum(), x)
    output = ours(x)
    ours.train()(10 * x)
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], expected)


def test_pytorchs_own_call_can_still_go_backward(device):
    x, running = make_image(SHAPES[2], torch.float32, device), torch.ones(2, 6, device=device)
    theirs = functional.batch_norm(x.requires_grad_(), *running, training=True)
    foldnorm.batch_norm(x, *running, training=True)
    assert torch.autograd.grad(theirs.square().sum(), x)[0].isfinite().all()


def test_running_statistics_with_gaps(device):
    x, running = make_image(SHAPES[2], torch.float32, device), torch.ones(6, 2, device=device)
    exact = [torch.ones(6, device=device, dtype=torch.float64) for _ in range(2)]
    foldnorm.batch_norm(x, *running.T, training=True)
    functional.batch_norm(x.double(), *exact, training=True)
    assert_accurate(running, torch.stack(exact, 1))


@pytest.mark.parametrize("last", [False, True])
def test_a_large_mean_and_a_constant_channel(last, device):
    x = make_image((16, 8, 30, 30), torch.float32, device, last) + 3e4
    x[:, 3] = 1234.567
    running = torch.zeros(2, 8, device=device)
    found = foldnorm.batch_norm(x, *running, training=True, momentum=1.0)
    assert not found[:, 3].any()
    assert (running[0, 3], running[1, 3]) == (x[0, 3, 0, 0], 0)
    torch.testing.assert_close(running[1].double(), x.double().var((0, 2, 3)), rtol=1e-3, atol=0)
    assert (found - functional.batch_norm(x.double(), None, None, training=True)).abs().max() < 0.01


def test_an_empty_batch_moves_nothing(device):
    ours, _ = twins(2, device)
    assert ours(torch.empty(0, 6, 3, 3, device=device)).shape == (0, 6, 3, 3)
    assert (ours.running_mean.sum(), ours.running_var.sum()) == (0, 6)


def test_wrong_use(device):
    x, ones = torch.randn(1, 6, 1, 1, device=device), torch.ones(6, device=device)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel when training"):
        twins(2, device)[0](x)
    with pytest.raises(ValueError, match="expected 4D input"):
        twins(2, device)[0](x[0])
    with pytest.raises(RuntimeError, match="needs running_mean and running_var"):
        foldnorm.batch_norm(x, None, ones)
    with pytest.raises(ValueError, match="both be tensors, or both None"):
        foldnorm.batch_norm(x.expand(2, -1, -1, -1), None, ones, training=True)
    with pytest.raises(RuntimeError, match="running_var has shape"):
        foldnorm.batch_norm(x, ones, ones[:5])


@pytest.mark.parametrize("activation", ["silu", nn.PReLU, torch.tanh, None])
def test_conversion_to_sync_batch_norm_keeps_the_activation(activation):
    ours, _ = twins(2, "cpu", activation)
    x = make_image(SHAPES[2], torch.float32, "cpu")
    expected, keys = ours.eval()(x), ours.state_dict().keys()
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(ours)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(pickle.loads(pickle.dumps(converted)))
    assert type(converted) is nn.SyncBatchNorm
    assert converted.state_dict().keys() == keys
    torch.testing.assert_close(converted(x), expected)


def test_sync_batch_norm_is_left_and_named():
    model = nn.Sequential(nn.GroupNorm(2, 6), nn.ReLU(), nn.SyncBatchNorm(6), nn.ReLU()).eval()
    (left,) = foldnorm.explain(model, torch.randn(SHAPES[2])).left
    assert left.module == "2"
    assert "SyncBatchNorm takes its statistics across ranks" in left.reason


def test_a_patched_layer_still_folds_into_a_convolution():
    quantization = pytest.importorskip("torch.ao.quantization")
    model, x = nn.Sequential(nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6)).eval(), torch.randn(SHAPES[2])
    foldnorm.patch(model)
    folded = quantization.fuse_modules(model, ["0", "1"])
    assert type(folded[1]) is nn.Identity
    torch.testing.assert_close(folded(x), model(x))
