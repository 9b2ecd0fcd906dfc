"""Times the fingerprint searches on the GPU, beside their floors and PyTorch."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor

from foldnorm import _binding
from foldnorm import fingerprints as fp
from foldnorm.cli import timing

DATABASE = 2_400_000
# An H100's mma.sync.m16n8k256 on registers alone, in pairs of 2048 bits.
MMA_PAIRS_IN_SECOND = 2.53e12


def library(count: int, bits: int = 2048) -> Tensor:
    """Like a compound database: about 60 bits set, a few of them very common, and adjacent series
    of near-duplicates, among which some are equal."""
    series = 48
    commonness = 1 / (torch.randperm(bits, device="cuda") + 3.0) ** 0.8
    commonness *= min(66, bits / 4) / commonness.sum()
    parts = []
    for _ in range(0, count, 1024 * series):
        draw = partial(torch.rand, device="cuda")
        chances = commonness * (0.5 + draw(1024, 1, 1))
        core, other = draw(1024, 1, bits) < chances, draw(1024, series, bits) < chances
        is_changed = draw(1024, series, bits) < 0.4 * draw(1024, series, 1) - 0.04
        parts.append(fp.pack(torch.where(is_changed, other, core).flatten(0, 1)))
    return torch.cat(parts)[:count]


def milliseconds(call: Callable[[], object], repeats: int = 5) -> float:
    """The median of five rounds of calls, between CUDA events. Inputs are far larger than L2."""
    call()
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / repeats)
    return float(statistics.median(times))


def _by_matmul(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    common = (a @ b.T).float()
    return common / (of_a[:, None] + of_b - common)


def _peer(a: Tensor, b: Tensor, k: int | None) -> float:
    """A compiled float16 matmul on unpacked bits, which are counted beforehand."""
    unpacked = [fp.unpack(each, 8 * each.shape[1]).half() for each in (a, b)]
    counts = [each.sum(1).float() for each in unpacked]
    scores = partial(torch.compile(_by_matmul, dynamic=False), *unpacked, *counts)
    return milliseconds(scores if k is None else lambda: scores().topk(k), 2)


def _search_floor(queries: int, targets: Tensor) -> float:
    reading = milliseconds(partial(_binding.load().move_bytes, targets, None), 20)
    return max(reading, queries * targets.numel() / 256 / MMA_PAIRS_IN_SECOND * 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="store_true", help="time PyTorch too, in the first rows")
    options = parser.parse_args()
    peer = _peer if options.peer else lambda *_: None
    torch.manual_seed(0)
    targets = library(DATABASE)
    queries = targets[torch.randperm(DATABASE, device="cuda")[:32768]]
    timing.warm_up(targets.device)
    density = fp.unpack(queries, 2048).float().mean()
    print(f"On {torch.cuda.get_device_name()}, with {density:.1%} of 2048 bits set, in ms:")
    rows: list[list[object]] = []

    def add_row(
        name: str, call: Callable[[], object], floor: float, peer: float | None = None
    ) -> None:
        took = milliseconds(call, 20 if floor < 0.5 else 5)
        rows.append([name, floor, took, took / floor, peer])

    def all_pairs(count: int, compared: bool) -> None:
        a, b = queries[:count], targets[:count]
        floor = milliseconds(partial(torch.empty(count, count, device="cuda").fill_, 1))
        other = peer(a, b, None) if compared else None
        add_row(f"all pairs, {count} x {count}", partial(fp.pairwise, a, b), floor, other)

    def top(k: int, some: Tensor, among: Tensor, note: str = "", compared: bool = False) -> None:
        name = f"top {k}, {len(some)} x {len(among) / 1e6:g} M{note}"
        other = peer(some, among, k) if compared else None
        add_row(name, partial(fp.top_k, some, among, k), _search_floor(len(some), among), other)

    all_pairs(32768, True)
    for count in (1, 1024):
        top(10, queries[:count], targets, compared=True)
    all_pairs(30001, False)
    for count in (2, 16, 128, 16384):
        top(10, queries[:count], targets)
    for k, count in ((1, 1024), (100, 1024), (1024, 1024), (1024, 1)):
        top(k, queries[:count], targets)
    some = queries[:1024]
    floor = _search_floor(len(some), targets)
    add_row("within 0.7, 1024 x 2.4 M", partial(fp.within, some, targets, 0.7), floor)
    add_row("top 1024 within 0.7", partial(fp.top_k, some, targets, 1024, threshold=0.7), floor)
    metrics: list[str | fp.Tversky] = ["dice", fp.Tversky(0.7, 0.3)]
    for metric in metrics:
        add_row(
            f"top 10, 1024 x 2.4 M, {metric}",
            partial(fp.top_k, some, targets, 10, metric=metric),
            floor,
        )
        add_row(
            f"within 0.9, 1024 x 2.4 M, {metric}",
            partial(fp.within, some, targets, 0.9, metric=metric),
            floor,
        )
    for bits, count in (
        (166, DATABASE),
        (881, DATABASE),
        (1024, DATABASE),
        (4096, 1_200_000),
        (16384, 300_000),
    ):
        others = library(count, bits)
        for sample in (others[:1], others[:: count // 1024][:1024]):
            top(10, sample, others, f", {bits} bits")
    pinned = targets.cpu().pin_memory()
    copying = milliseconds(partial(targets.copy_, pinned, non_blocking=True))
    for note, held in (("pinned", pinned), ("ordinary", targets.cpu())):
        add_row(
            f"top 10, 1024 x 2.4 M in {note} host memory",
            partial(fp.top_k, some, held, 10),
            copying,
        )
    print(
        tabulate(rows, ["case", "floor", "foldnorm", "x floor", "PyTorch"], "pipe", floatfmt=".3g")
    )


if __name__ == "__main__":
    main()
