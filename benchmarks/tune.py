"""Times cases under many forced plans, beside the plan that foldnorm chooses. Needs a GPU.

    python benchmarks/tune.py "ln 16384x4096 bfloat16" --forward "pipelined=0,1 packs=1,2,4"

A grid is every combination of its values; each family's `plan/forced.h` explains the names.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

import foldnorm
from foldnorm.cli import timing
from foldnorm.cli.bench import measure, providers
from foldnorm.cli.bench.cases import Case


def expand(grid: str) -> list[str]:
    words = [word.split("=") for word in grid.split()]
    choices = [[f"{name}={value}" for value in values.split(",")] for name, values in words]
    return [" ".join(combination) for combination in itertools.product(*choices)]


class Tuner:
    """A backward pass is timed after its forward pass, as in training, whose time is taken off."""

    def __init__(self, case: Case, timer: timing.GraphTimer, most_sets: int = 256) -> None:
        provider = providers.make("foldnorm", case, torch.device("cuda"))
        assert provider is not None
        self._step: Callable[..., Sequence[Tensor]] = partial(measure.step, provider)
        self._timer = timer
        count = min(most_sets, timing.sets_to_outgrow_cache(case.input_bytes()))
        self._sets = [(case.inputs("cuda"), case.output_gradients("cuda")) for _ in range(count)]
        self._expected = self._step("train", *self._sets[0])
        floors = measure.floors(timer, case)
        self.floor = {"forward": floors["forward"], "backward": floors["train"] - floors["forward"]}
        self._forward = self._time("forward")

    def _time(self, mode: str) -> float:
        return self._timer.microseconds([partial(self._step, mode, *each) for each in self._sets])

    def _is_right(self, results: Sequence[Tensor]) -> bool:
        pairs = zip(results, self._expected, strict=False)
        return all((a - b).float().norm() <= 0.01 * b.float().norm() for a, b in pairs)

    def sweep(self, direction: str, plans: Iterable[str]) -> list[tuple[float, str, str]]:
        """(µs, what was forced, the whole plan) for the free plan and each one that exists."""
        mode = "forward" if direction == "forward" else "train"
        rows = []
        seen = set()
        for forced in ["", *plans]:
            try:
                with foldnorm.plans.watch(**{direction: forced}) as log:
                    results = self._step(mode, *self._sets[0])
            except RuntimeError as error:
                if "no such plan" not in str(error):
                    raise
                continue
            if log[-1] in seen:
                continue
            seen.add(log[-1])
            if not self._is_right(results):
                raise ArithmeticError(f"a wrong result from {log[-1]}")
            with foldnorm.plans.watch(**{direction: forced}):
                microseconds = self._time(mode) - (0 if mode == "forward" else self._forward)
            rows.append((microseconds, forced, log[-1]))
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="+", type=Case.parse)
    parser.add_argument("--forward", action="append", default=[], metavar="GRID")
    parser.add_argument("--backward", action="append", default=[], metavar="GRID")
    parser.add_argument("--json", action="store_true", help="print every timing, not the best five")
    options = parser.parse_args()
    timing.warm_up(torch.device("cuda"))
    timer = timing.GraphTimer(replays=7)
    for case in options.cases:
        tuner = Tuner(case, timer)
        for direction, floor in tuner.floor.items():
            grids = getattr(options, direction)
            rows = tuner.sweep(direction, [plan for grid in grids for plan in expand(grid)])
            if options.json:
                print(
                    json.dumps(
                        {"case": str(case), "direction": direction, "floor": floor, "rows": rows}
                    )
                )
                continue
            print(f"{case}, {direction}, floor {floor:.2f} µs")
            for microseconds, forced, plan in [rows[0], *sorted(rows[1:])[:5]]:
                mark = "" if forced else "  (chosen)"
                print(f"  {microseconds:9.2f} {microseconds / floor:6.3f}  {plan}{mark}")


if __name__ == "__main__":
    main()
