"""Sends each call of a patched module to the kernels if a proof covers it, and else to the
module's own `forward`."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from foldnorm._patching.cases import Case, case_of
from foldnorm._patching.guards import Check
from foldnorm._patching.proofs import NoThreadError, Proof, prove

# These two only bound the memory of a process that keeps making modules, or changing settings.
_MOST_PROOFS_OF_A_CASE = 256
_MOST_MODULES = 1 << 14
_RECENT_CASES = 4  # checkpointing alternates between two, and a module may be shared


class Proofs:
    """Of one class. Each is made on first need, and serves every module that passes its guards."""

    def __init__(self, original: type[Module]) -> None:
        self.modules = weakref.WeakValueDictionary[int, Module]()
        self._original = original
        self._of_case: dict[Case, deque[Proof]] = {}

    def of(self, module: Module, case: Case) -> Proof | None:
        proofs = self._of_case.setdefault(case, deque(maxlen=_MOST_PROOFS_OF_A_CASE))
        for proof in tuple(proofs):
            if proof.holds(module):
                return proof
        if case.device.type == "cuda" and _is_capturing():
            return None  # the samples of a proof would break the capture
        try:
            proof = prove(module, self._original, case)
        except NoThreadError:
            return None
        if not proof.holds(module):  # it read something that differs between threads
            return None
        proofs.appendleft(proof)
        return proof


def _is_capturing() -> bool:
    is_used: bool = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return is_used and torch.cuda.is_current_stream_capturing()


class _Shelf:
    """torch.compile reads an attribute when it needs it, but a list or a dict only once."""


def router(original: type[Module], proofs: Proofs) -> Callable[[Module, Any], Any]:
    recent: dict[int, tuple[Check, ...]] = {}  # by module; only a hint, so a reused id is harmless
    shelf = _Shelf()

    def route(module: Module, x: Any) -> Any:
        if is_dynamo_compiling():
            found = while_tracing(module, x)
        else:
            for attempt in recent.get(id(module), ()):
                if (found := attempt(module, x)) is not None:
                    break
            else:
                found = with_another_proof(module, x)
        return found[0] if found else original.forward(module, x)

    def with_another_proof(module: Module, x: Any) -> Any:
        case = case_of(x)
        if case is None or (proof := proofs.of(module, Case(*case))) is None:
            return None
        if len(recent) >= _MOST_MODULES:
            recent.clear()
        recent[id(module)] = (proof.attempt, *recent.get(id(module), ()))[:_RECENT_CASES]
        return proof.attempt(module, x)

    def while_tracing(module: Module, x: Any) -> Any:
        case = case_of(x)
        for name in () if case is None else shelved(*case):
            if found := getattr(shelf, name)(module, x):
                return found
        return None

    def shelved(*case: Any) -> tuple[str, ...]:
        """The proofs of every module of the class. torch.compile can pass no module to Python, but
        it traces their guards, which pick the right proof and become guards of its graph."""
        found = (proofs.of(module, Case(*case)) for module in list(proofs.modules.values()))
        attempts = (each.for_tracing() for each in found if each and each.for_tracing)
        named = {f"attempt_{id(each)}": each for each in attempts}
        vars(shelf).update(named)
        return tuple(named)

    shelved._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return route
