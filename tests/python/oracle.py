"""The formulas in float64, and the bar that results must meet."""

import math
import os

import torch

import foldnorm

FLOAT32_ERROR = 2e-6
ELEMENT_ERROR = 2 * FLOAT32_ERROR  # the worst of millions of errors is a few times their mean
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


def exact_sums(x, y, dim=None, keepdim=False):
    x, y = torch.broadcast_tensors(x.double(), y.double())
    if dim is None:
        dim = tuple(range(1, x.dim())) or (0,)
    return [(a * b).sum(dim, keepdim=keepdim) for a, b in ((x, y), (x, x), (y, y))]


def exact_tanimoto(x, y, dim=None, eps=1e-6, keepdim=False):
    dot, xx, yy = exact_sums(x, y, dim, keepdim)
    return (dot + eps) / (xx + yy - dot + eps)


def eager_tanimoto(x, y, dim, eps=1e-6):
    dot = (x * y).sum(dim)
    return (dot + eps) / ((x * x).sum(dim) + (y * y).sum(dim) - dot + eps)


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
    assert_accurate(outputs[0], exact[0], "output", z_size * gain)

    incoming = incoming or [torch.randn_like(output) for output in outputs]
    exact_incoming = [widened(grad) for grad in incoming]
    found = _gradients(outputs, ours, incoming)
    grad = exact_incoming[0]
    # In a row of a few elements, most of the input gradient cancels.
    through_norm = grad * gain * rstd * z_size.clamp(min=1) if math.prod(shape) <= 8 else 0.0
    terms = {
        "x": through_norm,
        "residual": through_norm,
        "weight": (grad * z_size).square().sum_to_size(shape).sqrt(),
        "bias": grad.square().sum_to_size(shape).sqrt(),
    }
    for name, expected in _gradients(exact, theirs, exact_incoming).items():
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


def check_tanimoto(x, y, dim=None, *, keepdim=False, frozen=(), exact=False):
    operands = {"x": x, "y": y}
    ours, theirs = _leaves(operands, frozen), _leaves(operands, frozen, widened)
    output = foldnorm.tanimoto(**ours, dim=dim, keepdim=keepdim, exact=exact)
    return _compare([output], ours, [exact_tanimoto(**theirs, dim=dim, keepdim=keepdim)], theirs)


def check_sums(x, y, dim=None, *, keepdim=False, frozen=()):
    operands = {"x": x, "y": y}
    ours, theirs = _leaves(operands, frozen), _leaves(operands, frozen, widened)
    sums = foldnorm.tanimoto_sums(**ours, dim=dim, keepdim=keepdim)
    assert all(each.is_contiguous() for each in sums)
    return _compare(sums, ours, exact_sums(**theirs, dim=dim, keepdim=keepdim), theirs)


def _compare(outputs, ours, exact, theirs, rare_terms_of=lambda name, incoming: 0.0):
    """Checks float32 outputs and all gradients, and that no operand was written."""
    for output, expected in zip(outputs, exact, strict=True):
        assert output.dtype == torch.float32
        assert_accurate(output, expected)
    incoming = [0.5 + torch.rand_like(output) for output in outputs]
    found = _gradients(outputs, ours, incoming)
    for name, expected in _gradients(exact, theirs, list(map(widened, incoming))).items():
        assert found[name].dtype == ours[name].dtype
        rare_terms = rare_terms_of(name, incoming)
        assert_accurate(found[name], expected, f"gradient of {name}", rare_terms=rare_terms)
    for name, leaf in ours.items():
        assert torch.equal(widened(leaf), theirs[name]), f"{name} was written"
    return [*outputs, *found.values()]


def check_pairwise(x, y=None):
    operands = {"x": x, "y": y}
    ours, theirs = _leaves(operands, ()), _leaves(operands, (), widened)
    exact = exact_tanimoto(
        theirs["x"].unsqueeze(-2), theirs.get("y", theirs["x"]).unsqueeze(-3), -1
    )
    return _compare([foldnorm.pairwise_tanimoto(**ours)], ours, [exact], theirs)


# The similarities, as the function and options that compute each.
LOSSES = {
    "tanimoto": (foldnorm.tanimoto_loss, {}),
    "complement": (foldnorm.tanimoto_loss, {"complement": True}),
    "dice": (foldnorm.dice_loss, {}),
    "squared_dice": (foldnorm.dice_loss, {"squared": True}),
}


def our_loss(kind, input, target, **options):
    function, own_options = LOSSES[kind]
    return function(input, target, **own_options, **options)


def exact_loss(
    kind,
    input,
    target,
    *,
    activation=None,
    ignore_index=None,
    include_background=True,
    weight=None,
    batch=False,
    eps=1e-6,
    reduction="mean",
):
    p = input.double().reshape(*input.shape[:2], -1)
    p = {None: p, "sigmoid": p.sigmoid(), "softmax": p.softmax(1)}[activation]
    t = target.to(p.device).double().reshape(len(p), -1, p.shape[2])
    counts = torch.ones_like(t) if ignore_index is None else t != ignore_index
    if target.shape != input.shape:
        t = (t == torch.arange(p.shape[1], device=p.device)[:, None]).double()

    def total(terms):
        return (terms * counts).sum((0, 2) if batch else 2)

    def similarity(p, t):
        if kind in ("dice", "squared_dice"):
            power = 1 if kind == "dice" else 2
            return (2 * total(p * t) + eps) / (total(p**power) + total(t**power) + eps)
        return (total(p * t) + eps) / (total(p * p) + total(t * t) - total(p * t) + eps)

    loss = 1 - similarity(p, t)
    if kind == "complement":
        loss = (loss + 1 - similarity(1 - p, 1 - t)) / 2
    loss = loss[..., 0 if include_background else 1 :]
    if weight is not None:
        loss = loss * torch.as_tensor(weight, dtype=p.dtype, device=p.device)[-loss.shape[-1] :]
    return {"mean": loss.mean(), "sum": loss.sum(), "none": loss}[reduction]


def check_loss(kind, input, target, *, frozen=(), **options):
    operands = {"input": input, "target": target if target.is_floating_point() else None}
    ours, theirs = _leaves(operands, frozen), _leaves(operands, frozen, widened)
    loss = our_loss(kind, **({"target": target} | ours), **options)
    exact = exact_loss(kind, **({"target": target} | theirs), **options)

    def through_activation(name, incoming):
        """Where p is near 1, the activation's derivative is a difference of two such terms."""
        if name != "input" or not (activation := options.get("activation")):
            return 0.0
        logits = theirs["input"].detach()
        p = (logits.sigmoid() if activation == "sigmoid" else logits.softmax(1)).requires_grad_()
        of_p = exact_loss(kind, p, target.detach(), **(options | {"activation": None}))
        return p * torch.autograd.grad(of_p, p, widened(incoming[0]))[0]

    return _compare([loss], ours, [exact], theirs, through_activation)


def logits_and_labels(shape, dtype, device):
    """Logits that lean toward their labels."""
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    logits = torch.randn(shape, device=device) + 1.5 * one_hot(labels, shape[1])
    return logits.to(dtype).contiguous(), labels


def one_hot(labels, classes):
    return torch.nn.functional.one_hot(labels, classes).movedim(-1, 1)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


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
