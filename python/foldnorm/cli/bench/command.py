"""The options of `foldnorm bench`."""

import argparse
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

import torch

from foldnorm import _binding
from foldnorm.cli import timing, writing
from foldnorm.cli.bench import host, providers, report, runner, suites
from foldnorm.cli.bench.cases import Case
from foldnorm.cli.bench.measure import MODES, Result
from foldnorm.cli.errors import UsageError

_MEMORY_OF_JOB = 6 << 30  # on the card, while it checks the largest standard case


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "filters",
        nargs="*",
        metavar="FILTER",
        help="keep the cases whose name contains any of these",
    )
    add("--list", action="store_true", help="print the cases and stop")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--mode", choices=MODES, help="only this one (default: both)")
    add(
        "--peers",
        help=f"'none', or some of {','.join(providers.PEERS)} "
        "(default: all that are installed; on the CPU, eager)",
    )
    add("--jobs", type=_positive, help="processes that compile the peers side by side")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw a sweep as .png, .svg or .pdf; needs matplotlib",
    )
    add("--force", action="store_true", help="let --json and --plot replace a file")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead(
        "--case",
        action="append",
        help="a case of your own, like 'ln 4096x768 bfloat16'; may be repeated",
    )
    instead(
        "--sweep",
        choices=("widths", "rows", "models", "random"),
        help="many widths at one total size, many row counts at one width, models' image norms, "
        "or random cases, which are listed with the furthest from the floor first",
    )
    instead(
        "--host", action="store_true", help="the host's time for a module call on a tiny tensor"
    )
    add = parser.add_argument_group("sweeps").add_argument
    add("--operator", default="ln", help="(default: %(default)s)")
    add("--dtype", default="bfloat16", help="(default: %(default)s)")
    add("--elements", type=_positive, default=1 << 26, help="the total size (default: %(default)s)")
    add("--width", type=_positive, default=4096, help="of a sweep over rows (default: %(default)s)")
    add("--count", type=_positive, default=200, help="of random cases (default: %(default)s)")
    add("--seed", type=int, default=0, help="of random cases (default: %(default)s)")


def _choose_cases(options: argparse.Namespace, device: torch.device) -> list[Case]:
    if options.case:
        known = [Case.parse(text) for text in options.case]
    elif options.sweep == "widths":
        known = suites.width_sweep(options.operator, options.dtype, options.elements)
    elif options.sweep == "rows":
        known = suites.row_sweep(options.operator, options.dtype, options.elements, options.width)
    elif options.sweep == "models":
        known = suites.model_sweep()
    elif options.sweep == "random":
        known = suites.random_sweep(options.count, options.seed)
    else:
        known = suites.GPU_CASES if device.type == "cuda" else suites.CPU_CASES
    chosen = [case for case in known if any(part in str(case) for part in options.filters or [""])]
    if not chosen:
        raise UsageError(
            f"no case contains {' or '.join(map(repr, options.filters))}; --list shows them"
        )
    return chosen


def _choose_peers(text: str | None, device: torch.device) -> list[str]:
    if text is None:
        return (
            list(filter(providers.is_installed, providers.PEERS))
            if device.type == "cuda"
            else ["eager"]
        )
    peers = [] if text == "none" else list(dict.fromkeys(text.split(",")))
    for peer in peers:
        if peer not in providers.PEERS:
            raise UsageError(f"'{peer}' is no peer; there are {', '.join(providers.PEERS)}")
        if not providers.is_installed(peer):
            raise UsageError(f"the peer '{peer}' is not installed")
    return peers


