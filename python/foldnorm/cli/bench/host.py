"""Host time: module calls on a tiny tensor, beside `torch.nn.LayerNorm`."""

from functools import partial

import torch
from torch import Tensor

import foldnorm
from foldnorm.cli import timing


def _train(module: torch.nn.Module, inputs: list[Tensor], gradient: Tensor) -> None:
    module(*inputs).backward(gradient)


def host_microseconds(device: torch.device) -> dict[str, dict[str, float]]:
    """By mode, then by module. Gradients are enabled in both modes."""
    x, y = (torch.randn(8, 64, device=device, requires_grad=True) for _ in range(2))
    image = torch.randn(2, 16, 4, 4, device=device, requires_grad=True)
    labels = image.argmax(1)
    patched = torch.nn.LayerNorm(64, device=device)
    foldnorm.patch(patched)
    subjects: dict[str, tuple[torch.nn.Module, list[Tensor]]] = {
        "torch.nn.LayerNorm": (torch.nn.LayerNorm(64, device=device), [x]),
        "foldnorm.nn.LayerNorm": (foldnorm.nn.LayerNorm(64, device=device), [x]),
        "foldnorm.nn.RMSNorm": (foldnorm.nn.RMSNorm(64, device=device), [x]),
        "foldnorm.nn.Tanimoto": (foldnorm.nn.Tanimoto(), [x, y]),
        "foldnorm.nn.GroupNorm": (foldnorm.nn.GroupNorm(4, 16, device=device), [image]),
        "foldnorm.nn.EvoNorm2dS0": (foldnorm.nn.EvoNorm2dS0(16, 4, device=device), [image]),
        "foldnorm.nn.EvoNorm2dB0": (foldnorm.nn.EvoNorm2dB0(16, device=device), [image]),
        "foldnorm.nn.LayerNorm2d": (foldnorm.nn.LayerNorm2d(16, device=device), [image]),
        "foldnorm.nn.DiceLoss": (foldnorm.nn.DiceLoss(activation="softmax"), [image, labels]),
        "a patched torch.nn.LayerNorm": (patched, [x]),
    }
    calls: dict[str, list[timing.Call]] = {"forward": [], "train": []}
    for module, inputs in subjects.values():
        calls["forward"].append(partial(module, *inputs))
        calls["train"].append(partial(_train, module, inputs, torch.randn_like(module(*inputs))))
    return {
        mode: dict(zip(subjects, timing.wall_microseconds(each, device, 0.5), strict=True))
        for mode, each in calls.items()
    }
