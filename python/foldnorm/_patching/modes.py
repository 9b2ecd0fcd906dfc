"""The state of a thread that changes what PyTorch's operators do."""

import torch

DEVICES = ("cpu", "cuda")
# Whether gradients are recorded, and then the dtype of each device's autocast.
Modes = tuple[bool, torch.dtype | None, torch.dtype | None]


def current_modes() -> Modes:
    return torch.is_grad_enabled(), _autocast_dtype(DEVICES[0]), _autocast_dtype(DEVICES[1])


def _autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def set_modes(modes: Modes) -> None:
    torch.set_grad_enabled(modes[0])
    for device, dtype in zip(DEVICES, modes[1:], strict=True):
        torch.set_autocast_enabled(device, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device, dtype)
