"""Proves that a module computes a formula in one case, or finds why that cannot be done."""

import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from foldnorm._attributes import can_reach_kernels
from foldnorm._patching import formulas, layouts
from foldnorm._patching.guards import INPUT, Check, Guards
from foldnorm._patching.matcher import Trace, Unproven, match
from foldnorm._patching.matcher.sizes import GROUP
from foldnorm._patching.modes import Modes
from foldnorm._patching.stand_in import Run, Supposed

_Result = TypeVar("_Result")


class Case(NamedTuple):
    """All that a proof may depend on, apart from the module and the input's sizes."""

    kind: type[Tensor]
    device: torch.device
    dtype: torch.dtype
    layout: layouts.Layout
    records_gradients: bool
    cpu_autocast: torch.dtype | None
    cuda_autocast: torch.dtype | None


class FailsError(Exception):
    """The module itself raises in this case, with this error's cause."""


@dataclass(frozen=True)
class Proof:
    """`check(module, x)` gives None if the proof is not of this module as it is now, `()` if the
    module's own `forward` must run, and else the operands for `run`."""

    check: Check
    traced_check: Callable[[], Check]  # makes the same for torch.compile to trace
    run: formulas.Run | None

    def holds(self, module: Module) -> bool:
        return self.check(module, None) is not None


def prove(module: Module, original: type[Module], case: Case) -> Proof:
    guards = Guards()
    try:
        run, result = in_new_thread(lambda: derive(module, original, case, guards))
    except (Unproven, FailsError):
        run, result = None, "()"
    traced_check = functools.cache(lambda: guards.check(result, only_traced=True))
    return Proof(guards.check(result), traced_check, run)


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
        thread.start()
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
) -> tuple[formulas.Run, str]:
    """What to run, and the source of its operands. It sets the modes of the thread that it is on.

    A `supposed` case needs no device: its samples are on the CPU.
    """
    if case.device.type not in ("cpu", "cuda") or case.dtype not in formulas.DTYPES:
        raise Unproven("there is no kernel for its input")
    if not can_reach_kernels(case.kind):
        raise Unproven("its input has operators of its own")
    sample_device = case.device if supposed is None else torch.device("cpu")

    def attempt(run: Run) -> tuple[formulas.Run, str]:
        try:
            result = run.result(module)
        except torch.OutOfMemoryError:  # not an answer to remember
            raise
        except Exception as error:
            raise FailsError from error
        return _call_of(match(result, run.gates), run, result.sample)

    def start(enters_children: bool) -> Run:
        Modes(case.records_gradients, case.cpu_autocast, case.cuda_autocast).set()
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


def _call_of(formula: formulas.Formula, run: Run, sample: Tensor) -> tuple[formulas.Run, str]:
    trace, known = run.trace, run.trace.sizes.known
    wanted = layouts.order_of(layouts.layout_of(sample.stride()))
    if wanted is None:
        raise Unproven("the elements of its result share memory")
    call = formula.in_order(layouts.order_of(trace.layout), wanted)
    if run.tail:
        call = formulas.Followed(call, len(run.tail)).run

    shape = tuple(known.get(dim) for dim in formula.features(len(wanted)))

    def operand(name: str | None) -> str:
        if name is None:
            return "None"
        if run.shapes.get(name, shape) == shape:
            return run.sources[name]
        return f"{run.sources[name]}.view({shape})"  # it only loses or gains dimensions of size 1

    operands = ", ".join(map(operand, (*formula.operands(), *run.tail)))
    conditions = " and ".join([f"{INPUT} is not None", *_assumptions(run)])
    return call, f"({operands}) if {conditions} else ()"


def _assumptions(run: Run) -> list[str]:
    """What the proof took for granted of the input, as source."""
    trace, known = run.trace, run.trace.sizes.known
    sizes = {dim: size for dim, size in known.items() if dim != GROUP}
    found = [f"{INPUT}.shape[{dim}] == {size}" for dim, size in sizes.items()]
    if GROUP in known:
        found.append(f"{sizes.get(1, f'{INPUT}.shape[1]')} % {known[GROUP]} == 0")
    for memory_format, answer in trace.contiguity.items():
        named = run.guards.constant(memory_format)
        found.append(f"{INPUT}.is_contiguous(memory_format={named}) == {answer}")
    if trace.assumes_one_device:
        found += [f"{run.sources[name]}.device == {INPUT}.device" for name in trace.operands]
    return found
