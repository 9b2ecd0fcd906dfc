"""Proves that a module computes a formula in one case, or finds why that cannot be done."""

import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.nn import Module

from foldnorm._patching import formulas, layouts
from foldnorm._patching.calls import Call
from foldnorm._patching.cases import Case
from foldnorm._patching.guards import NO_INPUT, Check, Guards
from foldnorm._patching.matcher import Trace, Unproven, match
from foldnorm._patching.modes import set_modes
from foldnorm._patching.observers import can_reach_kernels
from foldnorm._patching.stand_in import Run, Supposed

_Result = TypeVar("_Result")


class FailsError(Exception):
    """The module itself raises in this case, with this error's cause."""


class NoThreadError(RuntimeError):
    """Python is shutting down, or the process has as many threads as it may."""


@dataclass(frozen=True)
class Proof:
    """`attempt(module, x)` gives None if the proof is not of this case, or not of this module as it
    is now. Else it gives the result in a tuple, or `()` if the module's own `forward` must run."""

    attempt: Check
    for_tracing: Callable[[], Check] | None  # makes the same for torch.compile, if kernels run
    call: Call | None = None
    reason: str = ""  # if there is no call

    def holds(self, module: Module) -> bool:
        return self.attempt(module, NO_INPUT) is not None


def prove(module: Module, original: type[Module], case: Case) -> Proof:
    guards = Guards()
    try:
        call = in_new_thread(lambda: derive(module, original, case, guards))
    except (Unproven, FailsError) as reason:
        refusal = guards.check("()", case.condition(guards))
        return Proof(refusal, None, reason=str(reason) or "its forward fails")
    attempt = guards.check(call.source(is_traced=False), case.condition(guards))
    traced = call.source(is_traced=True)
    return Proof(attempt, functools.cache(lambda: guards.check(traced, only_traced=True)), call)


def in_new_thread(work: Callable[[], _Result]) -> _Result:
    """There, no mode, transform, tracer or hook of the caller's sees the work or changes it."""
    results: list[_Result] = []
    errors: list[BaseException] = []

    def target() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=target, name="foldnorm proof", daemon=True)
    with warnings.catch_warnings(action="ignore"):  # of cases that may never run
        try:
            thread.start()
        except RuntimeError as error:
            raise NoThreadError(f"foldnorm: a proof needs a thread: {error}") from None
        thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def derive(
    module: Module,
    original: type[Module],
    case: Case,
    guards: Guards,
    supposed: Supposed | None = None,
) -> Call:
    """It sets the modes of the thread that it is on.

    A `supposed` case needs no device: its samples are on the CPU.
    """
    if case.device.type not in ("cpu", "cuda") or case.dtype not in formulas.DTYPES:
        raise Unproven("there is no kernel for its input")
    if not can_reach_kernels(case.kind):
        raise Unproven("its input has operators of its own")
    sample_device = case.device if supposed is None else torch.device("cpu")

    def attempt(run: Run) -> Call:
        try:
            result = run.result(module)
        except torch.OutOfMemoryError:  # not an answer to remember
            raise
        except Exception as error:
            raise FailsError from error
        formula = match(result, run.gates)
        order = layouts.order_of(layouts.layout_of(result.sample.shape, result.sample.stride()))
        if order is None:
            raise Unproven("the elements of its result share memory")
        return Call(formula, run, order)

    def start(enters_children: bool) -> Run:
        set_modes(case.modes)
        trace = Trace(case.dtype, case.layout, case.device, sample_device)
        return Run(guards, trace, original, supposed, enters_children)

    first = start(enters_children=True)
    try:
        return attempt(first)
    except (Unproven, FailsError) as reason:
        if not first.has_called_child:
            raise
        try:
            return attempt(start(enters_children=False))
        except (Unproven, FailsError):
            raise reason from reason.__cause__
