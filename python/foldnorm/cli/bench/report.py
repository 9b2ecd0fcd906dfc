"""Results as a table and as JSON."""

import math
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from foldnorm.cli.bench.measure import Result


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its heading."""
    alignment = ["left", *["right"] * (len(rows[0]) - 1)]
    return tabulate(rows, "firstrow", "pipe", colalign=alignment, disable_numparse=True)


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
    for peer in peers:
        row[peer] = figure(times.get(peer)) or ("failed" if peer in result.failures else "")
    if peers:
        best = min((times[peer] for peer in peers if peer in times), default=None)
        row["best peer / ours"] = f"{best / ours:.2f}" if best and ours else ""
    return row


def worst_ratio(result: Result) -> float:
    """Of foldnorm's time to the floor's, and 0 without one."""
    return max(
        times.get("foldnorm", math.inf) / times["floor"] if "floor" in times else 0
        for times in result.microseconds.values()
    )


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
    return {
        "case": str(result.case),
        "microseconds": result.microseconds,
        "failures": result.failures,
    }
