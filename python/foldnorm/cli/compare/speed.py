"""Times the two models' forward passes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from foldnorm.cli import timing
from foldnorm.cli.compare.calls import summary
from foldnorm.cli.compare.isolation import Say
from foldnorm.cli.compare.trees import copied, input_tensors


@torch.no_grad()
def report(models: list[Module], inputs: Any, device: torch.device, say: Say) -> None:
    timing.warm_up(device)
    say(_line("wall time", *_wall_times(models, inputs, device)))
    if device.type != "cuda":
        return
    try:
        times = _device_times(models, inputs, device)
    except RuntimeError as error:
        say(f"  device time  not measured: {summary(error)}")
    else:
        say(_line("device time", *times))


def _line(label: str, theirs: float, own: float) -> str:
    return (
        f"  {label:<12} PyTorch {theirs:9.1f} µs   foldnorm {own:9.1f} µs"
        f"   speed-up {theirs / own:5.1f}x"
    )


def _wall_times(models: list[Module], inputs: Any, device: torch.device) -> list[float]:
    calls = [partial(model, *copied(inputs, device)) for model in models]
    return timing.wall_microseconds(calls, device)


def _device_times(models: list[Module], inputs: Any, device: torch.device) -> list[float]:
    size = sum(each.numel() * each.itemsize for each in input_tensors(inputs).values())
    sets = [copied(inputs, device) for _ in range(timing.sets_to_outgrow_cache(size))]
    # A model that waits for the GPU cannot be captured, and a failed capture is hard to undo.
    with _refusing_synchronization():
        for model, own in zip(models, sets, strict=False):
            model(*own)
    timer = timing.GraphTimer()
    with warnings.catch_warnings():
        # A kernel on the default stream escapes the capture, and would seem to take no time.
        warnings.filterwarnings("error", "The CUDA Graph is empty")
        try:
            return [timer.microseconds([partial(model, *own) for own in sets]) for model in models]
        except UserWarning as warning:
            raise RuntimeError("a model launches nothing on the current stream") from warning


@contextmanager
def _refusing_synchronization() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
