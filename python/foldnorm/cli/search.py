"""`foldnorm search`: the nearest targets of each query in two FPS files, as TSV."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from foldnorm import fingerprints
from foldnorm.cli import timing
from foldnorm.cli.errors import UsageError
from foldnorm.fingerprints import Fps, _memory, _search

_DEFAULT_K = 10
_STEP_SECONDS = 0.5  # between two reports of progress
_STEP_ROWS = 1 << 20  # of output, which are Python objects before they are text
# What ends a row or a column for some reader, and a quote that would open a field.
_BREAKS_TABLE = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029]|^"')
# And what a spreadsheet takes for the start of a formula: = + - @, also in their wide forms.
_UNSAFE = re.compile(rf"{_BREAKS_TABLE.pattern}|^[=+\-@\uff1d\uff0b\uff0d\uff20]")

Hits = list[tuple[int, float]]  # of one query: (target, score), best first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("queries", type=Path, metavar="QUERIES", help="an FPS file, plain or gzip")
    parser.add_argument(
        "targets",
        type=Path,
        nargs="?",
        metavar="TARGETS",
        help="the same (default: the other queries)",
    )
    parser.add_argument(
        "-k",
        type=int,
        help=f"at most this many for each query (default: {_DEFAULT_K}, or all with a threshold)",
    )
    parser.add_argument("--threshold", type=float, metavar="T", help="only scores of T or more")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--allow-mixed-types", action="store_true", help="search although the #type lines differ"
    )
    parser.add_argument(
        "--allow-formulas",
        action="store_true",
        help="leave a leading =, +, - or @ in an id as it is, which a spreadsheet would run",
    )


def run(options: argparse.Namespace) -> int:
    if options.k is not None and options.k < 1:
        raise UsageError(f"-k is {options.k}, but must be 1 or more")
    if options.threshold is not None and not 0 <= options.threshold <= 1:
        raise UsageError(f"--threshold is {options.threshold}, but must be from 0 to 1")
    device = timing.choose_device(options.device)
    queries = _read(options.queries)
    targets = queries if options.targets is None else _read(options.targets)
    _check_lengths(queries, targets, options)
    if not options.allow_mixed_types:
        _check_types({options.queries: queries, options.targets or options.queries: targets})
    try:
        if queries and targets:
            _print_hits(queries, targets, device, options)
    except fingerprints.ResultTooLargeError as error:
        cause = str(error).removeprefix("foldnorm: ").partition(" Use ")[0]
        raise UsageError(f"{cause} Use a low -k, or a higher --threshold.") from error
    return 0


def _read(path: Path) -> Fps:
    try:
        with _status(f"reading {path}"):
            found = fingerprints.read_fps(path)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except fingerprints.FpsError as error:
        raise UsageError(str(error)) from error
    except MemoryError as error:
        raise UsageError(f"{path} does not fit in memory") from error
    if not found:
        _warn(f"{path} has no fingerprints")
    return found


def _check_lengths(queries: Fps, targets: Fps, options: argparse.Namespace) -> None:
    if queries.num_bits and targets.num_bits and queries.num_bits != targets.num_bits:
        same_bytes = queries.packed.shape[1] == targets.packed.shape[1]
        raise UsageError(
            f"{options.queries} has {queries.num_bits} bits and {options.targets} has "
            f"{targets.num_bits}, so they cannot be compared"
            + (". A file without a #num_bits line counts as whole bytes" if same_bytes else "")
        )


def _check_types(files: dict[Path, Fps]) -> None:
    """One file has several if it was joined from others."""
    kinds: dict[frozenset[str], str] = {}
    for path, found in files.items():
        for text in filter(str.strip, found.metadata.get("type", "").split("\n")):
            # The order of a type's parameters means nothing.
            kinds.setdefault(frozenset(text.split()), f"{text!r} in {path}")
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise UsageError(
            f"the #type is {first} and {second}, and scores between two kinds of fingerprint "
            "mean nothing. If they are one kind, add --allow-mixed-types"
        )


def _warn(message: str) -> None:
    print(f"foldnorm: warning: {message}", file=sys.stderr)


@contextmanager
def _status(text: str) -> Iterator[None]:
    """On a terminal, for as long as the block runs."""
    shown = sys.stderr.isatty()
    if shown:
        print(text, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _escaped(unsafe: re.Pattern[str], name: str) -> str:
    return unsafe.sub(lambda found: f"\\u{ord(found[0]):04x}", name)


def _print_hits(
    queries: Fps, targets: Fps, device: torch.device, options: argparse.Namespace
) -> None:
    among_themselves = targets is queries
    stays = among_themselves or targets.packed.nbytes < _memory.free_bytes(device) / 2
    searched = targets.packed.to(device) if stays else targets.packed
    escaped = partial(_escaped, _BREAKS_TABLE if options.allow_formulas else _UNSAFE)
    first, step = 0, 16
    while first < len(queries):
        started = time.perf_counter()
        with _status(f"searched {first:,} of {len(queries):,} queries"):
            some = queries.packed[first : first + step].to(device)
            found = _hits(some, searched, first if among_themselves else -1, options)
        rows = 0
        for name, hits in zip(queries.ids[first : first + step], found, strict=True):
            name = escaped(name)
            lines = (f"{name}\t{escaped(targets.ids[i])}\t{score:.7f}\n" for i, score in hits)
            sys.stdout.buffer.write("".join(lines).encode())
            rows += len(hits)
        sys.stdout.buffer.flush()
        first += step
        if time.perf_counter() - started < _STEP_SECONDS and rows < _STEP_ROWS:
            step *= 2


def _hits(
    queries: Tensor, targets: Tensor, first_own: int, options: argparse.Namespace
) -> Iterator[Hits]:
    if options.k is None and options.threshold is not None:
        found = _search.matches(queries, targets, options.threshold, 0.0, first_own)
        indices, scores = found.indices.cpu(), found.scores.cpu()
        parts = (slice(*ends) for ends in pairwise(found.offsets.tolist()))
        return (sorted(_listed(indices[p], scores[p]), key=lambda hit: -hit[1]) for p in parts)
    best = _search.nearest(queries, targets, options.k or _DEFAULT_K, 0.0, first_own)
    listed = map(_listed, best.indices.cpu(), best.scores.cpu())
    if options.threshold is None:
        return listed
    return (
        [hit for hit in hits if _reaches(query, targets, hit, options.threshold)]
        for query, hits in zip(queries.cpu(), listed, strict=True)
    )


def _listed(indices: Tensor, scores: Tensor) -> Hits:
    return list(zip(indices.tolist(), scores.tolist(), strict=True))


def _reaches(query: Tensor, targets: Tensor, hit: tuple[int, float], threshold: float) -> bool:
    index, score = hit
    if abs(score - threshold) > 2**-24:  # more than rounding to float32 explains
        return score > threshold
    a, b = (int.from_bytes(bytes(row.tolist())) for row in (query, targets[index]))
    return (a & b).bit_count() / max((a | b).bit_count(), 1) >= threshold
