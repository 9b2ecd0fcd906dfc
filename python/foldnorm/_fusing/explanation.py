"""Says what `fuse` does with each norm of a model, from one call of it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from foldnorm._fusing import blocks, capture, selection
from foldnorm._fusing.functions import original_of
from foldnorm._fusing.restoring import restoring
from foldnorm._fusing.rewriter import Finding
from foldnorm._patching import classes, models_in, named_modules, recognition, routing
from foldnorm._patching.formulas import Gated
from foldnorm._patching.proofs import Proof

_NO_PROOF = "no proof covers its input's shape, strides or class"
_WIDEST_CELL = 56  # so that a line with a usual name fits 100 columns


@dataclass(frozen=True)
class Fused:
    module: str  # as in `named_modules`; for a norm that is no module, the one that computes it
    operator: str
    took: tuple[str, ...]  # the neighbours
    note: str = ""  # why the module around it was not searched for neighbours


@dataclass(frozen=True)
class Left:
    module: str
    reason: str


@dataclass
class Explanation:
    """An entry for each norm. It prints as a table, with alike entries on one line."""

    fused: list[Fused] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)

    def __str__(self) -> str:
        alike = defaultdict[str, list[str]](list)
        for each in self.fused:
            note = f"; {each.note}" if each.note else ""
            alike[" + ".join([each.operator, *each.took]) + note].append(each.module)
        for other in self.left:
            alike[f"left: {other.reason}"].append(other.module)
        rows = [(len(names), what, _listed(names)) for what, names in alike.items()]
        title = f"foldnorm fuses {len(self.fused)} and leaves {len(self.left)} norms"
        if not rows:
            return title
        headers, widths = ["norms", "what", "where"], [None, _WIDEST_CELL, None]
        return f"{title}\n{tabulate(rows, headers, disable_numparse=True, maxcolwidths=widths)}"


def _listed(names: list[str]) -> str:
    if len(names) == 1:
        return names[0] or "(the model)"
    patterns = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) or "(the model)" for name in names))
    return patterns[0] + (", ..." if len(patterns) > 1 else "")


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls `model(*args, **kwargs)` once as `fuse` would, and says what became of each norm.

    It takes what `fuse` takes, or a model's method. The model, its buffers, the tensors among the
    arguments and the random state stay as they were.
    """
    if not callable(model):
        got = type(model).__name__
        raise TypeError(f"foldnorm: explain takes a module, a pipeline or a function, got {got}")
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    owner = getattr(model, "__self__", model)
    models, heard = models_in(owner), _Heard()
    with restoring(models.values()), heard.listening():
        if not models:
            return heard.of_function(model, args, kwargs)
        blocks.fuse_model(owner)
        (model if owner is model else getattr(owner, model.__name__))(*args, **kwargs)
        return heard.of_modules(dict(named_modules(models)))


def _words(path: str) -> tuple[str, ...]:
    """The names in a qualified name, or in Dynamo's source for a module."""
    below_root = re.sub(r"L\['arguments'\]\[0\]", "", path)
    return tuple(w for w in re.findall(r"\w+", below_root) if w not in ("_modules", "getattr"))


def _entry(name: str, finding: Finding) -> Fused | Left:
    if finding.operator:
        return Fused(name, finding.operator, finding.took)
    return Left(name, finding.reason)


def _sorted_out(entries: Iterable[Fused | Left]) -> Explanation:
    listed = list(entries)
    fused = [each for each in listed if isinstance(each, Fused)]
    return Explanation(fused, [each for each in listed if isinstance(each, Left)])