def _choose_jobs(peers: list[str], device: torch.device) -> int:
    if device.type != "cuda" or set(peers) <= {"eager"}:
        return 1
    return max(1, min(os.cpu_count() or 1, torch.cuda.mem_get_info(device)[0] // _MEMORY_OF_JOB))


def _check_outputs(options: argparse.Namespace, device: torch.device) -> None:
    """Before the measurements, which may take minutes."""
    for path in filter(None, (options.json, options.plot)):
        writing.check_file(path, options.force)
    if options.json and options.plot and options.json.resolve() == options.plot.resolve():
        raise UsageError(f"--json and --plot both name {options.json}")
    if options.plot:
        if options.sweep not in ("widths", "rows") or device.type != "cuda":
            raise UsageError(
                "--plot draws ratios to a GPU's floor along widths or rows, so it needs --sweep "
                "with one of those, and a GPU"
            )
        if options.plot.suffix not in (".png", ".svg", ".pdf"):
            raise UsageError(f"--plot is {options.plot}, but must end in .png, .svg or .pdf")
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("--plot needs matplotlib: pip install matplotlib")


def run(options: argparse.Namespace) -> int:
    device = timing.choose_device(options.device)
    chosen = _choose_cases(options, device)
    if options.list:
        print(*chosen, sep="\n")
        return 0
    peers = _choose_peers(options.peers, device)
    _check_outputs(options, device)
    _binding.load()
    try:
        if options.host:
            _bench_host(options, device)
            return 0
        return _bench_cases(options, chosen, peers, device)
    except KeyboardInterrupt as error:
        raise UsageError("interrupted") from error


def _bench_host(options: argparse.Namespace, device: torch.device) -> None:
    times = host.host_microseconds(device)
    rows = [
        [name, *(report.figure(times[mode][name]) for mode in times)] for name in times["forward"]
    ]
    try:
        _print_table(report.markdown([["wall time, µs", *times], *rows]), device)
    finally:
        if options.json:
            writing.write_file(options.json, _json(device, host_microseconds=times), options.force)


def _bench_cases(
    options: argparse.Namespace, cases: list[Case], peers: list[str], device: torch.device
) -> int:
    modes = [options.mode] if options.mode else MODES
    jobs = options.jobs or _choose_jobs(peers, device)
    results = []
    try:
        for result in runner.measure_all(cases, ["foldnorm", *peers], modes, device, jobs):
            results.append(result)
    except (KeyboardInterrupt, RuntimeError) as error:
        stop = f"stopped after {len(results)} of {len(cases)} cases: {error!r}"
        # What was measured is still reported, but a part of a run never takes a file's place.
        for name in ("json", "plot"):
            if (path := getattr(options, name)) and path.is_file():
                setattr(options, name, None)
                stop += f"; {path} is unchanged"
        if results:
            _report(results, options, peers, device)
        raise UsageError(stop) from error
    _report(results, options, peers, device)
    return int(any("foldnorm" in result.failures for result in results))


def _report(
    results: list[Result], options: argparse.Namespace, peers: list[str], device: torch.device
) -> None:
    if options.sweep == "random":
        results.sort(key=report.worst_ratio, reverse=True)
    try:
        _print_table(report.tables(results, peers), device)
    finally:  # a closed pipe should not cost minutes of measurements
        if options.json:
            content = _json(device, results=[report.as_json(result) for result in results])
            writing.write_file(options.json, content, options.force)
        if options.plot:
            writing.write_file(options.plot, _plot(results, options, device), options.force)


def _print_table(table: str, device: torch.device) -> None:
    print(f"On {timing.describe_device(device)}, PyTorch {torch.__version__}", table, sep="\n\n")


def _json(device: torch.device, **measured: Any) -> bytes:
    record = {"device": timing.describe_device(device), "torch": torch.__version__, **measured}
    return f"{json.dumps(record, indent=1)}\n".encode()


def _plot(results: list[Result], options: argparse.Namespace, device: torch.device) -> bytes:
    from foldnorm.cli.bench import plot  # matplotlib is optional

    by_widths = options.sweep == "widths"
    fixed = f"{options.elements:,} elements" if by_widths else f"width {options.width}"
    title = f"{options.operator}, {options.dtype}, {fixed}, on {timing.describe_device(device)}"
    return plot.draw(results, options.sweep, title, options.plot.suffix.removeprefix("."))
