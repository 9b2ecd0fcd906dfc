"""InstanceNorm beside PyTorch's in float64."""

import copy

import pytest
import torch
from torch.nn import functional

import foldnorm

from common.oracle import assert_accurate, terms_like, widened
from image_norm.oracle import make_image

SHAPES = {1: (3, 6, 301), 2: (2, 12, 17, 20), 3: (2, 8, 9, 10, 12)}


def twins(rank, device, activation=None, **options):
    name, channels = f"InstanceNorm{rank}d", SHAPES[rank][1]
    ours = getattr(foldnorm.nn, name)(channels, activation=activation, device=device, **options)
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.normal_()
    exact = getattr(torch.nn, name)(channels, dtype=torch.float64, device=device, **options)
    exact.load_state_dict(ours.state_dict())
    assert isinstance(ours, type(exact))
    return ours, exact


@pytest.mark.parametrize("slope", [None, 0.01, 0.2, -1.5])
@pytest.mark.parametrize(
    ("rank", "last"), [(1, False), (2, False), (2, True), (3, False), (3, True)]
)
def test_values_and_gradients(rank, last, slope, dtype, device):
    activation = {None: None, 0.01: "leaky_relu"}.get(slope, torch.nn.LeakyReLU(slope))
    ours, exact = twins(rank, device, activation, affine=True)
    x = make_image(SHAPES[rank], dtype, device, last).requires_grad_()
    wide = x.detach().double().requires_grad_()
    inner = exact(wide)
    expected = inner if slope is None else functional.leaky_relu(inner, slope)
    with foldnorm.plans.watch() as plans:
        output = ours(x)
        incoming = torch.randn_like(output).masked_fill_(inner.abs() < 1e-4, 0)
        found = torch.autograd.grad(output, [x, *ours.parameters()], incoming)
    assert len(plans) == 2
    assert (output.dtype, output.stride()) == (dtype, x.stride())
    assert_accurate(output, expected)
    right = torch.autograd.grad(expected, [wide, *exact.parameters()], incoming.double())
    for gradient, each in zip(found, right, strict=True):
        assert_accurate(gradient, each, "gradient", terms_like(incoming, each))


@pytest.mark.parametrize("activation", [None, "leaky_relu"])
@pytest.mark.parametrize("momentum", [0.1, 0.7, None])
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float64])
def test_running_statistics(kind, momentum, activation, device):
    options = {"affine": True, "track_running_stats": True, "momentum": momentum}
    ours, exact = twins(2, device, activation, **options)
    ours.to(torch.promote_types(kind, torch.float32))
    after = functional.leaky_relu if activation else lambda y: y
    for training in (True, True, False):
        x = make_image(SHAPES[2], kind, device)
        assert_accurate(ours.train(training)(x), after(exact.train(training)(x.double())))
        for name, buffer in ours.named_buffers():
            assert_accurate(buffer.double(), widened(getattr(exact, name)), name)


def test_input_without_a_batch(device):
    ours, exact = twins(2, device)
    x = make_image(SHAPES[2], torch.float32, device)[0]
    assert_accurate(ours(x), exact(x.double()))


def test_second_derivatives_have_the_slope(device):
    x = torch.randn(2, 3, 7, device=device, requires_grad=True)

    def second(y):
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    found = second(foldnorm.instance_norm(x, activation=torch.nn.LeakyReLU(0.3)))
    expected = second(functional.leaky_relu(functional.instance_norm(x), 0.3))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_leaky_relu_with_a_hook_is_called(device):
    activation, seen = torch.nn.LeakyReLU(0.3), []
    activation.register_forward_hook(lambda *_: seen.append(1))
    foldnorm.instance_norm(torch.randn(2, 3, 7, device=device), activation=activation)
    assert seen == [1]


def test_wrong_use(device):
    x = torch.randn(2, 3, 1, 1, device=device)
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        foldnorm.instance_norm(x)
    with pytest.raises(RuntimeError, match="needs running_mean and running_var"):
        foldnorm.instance_norm(x, use_input_stats=False)
    with pytest.raises(RuntimeError, match="running_mean has shape"):
        foldnorm.instance_norm(x, torch.zeros(4, device=device))


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("rank", SHAPES)
def test_patched(rank, affine, device):
    _, exact = twins(rank, device, affine=affine)
    ours = copy.deepcopy(exact).float()
    assert foldnorm.patch(ours).patched == [""]
    x = make_image(SHAPES[rank], torch.float32, device)
    with foldnorm.plans.watch() as plans:
        assert_accurate(ours(x), exact(x.double()))
    assert len(plans) == 1
    assert_accurate(ours(x[0]), exact(x[0].double()))
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        ours(x[(..., *[slice(1)] * rank)])
