"""What the stored files are made from. Pickles name these classes, so they stay as they are."""

import torch

import foldnorm
from foldnorm import nn

EVO_NORMS = ["B0", "B1", "B2", "S0", "S0a", "S1", "S1a", "S2", "S2a"]


class OwnRMSNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))
        self.eps = 1e-6

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


class EveryOperator(torch.nn.Module):
    """Of two tensors of shape (N, 8, H, 8)."""

    def __init__(self):
        super().__init__()
        self.patched = torch.nn.ModuleList(
            [torch.nn.LayerNorm(8), torch.nn.RMSNorm(8), torch.nn.GroupNorm(2, 8), OwnRMSNorm()]
        )
        self.norms = torch.nn.ModuleList(
            [
                *(make(8) for make in (nn.LayerNorm, nn.RMSNorm, nn.LayerNorm2d, nn.RMSNorm2d)),
                *(nn.GroupNorm(2, 8, activation=name) for name in (None, "relu", "silu", "gelu")),
                *(
                    getattr(nn, f"EvoNorm2d{name}")(8, **{"groups": 2} if "S" in name else {})
                    for name in EVO_NORMS
                ),
            ]
        )
        self.pairs = torch.nn.ModuleList(
            [
                nn.Tanimoto(),
                nn.Tanimoto(dim=1, exact=True),
                nn.TanimotoLoss(activation="sigmoid", weight=torch.arange(8.0), complement=True),
                nn.DiceLoss(activation="softmax", squared=True, batch=True, reduction="sum"),
            ]
        )
        self.of_labels = nn.DiceLoss(activation="softmax", ignore_index=1, reduction="none")
        assert len(foldnorm.patch(self.patched).patched) == len(self.patched)

    def forward(self, x, y):
        weight, bias = self.norms[0].weight, self.norms[0].bias
        return [
            *(norm(x) for norm in [*self.patched, *self.norms]),
            *(pair(x, y) for pair in self.pairs),
            self.of_labels(x, (3 * y[:, 0]).long()),
            *foldnorm.add_layer_norm(x, y, 8, weight, bias),
            *foldnorm.add_rms_norm(x, y, 8, weight, weight_offset=1.0),
            *foldnorm.tanimoto_sums(x, y, -1),
            foldnorm.pairwise_tanimoto(x, y),
        ]


class OwnBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8)

    def forward(self, x):
        return (self.norm(self.convolution(x)) + x).relu()


class WithNeighbours(EveryOperator):
    def __init__(self):
        super().__init__()
        self.fused = foldnorm.fuse(OwnBlock())
        self.norms.append(nn.BatchNorm2d(8, activation="relu"))
        self.norms.append(nn.InstanceNorm2d(8, affine=True, activation=torch.nn.LeakyReLU(0.2)))
        self.pairs.append(nn.DiceCELoss(activation="sigmoid", class_weight=torch.arange(1.0, 9)))

    def forward(self, x, y):
        weight, side, tables = self.norms[0].weight, y[:, :1, :1], y[0, :2, 0]
        sides = {"input_bias": y[:, :, 0, 0], "scale": y[:, :, 0, 1], "shift": weight}
        return [
            *super().forward(x, y),
            self.fused(x),
            foldnorm.layer_norm(x, 8, weight, activation="gelu"),
            *foldnorm.add_layer_norm(x, y, 8, gate=side, scale=side, shift=weight),
            foldnorm.gated_rms_norm(x, y, 8, weight),
            foldnorm.rotary_rms_norm(x, weight, tables, 1 - tables, interleaved=True),
            foldnorm.group_norm(x, 2, weight, activation="silu", residual=y, **sides),
            foldnorm.normalize(x),
            *foldnorm.overlap_sums(x, y, activation="softmax"),
        ]


MODELS = {"format-1": EveryOperator, "format-2": WithNeighbours}


def results_of(model, x, y):
    """Its outputs, and the gradient of x."""
    x = x.clone().requires_grad_()
    outputs = model(x, y)
    (gradient,) = torch.autograd.grad(sum(each.sin().sum() for each in outputs), x)
    return [each.detach() for each in (*outputs, gradient)]
