"""The bar that results must meet against their formulas in float64, and awkward layouts."""

import math
import os

import torch
from torch.nn import functional

FLOAT32_ERROR = 2e-6
ELEMENT_ERROR = 2 * FLOAT32_ERROR  # the worst of millions of errors is a few times their mean
EPS = 1e-5
GATES = {None: lambda x: x, "relu": torch.relu, "silu": functional.silu, "gelu": functional.gelu}
SLOPED_GATES = GATES | {"leaky_relu": functional.leaky_relu}
# Under compute-sanitizer, every operator of the oracle on the GPU would cost an allocation.
ORACLE_DEVICE = "cpu" if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ else None


def widened(tensor):
    return tensor.detach().to(ORACLE_DEVICE).to(torch.float64, copy=True)


def assert_accurate(found, exact, what="result", terms=0.0, rare_terms=0.0):
    """Holds the whole to 2e-6 in float32, or a tenth more than one rounding in 16 bits, and each
    element to its own rounding and a few float32 roundings of its row's largest term.

    `terms` has, for each element, the size of the terms that it is made of, if those may cancel.
    Float32 arithmetic can only be accurate relative to them. `rare_terms` are those that cancel in
    too few elements to show in the whole.
    """
    assert found.shape == exact.shape, what
    found, exact = found.detach().to(exact.device), exact.detach()
    if not exact.numel():
        return
    terms, rare_terms = (
        torch.as_tensor(each, dtype=torch.float64, device=exact.device)
        .detach()
        .abs()
        .expand_as(exact)
        for each in (terms, rare_terms)
    )
    errors = (found.double() - exact).abs()
    allowed = FLOAT32_ERROR * max(exact.norm().item(), terms.norm().item())
    rounding = 0.0
    if found.element_size() == 2:
        allowed += 1.1 * (exact.to(found.dtype).double() - exact).norm().item()
        limits = torch.finfo(found.dtype)
        rounding = 0.505 * limits.eps * exact.abs().clamp(min=limits.tiny)
    assert errors.norm() <= allowed, f"{what}: error {errors.norm():.3g}, allowed {allowed:.3g}"

    # A short row may have only elements that cancelled, so the tensor's typical one counts too.
    largest = exact.abs().maximum(terms).maximum(rare_terms).amax(-1, True)
    largest = largest.maximum(exact.square().mean().sqrt())
    excess = errors - rounding - ELEMENT_ERROR * largest
    worst = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape)))
    assert excess[worst] <= 0, (
        f"{what}: element {worst} is {found[worst]:.9g}, not {exact[worst]:.9g}"
    )


def terms_like(incoming, result):
    """For a result whose elements share out terms as large as the incoming gradient's."""
    return incoming.double().norm() / math.sqrt(max(result.numel(), 1))


def leaves_of(operands, frozen, convert=torch.Tensor.detach):
    return {
        name: convert(tensor).requires_grad_(name not in frozen)
        for name, tensor in operands.items()
        if tensor is not None
    }


def gradients_of(outputs, leaves, incoming):
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    pairs = [(out, grad) for out, grad in zip(outputs, incoming, strict=True) if out.requires_grad]
    if not pairs:
        return {}
    outputs, incoming = zip(*pairs, strict=True)
    return dict(
        zip(wanted, torch.autograd.grad(outputs, list(wanted.values()), incoming), strict=True)
    )


def compare_with_exact(outputs, ours, exact, theirs, rare_terms_of=lambda name, incoming: 0.0):
    """Checks float32 outputs and all gradients, and that no operand was written."""
    for output, expected in zip(outputs, exact, strict=True):
        assert output.dtype == torch.float32
        assert_accurate(output, expected)
    incoming = [0.5 + torch.rand_like(output) for output in outputs]
    found = gradients_of(outputs, ours, incoming)
    for name, expected in gradients_of(exact, theirs, list(map(widened, incoming))).items():
        assert found[name].dtype == ours[name].dtype
        rare_terms = rare_terms_of(name, incoming)
        assert_accurate(found[name], expected, f"gradient of {name}", rare_terms=rare_terms)
    for name, leaf in ours.items():
        assert torch.equal(widened(leaf), theirs[name]), f"{name} was written"
    return [*outputs, *found.values()]


# The similarities, as the function and options that compute each.


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def shifted(tensor, offset=1):
    """A contiguous copy that starts `offset` elements into its buffer."""
    buffer = torch.empty(tensor.numel() + offset, dtype=tensor.dtype, device=tensor.device)
    return buffer[offset:].view(tensor.shape).copy_(tensor)


def padded(tensor, extra, offset=0):
    """A copy whose rows are a slice of wider ones, with NaN between them."""
    width = tensor.shape[-1]
    buffer = tensor.new_full((*tensor.shape[:-1], width + extra), torch.nan)
    return buffer[..., offset : offset + width].copy_(tensor)
