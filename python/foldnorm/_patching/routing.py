"""Sends each call of a patched module to the kernels if a proof covers it, and else to the
module's own `forward`."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, get_autocast_dtype, is_autocast_enabled, is_grad_enabled, strided
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.overrides import has_torch_function_unary

from foldnorm._attributes import is_under_foreign_mode
from foldnorm._patching import formulas
from foldnorm._patching.guards import Check
from foldnorm._patching.layouts import CONTIGUOUS, MOST_DIMENSIONS, layout_of, remembered_layout_of
from foldnorm._patching.proofs import Case, Proof, prove

# Both only bound the memory of a process that keeps making modules, or changing their settings.
_MOST_PROOFS_OF_A_CASE = 256
_MOST_SHORTCUTS = 1 << 14


class Proofs:
    """Of one class. Each is made on first need, and serves every module that passes its check."""

    def __init__(self, original: type[Module]) -> None:
        self.modules = weakref.WeakValueDictionary[int, Module]()
        self._original = original
        self._of_case: dict[tuple[Any, ...], deque[Proof]] = {}

    def of(self, module: Module, case: tuple[Any, ...]) -> Proof | None:
        proofs = self._of_case.setdefault(case, deque(maxlen=_MOST_PROOFS_OF_A_CASE))
        for proof in tuple(proofs):
            if proof.holds(module):
                return proof
        if Case(*case).device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None  # the samples of a proof would break the capture
        proof = prove(module, self._original, Case(*case))
        if not proof.holds(module):  # it read something that differs between threads
            return None
        proofs.appendleft(proof)
        return proof


@dataclass(frozen=True)
class _Traced:
    check: Check
    run: formulas.Run


class _Shelf:
    """torch.compile reads an attribute when it needs it, but a list or a dict only once."""


def router(original: type[Module], proofs: Proofs) -> Callable[[Module, Any], Any]:
    shortcuts: dict[tuple[int, tuple[Any, ...]], Proof] = {}  # the last proof of a module and case
    shelf = _Shelf()

    def shelved(*case: Any) -> tuple[str, ...]:
        """The proofs of every module of the class. torch.compile can pass no module to Python, but
        it traces the checks, which pick the right one and become guards of its graph."""
        found = {id(p): p for m in list(proofs.modules.values()) if (p := proofs.of(m, case))}
        names = []
        for proof in found.values():
            if proof.run is not None:
                names.append(name := f"proof_{id(check := proof.traced_check())}")
                vars(shelf).setdefault(name, _Traced(check, proof.run))
        return tuple(names)

    shelved._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def route(module: Module, x: Any) -> Any:
        if (
            not isinstance(x, Tensor)
            or x.is_nested
            or x.layout is not strided
            or (rank := x.ndim) > MOST_DIMENSIONS
            or (has_torch_function_unary(x) and is_under_foreign_mode())
        ):
            return original.forward(module, x)
        kind, is_traced = type(x), is_dynamo_compiling()
        if x.is_contiguous():
            layout = CONTIGUOUS[rank]
        elif kind is Tensor and not is_traced:
            layout = remembered_layout_of(x.stride())
        else:
            layout = layout_of(x.stride())
        case = (
            kind,
            x.device,
            x.dtype,
            layout,
            is_grad_enabled(),
            get_autocast_dtype("cpu") if is_autocast_enabled("cpu") else None,
            get_autocast_dtype("cuda") if is_autocast_enabled("cuda") else None,
        )
        if is_traced:
            for name in shelved(*case):
                traced = getattr(shelf, name)
                if operands := traced.check(module, x):
                    return traced.run(x, operands)
            return original.forward(module, x)

        proof = shortcuts.get((id(module), case))
        if proof is None or (operands := proof.check(module, x)) is None:
            if (proof := proofs.of(module, case)) is None:
                return original.forward(module, x)
            if len(shortcuts) >= _MOST_SHORTCUTS:
                shortcuts.clear()
            shortcuts[id(module), case] = proof
            operands = proof.check(module, x)
        if operands and proof.run is not None:
            return proof.run(x, operands)
        return original.forward(module, x)

    return route
