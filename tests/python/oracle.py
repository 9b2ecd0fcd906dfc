"""The formulas in float64, and the bar that results must meet."""

import math
import os

import torch

import foldnorm

FLOAT32_ERROR = 2e-6
EPS = 1e-5
# Under compute-sanitizer, every operator of the oracle on the GPU would cost an allocation.
ORACLE_DEVICE = "cpu" if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ else None


def widened(tensor):
    return tensor.detach().to(ORACLE_DEVICE).to(torch.float64, copy=True)


def exact_norm(norm, x, shape, weight=None, bias=None, eps=EPS, weight_offset=0.0):
    dims = tuple(range(-len(shape), 0))
    x = x.double()
    if norm == "layer":
        x = x - x.mean(dims, keepdim=True)
    y = x / ((x * x).mean(dims, keepdim=True) + eps).sqrt()
    if weight is not None:
        y = y * (weight.double() + weight_offset)
    return y if bias is None else y + bias.double()


def exact_tanimoto(x, y, dim=None, eps=1e-6, keepdim=False):
    x, y = torch.broadcast_tensors(x.double(), y.double())
    if dim is None:
        dim = tuple(range(1, x.dim())) or (0,)
    dot, xx, yy = ((a * b).sum(dim, keepdim=keepdim) for a, b in ((x, y), (x, x), (y, y)))
    return (dot + eps) / (xx + yy - dot + eps)


def assert_accurate(found, exact, what="result", scale=0.0):
    """Within 2e-6 in float32, and within a tenth more than one rounding in 16 bits.

    `scale` is the norm of the terms of a result that may cancel. Float32 arithmetic can only be
    accurate relative to those.
    """
    assert found.shape == exact.shape, what
    found, exact = found.detach().to(exact.device), exact.detach()
    error = (found.double() - exact).norm().item()
    allowed = FLOAT32_ERROR * max(exact.norm().item(), float(scale))
    if found.element_size() == 2:
        allowed += 1.1 * (exact.to(found.dtype).double() - exact).norm().item()
    assert error <= allowed, f"{what}: error {error:.3g}, allowed {allowed:.3g}"


def our_norm(norm, x, shape, weight=None, bias=None, eps=EPS, residual=None, **options):
    """A tuple of the output, and of the sum if there is a residual."""
    parameters = (weight, bias) if norm == "layer" else (weight,)
    if residual is None:
        return (getattr(foldnorm, f"{norm}_norm")(x, shape, *parameters, eps, **options),)
    return getattr(foldnorm, f"add_{norm}_norm")(x, residual, shape, *parameters, eps, **options)


def make_parameters(norm, shape, dtype, device):
    weight = torch.randn(shape, dtype=dtype, device=device)
    return weight, torch.randn_like(weight) if norm == "layer" else None


def _leaves(operands, frozen, convert=torch.Tensor.detach):
    return {
        name: convert(tensor).requires_grad_(name not in frozen)
        for name, tensor in operands.items()
        if tensor is not None
    }


