"""Sends each call of a patched module to the kernels if a proof covers it, and else to the
module's own `forward`."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
_BACKENDS_THAT_FUSE_NOTHING = ("eager", "aot_eager", "cudagraphs")

_recent: dict[int, tuple[Check, ...]] = {}  # by module; only a hint, so a reused id is harmless


class _ThreadState(threading.local):
    is_captured_by_fuse = False  # whose rewriter wants to see the module's own arithmetic
    listener: Callable[[Module, Proof | None, bool], None] | None = None


thread = _ThreadState()


@contextmanager
def listening(listener: Callable[[Module, Proof | None, bool], None]) -> Iterator[None]:
    """Tells of each module's first call in a case: its proof, and whether the kernels ran."""
    _recent.clear()
    thread.listener = listener
    try:
        yield
    finally:
        thread.listener = None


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
        if case.device.type == "cuda" and is_capturing_cuda_graph():
            return None  # the samples of a proof would break the capture
        try:
            proof = prove(module, self._original, case)
        except NoThreadError:
            return None
        if not proof.holds(module):  # it read something that differs between threads
            return None
        proofs.appendleft(proof)
        return proof


def is_capturing_cuda_graph() -> bool:
    is_used: bool = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return is_used and torch.cuda.is_current_stream_capturing()


def _is_captured_by_fuse() -> bool:
    return thread.is_captured_by_fuse


_is_captured_by_fuse._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _pays(proof: Proof) -> bool:
    """In the graph that Dynamo is tracing. An exported one may never meet a compiler."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend = getattr(InstructionTranslator.current_tx().output.compiler_fn, "compiler_name", "")
    if torch.compiler.is_exporting() or backend in _BACKENDS_THAT_FUSE_NOTHING:
        return True
    return proof.call is not None and proof.call.beats_inductor()


class _Shelf:
    """torch.compile reads an attribute when it needs it, but a list or a dict only once."""


def router(original: type[Module], proofs: Proofs) -> Callable[[Module, Any], Any]:
    shelf = _Shelf()

    def route(module: Module, x: Any) -> Any:
        if is_dynamo_compiling():
            found = while_tracing(module, x)
        else:
            for attempt in _recent.get(id(module), ()):
                if (found := attempt(module, x)) is not None:
                    break
            else:
                found = with_another_proof(module, x)
        return found[0] if found else original.forward(module, x)

    def with_another_proof(module: Module, x: Any) -> Any:
        case = case_of(x)
        proof, found = None if case is None else proofs.of(module, Case(*case)), None
        if proof is not None:
            if len(_recent) >= _MOST_MODULES:
                _recent.clear()
            _recent[id(module)] = (proof.attempt, *_recent.get(id(module), ()))[:_RECENT_CASES]
            found = proof.attempt(module, x)
        if thread.listener is not None:
            thread.listener(module, proof, bool(found))
        return found

    def while_tracing(module: Module, x: Any) -> Any:
        case = None if _is_captured_by_fuse() else case_of(x)
        for name in () if case is None else shelved(*case):
            if found := getattr(shelf, name)(module, x):
                return found
        return None

    def shelved(*case: Any) -> tuple[str, ...]:
        """The proofs of every module of the class. torch.compile can pass no module to Python, but
        it traces their guards, which pick the right proof and become guards of its graph."""
        found = (proofs.of(module, Case(*case)) for module in list(proofs.modules.values()))
        attempts = (
            each.for_tracing() for each in found if each and each.for_tracing and _pays(each)
        )
        named = {f"attempt_{id(each)}": each for each in attempts}
        vars(shelf).update(named)
        return tuple(named)

    shelved._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return route
