"""A LayerNorm sized by its first input. Run it with `foldnorm compare examples/layer_norm.py`."""

import torch
from torch import Tensor

import foldnorm


class Model(torch.nn.Module):
    def __init__(self, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.norm: torch.nn.LayerNorm | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.norm is None:
            self.norm = torch.nn.LayerNorm(x.shape[1:], self.eps, device=x.device)
        normalized: Tensor = self.norm(x)
        return normalized


class ModelNew(torch.nn.Module):
    def __init__(self, eps: float = 1e-5) -> None:
        super().__init__()
        self.norm = foldnorm.nn.LazyLayerNorm(eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        normalized: Tensor = self.norm(x)
        return normalized


def get_inputs() -> list[Tensor]:
    return [torch.randn(16, 16384)]


def get_init_inputs() -> list[float]:
    return []
