"""GroupNorm, InstanceNorm and BatchNorm with their neighbours, held to PyTorch's in float64."""

import torch
from torch.nn import functional

import foldnorm

from common.oracle import SLOPED_GATES, assert_accurate, terms_like, widened
from image_norm.oracle import make_image

KINDS = ["group", "instance", "batch", "frozen"]
SIDES = ["input_bias", "scale", "shift"]
# Capitals have a value for each sample.
EVERYTHING = "INPUT_BIAS SCALE SHIFT residual"


def make_operands(kind, x, neighbours, dtype=torch.float32):
    """`neighbours` are names. Only a GroupNorm gets a scale and a shift."""
    samples, channels = x.shape[:2]
    shapes = {"weight": (channels,), "bias": (channels,)}
    for word in neighbours.split():
        if word.lower() == "input_bias" or (word.lower() in SIDES and kind == "group"):
            shapes[word.lower()] = (samples, channels) if word.isupper() else (channels,)
    found = {name: torch.randn(shape).to(x.device, dtype) for name, shape in shapes.items()}
    if "residual" in neighbours:
        found["residual"] = torch.randn_like(x)
    return {"input": x, **found}


def _norm(kind, space, x, weight, bias, running, groups, **options):
    if kind == "group":
        return space.group_norm(x, groups, weight, bias, **options)
    if kind == "instance":
        return space.instance_norm(x, *running, weight, bias, **options)
    return space.batch_norm(x, *running, weight, bias, kind == "batch", **options)


def _before_gate(kind, operands, running, groups):
    x = operands["input"]
    input_bias, scale, shift = (
        operands[name].reshape(-1, x.shape[1], *[1] * (x.dim() - 2)) if name in operands else 0
        for name in SIDES
    )
    affine = (operands["weight"], operands["bias"])
    normalized = _norm(kind, functional, x + input_bias, *affine, running, groups)
    return normalized * (1 + scale) + shift + operands.get("residual", 0)


def check_operands(kind, operands, gate=None, groups=2, frozen=(), arrange=None, **options):
    """Checks the output, the running statistics, all gradients, and that no operand was written.
    `gate` is a name or a leaky ReLU's slope."""
    ours = {name: t.detach().requires_grad_(name not in frozen) for name, t in operands.items()}
    # On the CPU, PyTorch's instance_norm has a wrong gradient for one channels-last sample.
    wide = {name: widened(t).contiguous().requires_grad_() for name, t in operands.items()}
    x, *affine = list(ours.values())[:3]
    running = [torch.rand(x.shape[1], device=x.device) + 0.5 for _ in ("mean", "variance")]
    exact_running = [*map(widened, running)]
    activation = torch.nn.LeakyReLU(gate) if isinstance(gate, float) else gate
    neighbours = dict(list(ours.items())[3:], activation=activation)
    output = _norm(kind, foldnorm, x, *affine, running, groups, **neighbours, **options)
    inner = _before_gate(kind, wide, exact_running, groups)
    exact = SLOPED_GATES.get(gate, activation)(inner)
    assert_accurate(output, exact, "output", rare_terms=inner)
    for found, right in zip(running, exact_running, strict=True):
        assert_accurate(found, right, "running statistic")

    # At a kink, rounding chooses between two right gradients.
    incoming = torch.randn_like(output).masked_fill_((inner.abs() < 1e-4).to(x.device), 0)
    incoming = arrange(incoming) if arrange else incoming
    before = widened(incoming)
    wanted = [name for name in ours if name not in frozen]
    gradients = torch.autograd.grad(output, [ours[n] for n in wanted], incoming) if wanted else ()
    expected = torch.autograd.grad(exact, list(wide.values()), before.contiguous())
    expected = dict(zip(wide, expected, strict=True))
    for name, gradient in zip(wanted, gradients, strict=True):
        # That of the input's bias sums the input's too, and little or nothing is left of either.
        terms = terms_like(before, gradient)
        terms += terms_like(expected["input"], gradient) if name == "input_bias" else 0
        assert (gradient.dtype, gradient.shape) == (ours[name].dtype, ours[name].shape)
        assert_accurate(gradient, expected[name], f"gradient of {name}", terms)
    assert torch.equal(widened(incoming), before), "the incoming gradient was written"
    for name, leaf in ours.items():
        assert torch.equal(widened(leaf), wide[name]), f"{name} was written"
    return [output, *gradients]


def check_neighbours(kind, shape, neighbours, dtype, device, last=False, **options):
    operands = make_operands(kind, make_image(shape, dtype, device, last), neighbours)
    return check_operands(kind, operands, **options)
