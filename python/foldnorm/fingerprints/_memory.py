"""Refuses a result before it exhausts the device's memory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_ALWAYS_FITS = 64 << 20  # not worth the time of asking
# A container's limit, its use, and the name of the cache that it can drop: cgroup v2 and v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


class ResultTooLargeError(MemoryError, RuntimeError):
    """A search's result would not fit in memory."""


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    # Linux grants an allocation that it cannot back, and kills the process later.
    found = [float("inf")]
    with suppress(OSError, ValueError):
        found.append(1024 * _field(Path("/proc/meminfo"), "MemAvailable:"))
    for folder, limit, used, cache in _CGROUPS:
        with suppress(OSError, ValueError):
            room = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            found.append(room + _field(Path(folder, "memory.stat"), cache))
    return min(found)


@contextmanager
def room_for(what: str, size: int, device: torch.device, advice: str) -> Iterator[None]:
    """Runs the block if `size` bytes are free, and explains it if they prove not to be."""

    def refusal() -> ResultTooLargeError:
        return ResultTooLargeError(
            f"foldnorm: {what} need {size / 2**30:,.2f} GiB of memory, and {device} has "
            f"{free_bytes(device) / 2**30:,.2f} GiB free. {advice}"
        )

    if size > _ALWAYS_FITS and not device.type == "meta" and size > free_bytes(device):
        raise refusal()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise refusal() from error
