"""The losses in float64."""

import torch
from torch.nn import functional

import foldnorm

from common.oracle import (
    assert_accurate,
    compare_with_exact,
    leaves_of,
    widened,
)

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

    above, below = eps if isinstance(eps, tuple) else (eps, eps)

    def total(terms):
        return (terms * counts).sum((0, 2) if batch else 2)

    def similarity(p, t):
        if kind in ("dice", "squared_dice"):
            power = 1 if kind == "dice" else 2
            return (2 * total(p * t) + above) / (total(p**power) + total(t**power) + below)
        return (total(p * t) + above) / (total(p * p) + total(t * t) - total(p * t) + below)

    loss = 1 - similarity(p, t)
    if kind == "complement":
        loss = (loss + 1 - similarity(1 - p, 1 - t)) / 2
    loss = loss[..., 0 if include_background else 1 :]
    if weight is not None:
        loss = loss * torch.as_tensor(weight, dtype=p.dtype, device=p.device)[-loss.shape[-1] :]
    return {"mean": loss.mean(), "sum": loss.sum(), "none": loss}[reduction]


def check_loss(kind, input, target, *, frozen=(), **options):
    operands = {"input": input, "target": target if target.is_floating_point() else None}
    ours, theirs = leaves_of(operands, frozen), leaves_of(operands, frozen, widened)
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

    return compare_with_exact([loss], ours, [exact], theirs, through_activation)


def exact_dice_ce(
    input,
    target,
    *,
    dice_weight=1,
    ce_weight=1,
    class_weight=None,
    activation="softmax",
    squared=False,
    eps=1e-5,
    **options,
):
    """A target with the input's shape is ignored at whole positions, or not at all."""
    classes, is_dense = input.shape[1], target.shape == input.shape
    rows = input.movedim(1, -1).reshape(-1, classes)
    t = (
        target.to(rows.device)
        .reshape(len(input), -1, *input.shape[2:])
        .movedim(1, -1)
        .reshape(len(rows), -1)
    )
    counts = t[:, 0].double() != options.get("ignore_index", torch.nan)
    kept, t = rows[counts], t[counts].double() if is_dense else t[counts, 0].long()
    weight = None if class_weight is None else class_weight.to(rows)
    if activation == "softmax":
        entropy = functional.cross_entropy(kept, t, weight)
    else:
        t = t if is_dense else one_hot(t, classes).double()
        entropy = functional.binary_cross_entropy_with_logits(kept, t, pos_weight=weight)
    finite = input.where(counts.view(len(input), 1, *input.shape[2:]), 0)
    dice = exact_loss(
        "squared_dice" if squared else "dice",
        finite,
        target,
        activation=activation,
        eps=eps,
        **options,
    )
    return dice_weight * dice + ce_weight * entropy


def check_dice_ce(input, target, **options):
    ours, theirs = input.detach().requires_grad_(), widened(input).requires_grad_()
    loss, exact = (
        foldnorm.dice_ce_loss(ours, target, **options),
        exact_dice_ce(theirs, target, **options),
    )
    assert loss.dtype == torch.float32
    assert_accurate(loss, exact)
    scale = input[:, 0].numel()  # as a loss scale keeps 16-bit gradients from underflowing
    (found,), (expected,) = (
        torch.autograd.grad(a * scale, b) for a, b in ((loss, ours), (exact, theirs))
    )
    assert_accurate(found, expected, "gradient")


def logits_and_labels(shape, dtype, device):
    """Logits that lean toward their labels."""
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    logits = torch.randn(shape, device=device) + 1.5 * one_hot(labels, shape[1])
    return logits.to(dtype).contiguous(), labels


def one_hot(labels, classes):
    return torch.nn.functional.one_hot(labels, classes).movedim(-1, 1)
