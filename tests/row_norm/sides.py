"""The row norms with sides in float64, and the check that holds them to it."""

import torch

import foldnorm

from common.oracle import EPS, GATES, assert_accurate, terms_like, widened

# Each takes the operands by name, and then its options.
FORMS = {
    "layer": lambda x, **rest: foldnorm.layer_norm(x, x.shape[-1], eps=EPS, **rest),
    "rms": lambda x, **rest: foldnorm.rms_norm(x, x.shape[-1], eps=EPS, **rest),
    "add layer": lambda x, residual, **rest: foldnorm.add_layer_norm(
        x, residual, x.shape[-1], eps=EPS, **rest
    ),
    "add rms": lambda x, residual, **rest: foldnorm.add_rms_norm(
        x, residual, x.shape[-1], eps=EPS, **rest
    ),
    "gated": lambda x, gate, **rest: foldnorm.gated_rms_norm(x, gate, x.shape[-1], eps=EPS, **rest),
    "rotary": lambda x, weight=None, **rest: foldnorm.rotary_rms_norm(x, weight, eps=EPS, **rest),
}


def rotated(values, cos, sin, interleaved):
    columns = torch.arange(cos.shape[-1], device=values.device)
    distance = 1 if interleaved else len(columns) // 2
    signs = columns // distance % 2 * 2 - 1
    first = values[..., columns] * cos + values[..., columns - signs * distance] * signs * sin
    return torch.cat([first, values[..., len(columns) :]], -1)


def exact_results(form, given, options, rounded_sum):
    """The results, and what the activation got."""
    x, results = given["x"], []
    if form.startswith("add"):
        total = given["residual"] + given.get("gate", 1) * x
        x, results = total + (rounded_sum - total).detach(), [total]
    if form == "gated":
        opening = torch.sigmoid(given["gate"])
        opening = opening * given["gate"] if options.get("activation") != "sigmoid" else opening
        is_after = options.get("norm_before_gate", True)
        x = x if is_after else x * opening
    x = x - x.mean(-1, keepdim=True) if form.endswith("layer") else x
    y = x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()
    y = y * (given["weight"] + options.get("weight_offset", 0)) if "weight" in given else y
    y = (y + given.get("bias", 0)) * (1 + given.get("scale", 0)) + given.get("shift", 0)
    if form == "gated":
        return [y * opening if is_after else y], y
    if form == "rotary":
        return [rotated(y, given["cos"], given["sin"], options.get("interleaved"))], y
    return [GATES[options.get("activation")](y), *results], y


def check_sides(form, operands, frozen=(), arrange=None, **options):
    """Checks the results, all gradients, and that no operand was written."""
    wanted = [name for name in operands if name not in (*frozen, "cos", "sin")]
    ours = {name: t.detach().requires_grad_(name in wanted) for name, t in operands.items()}
    wide = {name: widened(t).requires_grad_() for name, t in operands.items()}
    results = FORMS[form](**ours, **options)
    results = list(results) if form.startswith("add") else [results]
    exact, inner = exact_results(form, wide, options, widened(results[-1]))
    for found, right in zip(results, exact, strict=True):
        assert_accurate(found, right, rare_terms=inner)
    if not wanted:
        return results

    incoming = [torch.randn_like(each) for each in results]
    if options.get("activation") == "relu":  # at a kink, rounding chooses between two gradients
        incoming[0].masked_fill_((inner.abs() < 1e-4).to(incoming[0].device), 0)
    incoming = [*map(arrange, incoming)] if arrange else incoming
    gradients = torch.autograd.grad(results, [ours[name] for name in wanted], incoming)
    expected = torch.autograd.grad(exact, [wide[n] for n in wanted], [*map(widened, incoming)])
    for name, gradient, right in zip(wanted, gradients, expected, strict=True):
        assert (gradient.dtype, gradient.shape) == (ours[name].dtype, ours[name].shape)
        assert_accurate(gradient, right, f"gradient of {name}", terms_like(incoming[0], right))
    for name, leaf in ours.items():
        assert torch.equal(widened(leaf), wide[name]), f"{name} was written"
    return [*results, *gradients]


def random_operands(device, dtype, **shapes):
    return {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}


def usual_operands(form, shape, device, dtype, rotated=None):
    """With every operand that the form takes, and sides for each sample."""
    width, side = shape[-1], (shape[0], *[1] * (len(shape) - 2), shape[-1])
    shapes = {"x": shape, "weight": (width,)}
    if form == "gated":
        shapes["gate"] = shape
    elif form == "rotary":
        shapes["cos"] = shapes["sin"] = (shape[1], *[1] * (len(shape) - 3), rotated or width)
    else:
        shapes |= {"scale": side, "shift": side}
        shapes |= {"bias": (width,)} if form.endswith("layer") else {}
        shapes |= {"residual": shape, "gate": side} if form.startswith("add") else {}
    return random_operands(device, dtype, **shapes)
