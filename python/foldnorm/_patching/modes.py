"""The state of a thread that changes what PyTorch's operators do."""

from typing import NamedTuple

import torch

_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    records_gradients: bool
    cpu_autocast: torch.dtype | None
    cuda_autocast: torch.dtype | None

    @staticmethod
    def current() -> "Modes":
        enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
        return Modes(torch.is_grad_enabled(), *(dtype(d) if enabled(d) else None for d in _DEVICES))

    def set(self) -> None:
        torch.set_grad_enabled(self.records_gradients)
        for device, dtype in zip(_DEVICES, (self.cpu_autocast, self.cuda_autocast), strict=True):
            torch.set_autocast_enabled(device, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(device, dtype)
