"""The two clocks: a GPU's own time from a CUDA graph, and wall time."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from foldnorm.cli.errors import UsageError

Call = Callable[[], object]


def choose_device(name: str | None) -> torch.device:
    """Makes the named device, or the GPU if there is one, the current one."""
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    return device


def find_device(name: str | None) -> torch.device:
    """The named device, or the GPU if there is one. It opens no context there."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f"the device is '{name}', but must be cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"the device is '{name}', but PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    return device


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"the CPU with {torch.get_num_threads()} threads"


def sets_to_outgrow_cache(bytes_in_set: int) -> int:
    """Sets that make 256 MiB, several times any L2. At least 4 share the cost of a replay."""
    return max(4, min(256, -(-(256 << 20) // max(bytes_in_set, 1))))


class GraphTimer:
    """Times calls by replaying one CUDA graph of them, which leaves the host's time out."""

    def __init__(self, replays: int = 15) -> None:
        self._replays = replays
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None  # keeps the pool alive for the next

    def microseconds(self, calls: Sequence[Call]) -> float:
        """The median replay over the number of calls. Every call's result stays alive."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            calls[0]()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool)
            try:
                results = [call() for call in calls]
            finally:
                graph.capture_end()
            self._last = graph
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(self._replays + 1)]  # type: ignore[no-untyped-call]
            graph.replay()
            for mark in marks:
                graph.replay()
                mark.record()
        torch.cuda.synchronize()
        del results
        return float(
            1000 * statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) / len(calls)
        )


def wall_microseconds(
    calls: Sequence[Call], device: torch.device, seconds: float = 0.3
) -> list[float]:
    """Each call's median time in an eager loop between two synchronizations.

    The calls take turns, so that a change in the machine's load falls on all alike.
    """

    def loop(call: Call, count: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize(device)
        return (time.perf_counter() - start) / count

    rounds = 9
    for call in calls:
        loop(call, 2)
    counts = [max(1, round(seconds / rounds / loop(call, 2))) for call in calls]
    times = [
        [loop(call, count) for call, count in zip(calls, counts, strict=True)]
        for _ in range(rounds)
    ]
    return [1e6 * statistics.median(column) for column in zip(*times, strict=True)]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def warm_up(device: torch.device) -> None:
    """Brings an idle card's clocks up."""
    if device.type == "cuda":
        block = torch.ones(64 << 20, device=device)
        end = time.perf_counter() + 0.2
        while time.perf_counter() < end:
            block.neg_()
            synchronize(device)
