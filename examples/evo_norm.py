"""EvoNorm S0 in one line. Run it with `foldnorm compare examples/evo_norm.py`."""

import torch
from torch import Tensor

import foldnorm


class Model(torch.nn.Module):
    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight = torch.nn.Parameter(torch.randn(channels))
        self.bias = torch.nn.Parameter(torch.randn(channels))
        self.v = torch.nn.Parameter(torch.randn(channels))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, v = (each[:, None, None] for each in (self.weight, self.bias, self.v))
        gated = (x * torch.sigmoid(v * x)).reshape(len(x), self.groups, -1)
        variance = x.reshape(gated.shape).var(2, correction=0, keepdim=True)
        return (gated / torch.sqrt(variance + 1e-5)).reshape(x.shape) * weight + bias


class ModelNew(foldnorm.nn.EvoNorm2dS0):
    pass


def get_inputs() -> list[Tensor]:
    return [torch.randn(32, 64, 56, 56)]


def get_init_inputs() -> list[int]:
    return [64, 32]
