"""Draws the tables of docs/benchmarks.md as bars, into docs/plots. It needs matplotlib."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
Row = dict[str, str]
Series = dict[str, Callable[[Row], float]]


def table_under(heading: str) -> list[Row]:
    section = (DOCS / "benchmarks.md").read_text().partition(f"## {heading}\n")[2]
    table = next(part for part in section.split("\n\n") if part.startswith("|"))
    lines = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    return [dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]]


def draw(name: str, rows: Sequence[Row], panels: dict[str, Series], most: float) -> None:
    """Bars that are longer than `most` are cut off there."""
    figure = Figure(figsize=(11, 1.2 + 0.36 * len(rows)), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (label, series) in zip(all_axes, panels.items(), strict=True):
        height = 0.8 / len(series)
        for index, (title, value) in enumerate(series.items()):
            places = [i + (index + 0.5) * height - 0.4 for i in range(len(rows))]
            axes.barh(places, [value(row) for row in rows], height, label=title)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlabel=label, xlim=(0, most), ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), [next(iter(row.values())) for row in rows])
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(DOCS / f"plots/{name}.png", dpi=80)


def speed_up(column: str) -> Callable[[Row], float]:
    return lambda row: float(row["eager"]) / float(row[column] or "nan")


def ratios(*columns: str) -> dict[str, Series]:
    """Of cells that hold the forward pass's and training's, with a slash between."""

    def part(column: str, index: int) -> Callable[[Row], float]:
        return lambda row: float(row[column].split("/")[index])

    return {
        f"{mode}: time / floor": {column: part(column, index) for column in columns}
        for index, mode in enumerate(("forward", "train"))
    }


def main() -> None:
    modes = {name: speed_up(name) for name in ("fuse", "torch.compile", "the backend")}
    draw("models", table_under("Whole models"), {"speed-up over eager PyTorch": modes}, 6)
    contestants = ratios("foldnorm", "torch.compile", "eager")
    draw("neighbours", table_under("A norm with its neighbours"), contestants, 7)
    draw("operators", table_under("Single operators"), ratios("foldnorm", "best peer"), 6)
    overall: Series = {"foldnorm": lambda row: float(row["foldnorm"]) / float(row["floor"])}
    draw("fingerprints", table_under("Fingerprints"), {"time / floor": overall}, 11)


if __name__ == "__main__":
    main()