def _gradients(outputs, leaves, incoming):
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    pairs = [(out, grad) for out, grad in zip(outputs, incoming, strict=True) if out.requires_grad]
    if not pairs:
        return {}
    outputs, incoming = zip(*pairs, strict=True)
    return dict(
        zip(wanted, torch.autograd.grad(outputs, list(wanted.values()), incoming), strict=True)
    )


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
):
    """Checks the outputs and all gradients, and that no operand was written. Returns them all."""
    operands = {"x": x, "residual": residual, "weight": weight, "bias": bias}
    ours, theirs = _leaves(operands, frozen), _leaves(operands, frozen, widened)
    outputs = our_norm(
        norm, shape=shape, eps=eps, weight_offset=weight_offset, out_dtype=out_dtype, **ours
    )
    assert outputs[0].dtype == (out_dtype or x.dtype)
    assert all(output.is_contiguous() for output in outputs)

    total = theirs["x"]
    if residual is not None:
        assert torch.equal(outputs[1], (x.float() + residual.float()).to(residual.dtype))
        total = total + theirs["residual"]
        total = total + (widened(outputs[1]) - total).detach()  # the rounded sum is normalized
    exact = (
        exact_norm(
            norm, total, shape, theirs.get("weight"), theirs.get("bias"), eps, weight_offset
        ),
        total,
    )[: len(outputs)]
    # Rounding the mean to float32 moves every element of a row by that share of its deviation.
    dims = tuple(range(-len(shape), 0))
    data = total.detach()
    mean = data.mean(dims, keepdim=True) * (norm == "layer")
    rstd = (((data - mean) ** 2).mean(dims, keepdim=True) + eps).rsqrt()
    z_size = ((data - mean) * rstd).abs().maximum(0.1 * mean.abs() * rstd)
    gain = 1.0 if weight is None else widened(weight) + weight_offset
    assert_accurate(outputs[0], exact[0], "output", (z_size * gain).norm())

    incoming = incoming or [torch.randn_like(output) for output in outputs]
    exact_incoming = [widened(grad) for grad in incoming]
    found = _gradients(outputs, ours, incoming)
    grad = exact_incoming[0]
    # In a row of a few elements, most of the input gradient cancels.
    through_norm = (
        (grad * gain * rstd * z_size.clamp(min=1)).norm() if math.prod(shape) <= 8 else 0.0
    )
    scales = {
        "x": through_norm,
        "residual": through_norm,
        "weight": (grad * z_size).norm(),
        "bias": grad.norm(),
    }
    for name, expected in _gradients(exact, theirs, exact_incoming).items():
        assert found[name].dtype == operands[name].dtype
        assert_accurate(found[name], expected, f"gradient of {name}", scales[name])

    for name, leaf in ours.items():
        assert torch.equal(widened(leaf), theirs[name]), f"{name} was written"
    for grad, before in zip(incoming, exact_incoming, strict=True):
        assert torch.equal(widened(grad), before), "an incoming gradient was written"
    return [*outputs, *found.values()]


def check_rows(norm, rows, width, dtype, device, **options):
    x = torch.randn(rows, width, dtype=dtype, device=device)
    return check_norm(norm, x, (width,), *make_parameters(norm, width, dtype, device), **options)


def check_tanimoto(x, y, dim=None, *, keepdim=False, frozen=()):
    operands = {"x": x, "y": y}
    ours, theirs = _leaves(operands, frozen), _leaves(operands, frozen, widened)
    output = foldnorm.tanimoto(**ours, dim=dim, keepdim=keepdim)
    exact = exact_tanimoto(**theirs, dim=dim, keepdim=keepdim)
    assert output.dtype == torch.float32
    assert_accurate(output, exact)
    incoming = 0.5 + torch.rand_like(output)
    found = _gradients([output], ours, [incoming])
    for name, expected in _gradients([exact], theirs, [widened(incoming)]).items():
        assert_accurate(found[name], expected, f"gradient of {name}")
    return [output, *found.values()]


def related_pair(shape, dtype, device):
    """Correlated, so that Σxy does not cancel."""
    x = torch.randn(shape, device=device)
    return x.to(dtype), (
        0.4 * x + 0.3 * x.sign() * torch.rand_like(x) + 0.2 * torch.randn_like(x)
    ).to(dtype)


def shifted(tensor, offset=1):
    """A contiguous copy that starts `offset` elements into its buffer."""
    buffer = torch.empty(tensor.numel() + offset, dtype=tensor.dtype, device=tensor.device)
    return buffer[offset:].view(tensor.shape).copy_(tensor)


def padded(tensor, extra, offset=0):
    """A copy whose rows are a slice of wider ones, with NaN between them."""
    width = tensor.shape[-1]
    buffer = tensor.new_full((*tensor.shape[:-1], width + extra), torch.nan)
    return buffer[..., offset : offset + width].copy_(tensor)
