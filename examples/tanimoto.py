"""Tanimoto similarity of each sample. Run it with `foldnorm compare examples/tanimoto.py`."""

import torch
from torch import Tensor

import foldnorm


class Model(torch.nn.Module):
    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        dims = tuple(range(1, x.dim()))
        dot = (x * y).sum(dims)
        return (dot + self.eps) / ((x * x).sum(dims) + (y * y).sum(dims) - dot + self.eps)


class ModelNew(torch.nn.Module):
    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.similarity = foldnorm.nn.Tanimoto(eps)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        similarity: Tensor = self.similarity(x, y)
        return similarity


def get_inputs() -> list[Tensor]:
    return [torch.randn(32, 64, 56, 56), torch.randn(32, 64, 56, 56)]


def get_init_inputs() -> list[float]:
    return []
