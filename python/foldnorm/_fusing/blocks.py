"""A fused module's class: a subclass of its own class, whose `forward` goes through a graph."""

import functools
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from foldnorm._fusing import capture, selection
from foldnorm._fusing.capture import Capture
from foldnorm._fusing.structure import Structure
from foldnorm._patching import (
    Choice,
    classes,
    models_in,
    named_modules,
    passed_over,
    patch,
    recognition,
)
from foldnorm._patching.modes import current_modes
from foldnorm._patching.observers import PLAIN_TENSORS, only_runs_forward

_CONSTANTS = {type(None), bool, int, float, str, torch.dtype, torch.device}
# Dynamo takes about 4 ms for a node, so this holds the first call in a mode to 6 s. A count gives
# the same graphs, and so the same bits, in every run, which a clock would not.
_MOST_NODES = 1500
_NODES_OF_A_START = 10


# Stored pickles name these two classes and `awaiting_state`.
class Captures:
    """Shared by the blocks of a model, and by its copies. A pickle holds none of the graphs."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._by_mode: dict[Hashable, dict[Hashable, Capture]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Captures, ()

    def number_of(self, structure: Structure) -> int:
        """It is quicker to look up than the structure's key."""
        return self._numbers.setdefault(structure.key, len(self._numbers))

    def find(self, forward: Callable[..., Any], mode: Hashable, kind: Hashable) -> Capture | None:
        """None for a new kind of block, once the mode has had its share of tracing."""
        alike = self._by_mode.setdefault(mode, {})
        if (found := alike.get(kind)) is None:
            spent = sum(_NODES_OF_A_START + each.traced_nodes for each in list(alike.values()))
            found = None if spent > _MOST_NODES else alike.setdefault(kind, Capture(forward))
        return found


class Block:
    """What a fused module keeps. Blocks of one structure share their graphs."""

    def __init__(self, captures: Captures) -> None:
        self._captures = captures
        self._structure: tuple[Structure, int] | None = None
        self.latest: Capture | None = None
        self.reason = ""  # why the latest call was not offered to a graph
        self._was_observed = False

    def __deepcopy__(self, _memo: Any) -> "Block":
        return Block(self._captures)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self._captures,)

    def call(
        self, forward: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """The module is the first argument."""
        module = arguments[0]
        tensors: list[Tensor] = []
        if not _is_plain((*arguments[1:], *options.values()), tensors):
            self.reason = "it is called with an object that may change, such as a cache"
            return forward(*arguments, **options)
        # Checkpointing repeats a call in the backward pass, and needs it to save the same tensors.
        if torch._C._current_graph_task_id() == -1:
            self._was_observed = False
        if self._was_observed or capture.is_observed():
            self._was_observed, self.reason = True, "a hook, a mode or a tracer sees its calls"
            return forward(*arguments, **options)
        if (known := self._structure) is None or not known[0].holds(module):
            structure = Structure(module)
            known = structure, self._captures.number_of(structure)
            # DataParallel's replicas share this object, and must not be kept alive by it.
            self._structure = None if "_is_replica" in vars(module) else known
        elif self.latest and (result := self.latest.run(arguments, options)) is not capture.MISSED:
            self.reason = ""
            return result
        kind = (known[1], tensors[0].dtype, tensors[0].device) if tensors else known[1]
        self.latest = found = self._captures.find(forward, (module.training, current_modes()), kind)
        self.reason = "" if found else "the model has too many kinds of block to capture them all"
        if found is None:
            return forward(*arguments, **options)
        return found.call(arguments, options, lambda: self._may_capture(module))

    def _may_capture(self, module: Module) -> bool:
        """Hooks and wrappers are run as they are, and not traced."""
        inside = [each for each in module.modules() if each is not module]
        if not all(map(only_runs_forward, inside)):
            self.reason = "a module in it has hooks, or a forward of its own"
        elif any(map(_is_compiled, inside)):
            self.reason = "a module in it is compiled"
        self._was_observed = bool(self.reason)
        return not self.reason


def _is_plain(values: Any, tensors: list[Tensor]) -> bool:
    """Each layer would need a graph of its own for a cache, and decoding has nothing to gain."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TENSORS:
            tensors.append(value)
        elif kind in (tuple, list, dict, torch.Size):
            if not _is_plain(value.values() if kind is dict else value, tensors):
                return False
        elif kind not in _CONSTANTS:
            return False
    return True


def _is_compiled(module: Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module, "_torchdynamo_orig_callable")


def block_of(module: Module) -> Block | None:
    return vars(module).get(classes.BLOCK)


def fuse_model(model: object, include: Choice = None, exclude: Choice = None) -> None:
    patch(model, include=include, exclude=exclude)
    refused, captures = passed_over(model, include, exclude), Captures()
    for _, module in named_modules(models_in(model)):
        if not selection.is_candidate(module) or selection.reason_against(module):
            continue
        if refused.keys().isdisjoint(module.modules()):
            with suppress(recognition.NoMatchError):
                original: Any = type(module)
                classes.change_class(module, _fused_class(original))
                vars(module)[classes.BLOCK] = Block(captures)


@functools.cache
def _fused_class(original: Any) -> type[Module]:
    def forward(self: Module, /, *arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling() or (block := block_of(self)) is None:
            return original.forward(self, *arguments, **options)
        return block.call(original.forward, (self, *arguments), options)

    def set_attribute(self: Module, name: str, value: Any) -> None:
        """A `forward` may make its norm when it sees the first input."""
        original.__setattr__(self, name, value)
        if isinstance(value, Module) and recognition.looks_like_norm(value):
            with suppress(recognition.NoMatchError):
                classes.patch_module(value)

    def reduce(self: Module, _protocol: int) -> tuple[Any, ...]:
        return awaiting_state, (original,), self.__getstate__()  # type: ignore[no-untyped-call]

    members: dict[str, Any] = {"__reduce_ex__": reduce}
    if selection.makes_norm(original):
        members["__setattr__"] = set_attribute
    return classes.with_forward(original, original.forward, forward, members)


def awaiting_state(original: Any) -> Module:
    return object.__new__(_fused_class(original))
