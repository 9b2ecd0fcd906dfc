"""Times Dice with cross entropy on the GPU, forward and backward, beside MONAI's and nnU-Net's."""

import importlib
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor

import foldnorm
from foldnorm.cli import timing

Loss = Callable[[Tensor, Tensor], Tensor]
# The last is the smallest map of a deep supervision.
SHAPES = [(2, 14, 128, 128, 128), (2, 3, 128, 128, 128), (2, 105, 32, 32, 32), (2, 14, 8, 8, 8)]


def _losses() -> dict[str, Loss]:
    monai = importlib.import_module("monai.losses")
    nnunet = importlib.import_module("nnunetv2.training.loss.compound_losses")
    dice = {"smooth": 1e-5, "ddp": False}
    theirs = nnunet.DC_and_CE_loss(dice, {}, dice_class=nnunet.MemoryEfficientSoftDiceLoss)
    return {
        "foldnorm": foldnorm.nn.DiceCELoss(),
        "MONAI": monai.DiceCELoss(to_onehot_y=True, softmax=True),
        "nnU-Net": theirs,
        "nnU-Net, compiled": torch.compile(theirs, dynamic=False),
    }


def _step(loss: Loss, logits: Tensor, labels: Tensor) -> None:
    with torch.autocast("cuda"):
        value = loss(logits, labels)
    torch.autograd.grad(value, logits)


def _peak_mib(step: Callable[[], None]) -> float:
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20


def main() -> None:
    device, losses, rows = torch.device("cuda"), _losses(), []
    timing.warm_up(device)
    for shape in SHAPES:
        logits = torch.randn(shape, device=device, dtype=torch.float16, requires_grad=True)
        labels = torch.randint(shape[1], (shape[0], 1, *shape[2:]), device=device).float()
        steps = [partial(_step, loss, logits, labels) for loss in losses.values()]
        peaks, times = [*map(_peak_mib, steps)], timing.wall_microseconds(steps, device)
        cells = [f"{time:.0f} ({peak:.0f})" for time, peak in zip(times, peaks, strict=True)]
        rows.append(["x".join(map(str, shape)), *cells])
    print(f"On {torch.cuda.get_device_name()}, wall µs (peak MiB):")
    print(tabulate(rows, ["float16 logits", *losses], "pipe"))


if __name__ == "__main__":
    main()
