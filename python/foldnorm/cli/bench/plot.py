"""Each provider's ratio to the floor along a sweep. Needs matplotlib."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from foldnorm.cli.bench.measure import Result
from foldnorm.cli.bench.providers import PEERS

_TICKS = (1, 1.25, 1.5, 2, 3, 4, 6, 10)


def _is_ragged(result: Result) -> bool:
    return result.case.width * result.case.dtype.itemsize % 16 != 0


def _draw_panel(axes: Axes, results: Sequence[Result], sweep: str, mode: str) -> None:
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
                linewidth=2.2 if own else 0.9,
                zorder=3 if own else 2,
            )
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set_yticks(_TICKS, [str(tick) for tick in _TICKS])
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(
        ylim=(0.9, _TICKS[-1]),
        xlabel="width" if sweep == "widths" else "rows",
        ylabel=f"{mode}: time / floor",
    )
    axes.grid(alpha=0.3)


def draw(results: Sequence[Result], sweep: str, title: str, file_format: str) -> bytes:
    """`sweep` is "widths" or "rows". Ragged widths would hide their neighbours, so stand apart."""
    modes = list(results[0].microseconds)
    kinds = sorted({_is_ragged(result) for result in results})
    figure = Figure(figsize=(5 + 3 * len(kinds), 3.6 * len(modes)), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(modes), len(kinds), squeeze=False, sharex=True)
    for row, mode in zip(panels, modes, strict=True):
        for axes, ragged in zip(row, kinds, strict=True):
            _draw_panel(axes, [r for r in results if _is_ragged(r) == ragged], sweep, mode)
            if len(kinds) > 1:
                axes.set_title("other widths" if ragged else "multiples of 16 bytes", size="medium")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    file = io.BytesIO()
    figure.savefig(file, format=file_format, dpi=100)
    return file.getvalue()
