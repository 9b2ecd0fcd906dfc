"""Results as a table, as JSON and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foldnorm.bench.cases import TARGETS
from foldnorm.bench.measure import MODES, Result
from foldnorm.bench.providers import PEERS


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for first, *others in [rows[0], rule, *rows[1:]]:
        cells = (cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True))
        lines.append(f"| {first.ljust(widths[0])} | {' | '.join(cells)} |")
    return "\n".join(lines)


def figure(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:.{2 if microseconds < 10 else 1 if microseconds < 1000 else 0}f}"


def _row(result: Result, mode: str, peers: Sequence[str]) -> dict[str, str]:
    times = result.microseconds[mode]
    ours = times.get("foldnorm")
    row = {f"{mode}, µs": str(result.case), "foldnorm": figure(ours) or "failed"}
    if "floor" in times:
        row["floor"] = figure(times["floor"])
        row["x floor"] = f"{ours / times['floor']:.3f}" if ours else ""
        row["target"] = ""
        if ours and result.case in TARGETS:
            target = TARGETS[result.case][MODES.index(mode)]
            row["target"] = f"{target} {'met' if ours <= target * times['floor'] else 'missed'}"
    for peer in peers:
        row[peer] = figure(times.get(peer)) or ("failed" if peer in result.failures else "")
    if peers:
        best = min((times[peer] for peer in peers if peer in times), default=None)
        row["best peer / ours"] = f"{best / ours:.2f}" if best and ours else ""
    return row


def tables(results: Sequence[Result], peers: Sequence[str]) -> str:
    parts = []
    for mode in results[0].microseconds:
        rows = [_row(result, mode, peers) for result in results]
        headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        parts.append(
            markdown([headings, *([row[heading] for heading in headings] for row in rows)])
        )
    failures = [
        f"{name} failed on {r.case}: {why}" for r in results for name, why in r.failures.items()
    ]
    return "\n\n".join([*parts, "\n".join(failures)]).rstrip()


def as_json(result: Result) -> dict[str, Any]:
    target = dict(zip(MODES, TARGETS[result.case], strict=True)) if result.case in TARGETS else None
    return {
        "case": str(result.case),
        "microseconds": result.microseconds,
        "target": target,
        "failures": result.failures,
    }


def plot(results: Sequence[Result], sweep: str, title: str, path: Path) -> None:
    """Each provider's ratio to the floor along a sweep of "widths" or "rows"."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    modes = list(results[0].microseconds)
    drawing = Figure(figsize=(10, 3.6 * len(modes)), layout="constrained")
    drawing.suptitle(title)
    for mode, axes in zip(modes, drawing.subplots(len(modes), squeeze=False)[:, 0], strict=True):
        for colour, name in enumerate(("foldnorm", *PEERS)):
            points = [
                (
                    result.case.width if sweep == "widths" else result.case.shape[0],
                    times[name] / times["floor"],
                )
                for result in results
                if name in (times := result.microseconds[mode])
            ]
            if points:
                own = name == "foldnorm"
                axes.plot(
                    *zip(*points, strict=True),
                    ".-",
                    label=name,
                    color=f"C{colour}",
                    linewidth=2 if own else 0.8,
                    zorder=3 if own else 2,
                )
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        ticks = (1, 1.25, 1.5, 2, 3, 4, 6, 10)
        axes.set_yticks(ticks, [str(tick) for tick in ticks])
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set(
            ylim=(0.9, 10),
            xlabel=sweep.removesuffix("s") if sweep == "widths" else sweep,
            ylabel=f"{mode}: time / floor",
        )
        axes.grid(alpha=0.3)
        axes.legend(loc="upper right", ncols=5)
    drawing.savefig(path, dpi=110)
