"""The image norms in float64, and the check that holds a module to them."""

import torch

import foldnorm

from common.oracle import GATES, SLOPED_GATES, assert_accurate, channels_last, terms_like, widened

EVO_NORMS = ["S0", "S0a", "S1", "S1a", "S2", "S2a", "B0", "B1", "B2"]
# One of each family of kernels, and then every other formula.
FAMILIES = ["gn silu", "S0", "B0", "layer"]
FORMULAS = [
    *FAMILIES,
    "gn",
    "gn relu",
    "gn gelu",
    "gn leaky_relu",
    "S1 relu",
    "S1 gelu",
    "S2",
    "S0a plain",
]
FORMULAS += ["S0 plain", "B1", "B2", "B0 eval", "B1 eval", "rms"]


def make_module(formula, channels, groups, dtype, device, **options):
    """`formula` is a module's kind, perhaps with its gate, "plain" for none, or "eval"."""
    kind, _, detail = formula.partition(" ")
    options |= {"dtype": dtype, "device": device}
    if kind == "gn":
        module = foldnorm.nn.GroupNorm(groups, channels, activation=detail or None, **options)
    elif kind in ("layer", "rms"):
        make = foldnorm.nn.LayerNorm2d if kind == "layer" else foldnorm.nn.RMSNorm2d
        module = make(channels, **options)
    else:
        options |= {
            "apply_act": detail != "plain",
            "act_layer": detail if detail in GATES else None,
        }
        module = getattr(foldnorm.nn, f"EvoNorm2d{kind}")(channels, groups=groups, **options)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_()
        for buffer in module.buffers():
            buffer.uniform_(0.5, 2)
    return module.train(detail != "eval")


def make_image(shape, dtype, device, last=False):
    """Its channels and samples differ in mean and spread."""
    each = (*shape[:2], *[1] * (len(shape) - 2))
    x = torch.randn(shape) * (0.5 + torch.rand(each)) + 0.5 * torch.randn(each)
    return (channels_last(x) if last else x).to(device, dtype)


def exact_image_norm(formula, module, x, state):
    """The output, and each element's distance from a kink. `state` is updated as the module's."""
    kind, _, detail = formula.partition(" ")
    values = x.reshape(*x.shape[:2], -1)
    weight, bias, v = (
        state[name][:, None] if name in state else default
        for name, default in (("weight", 1), ("bias", 0), ("v", 1))
    )

    def mean(terms):
        if kind in ("layer", "rms"):
            return terms.mean(1, keepdim=True)
        groups = getattr(module, "num_groups", getattr(module, "groups", x.shape[1]))
        means = terms.reshape(len(x), groups, -1).mean(2, keepdim=True)
        return means.repeat_interleave(x.shape[1] // groups, 1)

    is_centered = kind not in ("rms", "S2", "S2a", "B1", "B2")
    centered = values - mean(values) if is_centered else values
    spread = (mean(centered**2) + module.eps).sqrt()
    margin = torch.ones_like(values)
    if kind in ("gn", "layer", "rms"):
        inner = centered / spread * weight + bias
        output = SLOPED_GATES[detail or None](inner)
        margin = inner if detail.endswith("relu") else margin
    elif detail == "plain":
        output = (values / spread if kind.endswith("a") else values) * weight + bias
    elif kind.startswith("S"):
        gated = GATES[detail](values) if detail else values * (v * values).sigmoid()
        output = gated / spread * weight + bias
    else:
        variance = state["running_var"][:, None]
        if module.training:
            variance = values.var((0, 2), correction=0, keepdim=True)
            if values[:, 0].numel() > 1:
                state["running_var"].lerp_(values.detach().var((0, 2)), module.momentum)
        left = (variance + module.eps).sqrt()
        right = {"B0": v * values + spread, "B1": (values + 1) * spread, "B2": spread - values}[
            kind
        ]
        output = values / left.maximum(right) * weight + bias
        margin = left - right
    return output.reshape(x.shape), margin.detach().abs().reshape(x.shape)


def check_module(formula, module, x, *, arrange=None, frozen=()):
    """Checks the output, its layout, all gradients and buffers, and that no operand was written.

    `arrange` lays out the incoming gradient, which otherwise lies like the output.
    """
    ours = {"x": x.detach(), **dict(module.named_parameters())}
    state = {name: widened(t) for name, t in (ours | dict(module.named_buffers())).items()}
    for name, leaf in ours.items():
        leaf.requires_grad_(name not in frozen)
        state[name].requires_grad_()
    output = module(ours["x"])
    exact, margin = exact_image_norm(formula, module, state["x"], state)
    assert output.dtype == x.dtype
    last = x.dim() > 3 and not x.is_contiguous() and x.stride(1) == 1 and x.stride(0) > 0
    assert (output.movedim(1, -1) if last else output).is_contiguous()
    assert_accurate(output, exact, "output")
    for name, buffer in module.named_buffers():
        assert_accurate(buffer, state[name], name)

    # At a kink, rounding chooses between two right gradients.
    incoming = torch.randn_like(output).masked_fill_((margin < 1e-4).to(x.device), 0)
    incoming = arrange(incoming) if arrange else incoming
    before = widened(incoming)
    wanted = [name for name in ours if name not in frozen]
    found = torch.autograd.grad(output, [ours[n] for n in wanted], incoming) if wanted else ()
    expected = torch.autograd.grad(exact, [state[n] for n in wanted], before) if wanted else ()
    for name, gradient, right in zip(wanted, found, expected, strict=True):
        assert gradient.dtype == ours[name].dtype
        # A parameter's gradient is a sum of terms as large as the incoming ones, which may cancel.
        assert_accurate(gradient, right, f"gradient of {name}", terms_like(before, right))
    assert torch.equal(widened(incoming), before), "the incoming gradient was written"
    for name, leaf in ours.items():
        assert torch.equal(widened(leaf), state[name]), f"{name} was written"
    return [output, *found]


def check_image(formula, shape, groups, dtype, device, last=False, **options):
    module = make_module(formula, shape[1], groups, dtype, device)
    return check_module(formula, module, make_image(shape, dtype, device, last), **options)
