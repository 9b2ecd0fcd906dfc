"""Every differentiable operator as a module of two tensors of shape (N, 8, H, 8)."""

import torch

import foldnorm
from foldnorm import nn


class Applying(torch.nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function = function
        self.inner = inner

    def forward(self, x, y):
        return self.function(self.inner, x, y)


def _of_one(make):
    return lambda: Applying(lambda m, x, y: m(x) * y, make())


def _of_two(function, make=lambda: None):
    return lambda: Applying(function, make())


def _added(function):
    def apply(m, x, y):
        output, total = function(x, y, 8, *m.parameters())
        return output * total

    return apply


def _patched(module):
    assert foldnorm.patch(module).patched
    return module


OPERATORS = {
    "LayerNorm": _of_one(lambda: nn.LayerNorm(8)),
    "RMSNorm": _of_one(lambda: nn.RMSNorm(8)),
    "patched": _of_one(lambda: _patched(torch.nn.LayerNorm(8))),
    "add_layer_norm": _of_two(_added(foldnorm.add_layer_norm), lambda: nn.LayerNorm(8)),
    "add_rms_norm": _of_two(_added(foldnorm.add_rms_norm), lambda: nn.RMSNorm(8)),
    "layer_norm with GELU": _of_two(
        lambda m, x, y: foldnorm.layer_norm(x, 8, m.weight, m.bias, activation="gelu") * y,
        lambda: nn.LayerNorm(8),
    ),
    "add_layer_norm with sides": _of_two(
        lambda m, x, y: torch.mul(
            *foldnorm.add_layer_norm(
                *(x, y, 8, m.weight, m.bias), gate=y[:, :1, :1], scale=x[:, :1, :1], shift=m.bias
            )
        ),
        lambda: nn.LayerNorm(8),
    ),
    "gated_rms_norm": _of_two(
        lambda m, x, y: foldnorm.gated_rms_norm(x, y, 8, m.weight), lambda: nn.RMSNorm(8)
    ),
    "rotary_rms_norm": _of_two(
        lambda m, x, y: (
            y
            * foldnorm.rotary_rms_norm(
                x.transpose(1, 2), m.weight, *torch.linspace(-1, 1, 8, device=x.device).chunk(2)
            ).transpose(1, 2)
        ),
        lambda: nn.RMSNorm(8),
    ),
    "LayerNorm2d": _of_one(lambda: nn.LayerNorm2d(8)),
    "RMSNorm2d": _of_one(lambda: nn.RMSNorm2d(8)),
    "GroupNorm": _of_one(lambda: nn.GroupNorm(2, 8, activation="silu")),
    "InstanceNorm": _of_one(
        lambda: nn.InstanceNorm2d(8, affine=True, activation=torch.nn.LeakyReLU(0.2))
    ),
    "GroupNorm with all neighbours": _of_two(
        lambda m, x, y: foldnorm.group_norm(
            *(x, 2, m.weight, m.bias),
            activation="silu",
            input_bias=y[:, :, 0, 0],
            scale=y[:, :, 0, 1],
            shift=m.bias,
            residual=y,
        ),
        lambda: nn.GroupNorm(2, 8),
    ),
    "BatchNorm": _of_one(lambda: nn.BatchNorm2d(8, activation="silu")),
    "BatchNorm in evaluation": _of_one(lambda: nn.BatchNorm2d(8).eval()),
    "batch_norm with a residual": _of_two(
        lambda m, x, y: foldnorm.batch_norm(
            x, m.running_mean, m.running_var, m.weight, m.bias, True, activation="relu", residual=y
        ),
        lambda: nn.BatchNorm2d(8),
    ),
    "rms_norm_2d with SiLU": _of_two(
        lambda m, x, y: foldnorm.rms_norm_2d(x, m.weight, activation="silu") * y,
        lambda: nn.RMSNorm2d(8),
    ),
    "normalize": _of_two(lambda _, x, y: foldnorm.normalize(x) * foldnorm.normalize(y, dim=-1)),
    "EvoNormS0": _of_one(lambda: nn.EvoNorm2dS0(8, 2)),
    "EvoNormS2": _of_one(lambda: nn.EvoNorm2dS2(8, 2)),
    "EvoNormS1 with Mish": _of_one(lambda: nn.EvoNorm2dS1(8, 2, act_layer="mish")),
    "EvoNormB0": _of_one(lambda: nn.EvoNorm2dB0(8)),
    "EvoNormB1 in evaluation": _of_one(lambda: nn.EvoNorm2dB1(8).eval()),
    "tanimoto": _of_two(lambda _, x, y: foldnorm.tanimoto(x, y)),
    "tanimoto of channels": _of_two(lambda _, x, y: foldnorm.tanimoto(x, y, 1, keepdim=True)),
    "tanimoto with a query": _of_two(lambda _, x, y: foldnorm.tanimoto(x, y.sum(0), -1)),
    "exact tanimoto": _of_two(lambda _, x, y: foldnorm.tanimoto(x, y, (1, 3), exact=True)),
    "tanimoto_sums": _of_two(lambda _, x, y: sum(foldnorm.tanimoto_sums(x, y, -1))),
    "pairwise_tanimoto": _of_two(lambda _, x, y: foldnorm.pairwise_tanimoto(x, y)),
    "pairwise_tanimoto of one": _of_two(lambda _, x, y: foldnorm.pairwise_tanimoto(x + y)),
    "TanimotoLoss": _of_two(
        lambda m, x, y: m(x, y.sigmoid()),
        lambda: nn.TanimotoLoss(activation="sigmoid", weight=torch.arange(8.0), batch=True),
    ),
    "DiceCELoss": _of_two(
        lambda m, x, y: m(x + y, (y.detach()[:, :1] > 0).float()),
        lambda: nn.DiceCELoss(class_weight=torch.arange(1.0, 9), eps=(0.0, 0.1), ce_weight=0.5),
    ),
    "overlap_sums": _of_two(
        lambda _, x, y: sum(foldnorm.overlap_sums(x, y.sigmoid(), activation="softmax")) / 40
    ),
    "DiceLoss": _of_two(
        lambda m, x, y: m(x + y, (y.detach()[:, 0] > 0).long()),
        lambda: nn.DiceLoss(activation="softmax", include_background=False),
    ),
}


def make_operator(name, device):
    module = OPERATORS[name]()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.uniform_(0.5, 1.5)
    return module.to(device)


def make_inputs(device, samples=3, height=5):
    return [torch.randn(samples, 8, height, 8, device=device, requires_grad=True) for _ in "xy"]


def train_step(module, inputs, forward=None):
    """The output, all gradients and the buffers afterwards."""
    output = (forward or module)(*inputs)
    gradients = torch.autograd.grad(output.sin().sum(), [*inputs, *module.parameters()])
    return [each.detach().clone() for each in (output, *gradients, *module.buffers())]
