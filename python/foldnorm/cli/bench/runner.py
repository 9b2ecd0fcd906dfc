"""Runs many cases: they compile side by side in several processes, and are timed one at a time."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack

import torch

from foldnorm.cli import timing
from foldnorm.cli.bench.cases import Case
from foldnorm.cli.bench.measure import Measurement, Result

_prepared: dict[int, Measurement] = {}  # in each worker; compiled code cannot leave its process


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, and the parent reports
    # Otherwise Inductor gives each worker a pool of processes as large as the machine.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def _prepare(
    index: int, case: Case, names: Sequence[str], modes: Sequence[str], device: torch.device
) -> None:
    timing.choose_device(str(device))
    _prepared[index] = Measurement(case, names, modes, device)
    torch.cuda.empty_cache()


def _finish(index: int) -> Result:
    result = _prepared.pop(index).finish()
    torch.cuda.empty_cache()
    return result


def _progress(verb: str, done: int, cases: Sequence[Case], case: Case) -> None:
    print(f"[{done}/{len(cases)}] {verb} {case}", file=sys.stderr, flush=True)


def measure_all(
    cases: Sequence[Case],
    names: Sequence[str],
    modes: Sequence[str],
    device: torch.device,
    jobs: int,
) -> Iterator[Result]:
    if min(jobs, len(cases)) == 1:
        timing.warm_up(device)
        for index, case in enumerate(cases):
            _progress("measuring", index + 1, cases, case)
            _prepare(index, case, names, modes, device)
            yield _finish(index)
        return

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = [
            ProcessPoolExecutor(1, spawn, _start_worker) for _ in range(min(jobs, len(cases)))
        ]
        for worker in workers:
            # Each takes seconds to exit, so they do that together while the results are printed.
            stack.callback(worker.shutdown, wait=False, cancel_futures=True)
        preparing = {
            workers[index % len(workers)].submit(_prepare, index, case, names, modes, device): case
            for index, case in enumerate(cases)
        }
        for done, future in enumerate(as_completed(preparing), 1):
            future.result()
            _progress("compiled and checked", done, cases, preparing[future])
        timing.warm_up(device)
        for index, case in enumerate(cases):
            _progress("timing", index + 1, cases, case)
            yield workers[index % len(workers)].submit(_finish, index).result()