class _Heard:
    """What ran. Names are looked up afterwards, since a call may make new modules."""

    def __init__(self) -> None:
        self._graphs: list[tuple[Any, list[Finding]]] = []  # with the first argument of each
        self._calls: dict[Module, tuple[Proof | None, bool]] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note_call(module: Module, proof: Proof | None, has_run: bool) -> None:
            self._calls.setdefault(module, (proof, has_run))

        capture.thread.listener = lambda given, found: self._graphs.append((given[:1], found))
        try:
            with routing.listening(note_call):
                yield
        finally:
            capture.thread.listener = None

    def of_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Explanation:
        function = original_of(function)
        own = capture.Capture(function)
        own.call(args, kwargs)
        if own.reason and not own.left and own.reason != capture.NOTHING_TO_FUSE:
            return Explanation(left=[Left("", own.reason)])
        findings = own.left if own.reason else self._graphs[-1][1]
        return _sorted_out(_entry(".".join(_words(each.path)), each) for each in findings)

    def of_modules(self, modules: dict[str, Module]) -> Explanation:
        found: dict[Module, list[Finding]] = {}
        captured: set[Module] = set()
        graphs = [(given[0], each) for given, each in self._graphs if given and _is_block(given[0])]
        for block, findings in graphs:
            captured.update(block.modules())
            found = _by_module(block, findings) | found
        for module in modules.values():
            if (state := blocks.block_of(module)) and state.latest and module not in captured:
                found = _by_module(module, state.latest.left) | found

        def entries(name: str, module: Module) -> Iterator[Fused | Left]:
            is_norm = recognition.looks_like_norm(module) and not recognition.norms_inside(module)
            if module in self._calls or (is_norm and module not in found):
                yield self._of_norm(name, module, _why_alone(name, modules))
            elif module in found:
                findings = dict.fromkeys(found[module]) if is_norm else found[module]
                yield from (_entry(name, each) for each in findings)
            elif module not in captured and selection.has_functional_norm(module):
                reason = _why_not_captured(module)
                if reason:
                    yield Left(name, f"its own code may compute a norm, but {reason}")

        return _sorted_out(each for pair in modules.items() for each in entries(*pair))

    def _of_norm(self, name: str, module: Module, note: str) -> Fused | Left:
        if selection.is_ours(module):
            return Fused(name, f"nn.{type(module).__name__}", (), note)
        if not classes.is_patched(type(module)):
            uncaptured = _why_not_captured(module) if _is_block(module) else ""
            return Left(name, "; ".join(filter(None, [_why_not_patched(module), uncaptured])))
        if module not in self._calls:
            return Left(name, "it was not called")
        proof, has_run = self._calls[module]
        if proof is None or proof.call is None or not has_run:
            return Left(name, (proof and proof.reason) or _NO_PROOF)
        formula = proof.call.formula
        took = (formula.gate,) if isinstance(formula, Gated) and formula.gate else ()
        return Fused(name, formula.title, took, note)


def _is_block(module: object) -> bool:
    return isinstance(module, Module) and blocks.block_of(module) is not None


def _by_module(block: Module, findings: list[Finding]) -> dict[Module, list[Finding]]:
    inside = {_words(name): each for name, each in block.named_modules(remove_duplicate=False)}
    found = defaultdict[Module, list[Finding]](list)
    for each in findings:
        found[inside.get(_words(each.path), block)].append(each)
    return dict(found)


def _why_not_captured(module: Module) -> str:
    if (state := blocks.block_of(module)) is None:
        return selection.reason_against(module)
    reason = state.reason or (state.latest.reason if state.latest else "")
    return "" if reason == capture.NOTHING_TO_FUSE else reason


def _why_not_patched(module: Module) -> str:
    try:
        recognition.check_can_be_patched(module)
    except recognition.NoMatchError as reason:
        return str(reason)
    return "it was made during the call; fuse the model after that"


def _why_alone(name: str, modules: dict[str, Module]) -> str:
    """Why the neighbours of a norm were not seen."""
    while name:
        name = name.rpartition(".")[0]
        if name in modules and selection.holds_norm(modules[name]):
            reason = _why_not_captured(modules[name])
            is_usual = reason in ("", selection.TOO_LARGE)  # as for the last norm of most models
            return "" if is_usual else f"its parent is not captured: {reason}"
    return ""
