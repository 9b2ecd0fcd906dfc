"""The row norms in float64."""

import math

import torch

import foldnorm

from common.oracle import (
    EPS,
    GATES,
    assert_accurate,
    gradients_of,
    leaves_of,
    widened,
)


def exact_norm(norm, x, shape, weight=None, bias=None, eps=EPS, weight_offset=0.0):
    dims = tuple(range(-len(shape), 0))
    x = x.double()
    if norm == "layer":
        x = x - x.mean(dims, keepdim=True)
    y = x / ((x * x).mean(dims, keepdim=True) + eps).sqrt()
    if weight is not None:
        y = y * (weight.double() + weight_offset)
    return y if bias is None else y + bias.double()


def our_norm(norm, x, shape, weight=None, bias=None, eps=EPS, residual=None, **options):
    """A tuple of the output, and of the sum if there is a residual."""
    parameters = (weight, bias) if norm == "layer" else (weight,)
    if residual is None:
        return (getattr(foldnorm, f"{norm}_norm")(x, shape, *parameters, eps, **options),)
    if activation := options.pop("activation", None):  # only the operator has both
        rest = eps, norm == "layer", options["weight_offset"], options["out_dtype"], activation
        return torch.ops.foldnorm.row_norm(x, residual, shape, weight, bias, *rest)
    return getattr(foldnorm, f"add_{norm}_norm")(x, residual, shape, *parameters, eps, **options)


def make_parameters(norm, shape, dtype, device):
    weight = torch.randn(shape, dtype=dtype, device=device)
    return weight, torch.randn_like(weight) if norm == "layer" else None


def check_norm(
    norm,
    x,
    shape,
    weight=None,
    bias=None,
    *,
    residual=None,
    incoming=None,
    frozen=(),
    eps=EPS,
    weight_offset=0.0,
    out_dtype=None,
    activation=None,
):
    """Checks the outputs and all gradients, and that no operand was written. Returns them all."""
    operands = {"x": x, "residual": residual, "weight": weight, "bias": bias}
    ours, theirs = leaves_of(operands, frozen), leaves_of(operands, frozen, widened)
    options = {"weight_offset": weight_offset, "out_dtype": out_dtype, "activation": activation}
    outputs = our_norm(norm, shape=shape, eps=eps, **options, **ours)
    assert outputs[0].dtype == (out_dtype or x.dtype)
    assert all(output.is_contiguous() for output in outputs)

    total = theirs["x"]
    if residual is not None:
        assert torch.equal(outputs[1], (x.float() + residual.float()).to(residual.dtype))
        total = total + theirs["residual"]
        total = total + (widened(outputs[1]) - total).detach()  # the rounded sum is normalized
    affine = exact_norm(
        norm, total, shape, theirs.get("weight"), theirs.get("bias"), eps, weight_offset
    )
    exact = (GATES[activation](affine), total)[: len(outputs)]
    # Rounding the mean to float32 moves every element of a row by that share of its deviation.
    dims = tuple(range(-len(shape), 0))
    data = total.detach()
    mean = data.mean(dims, keepdim=True) * (norm == "layer")
    rstd = (((data - mean) ** 2).mean(dims, keepdim=True) + eps).rsqrt()
    z_size = ((data - mean) * rstd).abs().maximum(0.1 * mean.abs() * rstd)
    gain = 1.0 if weight is None else widened(weight) + weight_offset
    assert_accurate(outputs[0], exact[0], "output", z_size * gain)

    incoming = incoming or [torch.randn_like(output) for output in outputs]
    if activation == "relu":  # at its kink, rounding chooses between two right gradients
        at_kink = (affine.abs() < 1e-4).to(x.device)
        incoming = [incoming[0].masked_fill(at_kink, 0), *incoming[1:]]
    exact_incoming = [widened(grad) for grad in incoming]
    found = gradients_of(outputs, ours, incoming)
    grad = exact_incoming[0]
    # In a row of a few elements, most of the input gradient cancels.
    through_norm = grad * gain * rstd * z_size.clamp(min=1) if math.prod(shape) <= 8 else 0.0
    terms = {
        "x": through_norm,
        "residual": through_norm,
        "weight": (grad * z_size).square().sum_to_size(shape).sqrt(),
        "bias": grad.square().sum_to_size(shape).sqrt(),
    }
    for name, expected in gradients_of(exact, theirs, exact_incoming).items():
        assert found[name].dtype == operands[name].dtype
        assert_accurate(found[name], expected, f"gradient of {name}", terms[name])

    for name, leaf in ours.items():
        assert torch.equal(widened(leaf), theirs[name]), f"{name} was written"
    for grad, before in zip(incoming, exact_incoming, strict=True):
        assert torch.equal(widened(grad), before), "an incoming gradient was written"
    return [*outputs, *found.values()]


def check_rows(norm, rows, width, dtype, device, **options):
    x = torch.randn(rows, width, dtype=dtype, device=device)
    return check_norm(norm, x, (width,), *make_parameters(norm, width, dtype, device), **options)
