"""Chooses the modules that are worth capturing: the smallest that hold a norm and its neighbours.

A whole model would take long to capture, and again for each new size. Nothing here has to be
right for a result to be: a module that is passed over keeps its patched norms.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.nn import Module

from foldnorm._patching import classes, recognition

TOO_LARGE = "it is too large to capture"
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)
_LISTS = (*_CONTAINERS, torch.nn.Sequential)
_ACTIVATIONS = (torch.nn.ReLU, torch.nn.LeakyReLU, torch.nn.SiLU, torch.nn.GELU)
_PASSING = (torch.nn.Identity, torch.nn.Dropout)
# Dynamo traces about a hundred modules in a second.
_MOST_MODULES = 256
_NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "normalize"}
_SPREADS = {"var", "std", "var_mean"}
_CLASSES = {"LayerNorm", "RMSNorm", "GroupNorm", *(f"InstanceNorm{rank}d" for rank in (1, 2, 3))}
_COMPILED = "(compiled)"


def is_candidate(module: Module) -> bool:
    """Whether it holds a norm, or its code may compute a formula."""
    if classes.is_changed(module) or is_ours(module) or isinstance(module, _CONTAINERS):
        return False
    names = _names_in(module)
    may_fold = names & (_NORMS | _SPREADS | _CLASSES) or (
        names & {"mean", "sum"} and names & {"rsqrt", "/"}
    )
    is_pytorchs = _package(type(module).forward) == "torch"
    return (bool(may_fold) and not is_pytorchs) or holds_norm(module)


def holds_norm(module: Module) -> bool:
    return not isinstance(module, _CONTAINERS) and any(map(_stands_for_norm, _parts(module)))


def makes_norm(kind: Any) -> bool:
    return bool(_names_in_class(kind) & _CLASSES)


def reason_against(module: Module) -> str:
    inside = list(module.modules())
    is_stack = any(map(_is_stack, inside)) and not _activates_own_norm(module)
    if is_stack or len(inside) > _MOST_MODULES:
        return TOO_LARGE
    if any(isinstance(each, getattr(torch.jit, "ScriptModule", ())) for each in inside):
        return "it is compiled by TorchScript"
    if any(_COMPILED in _names_in(each) for each in inside):
        return "it calls code that is compiled already"
    return ""


def has_functional_norm(module: Module) -> bool:
    return not is_ours(module) and bool(_names_in(module) & {*_NORMS, "rsqrt"})


def is_ours(module: Module) -> bool:
    return type(module).__module__.startswith("foldnorm.")


def _parts(module: Module) -> Iterator[Module]:
    """Those that its own `forward` calls."""
    for child in module.children():
        yield from _parts(child) if isinstance(child, _CONTAINERS) else (child,)


def _is_norm(module: Module) -> bool:
    return recognition.looks_like_norm(module) and not isinstance(module, torch.nn.SyncBatchNorm)


def _stands_for_norm(module: Module) -> bool:
    """It is one, or a wrapper such as an adaptive norm."""
    is_named_so = "norm" in type(module).__name__.lower()
    return _is_norm(module) or (is_named_so and any(map(_is_norm, module.children())))


def _activates_own_norm(module: Module) -> bool:
    """As a stem does, on a model's largest images. That is worth the tracing of its blocks too."""
    pairs = pairwise(each for each in module.children() if not isinstance(each, _PASSING))
    return any(_is_norm(first) and isinstance(second, _ACTIVATIONS) for first, second in pairs)


def _is_stack(module: Module) -> bool:
    """A list of blocks, each of which is better captured alone."""
    if not isinstance(module, _LISTS):
        return False
    blocks = [each for each in module.children() if not _stands_for_norm(each)]
    return sum(any(map(_is_norm, each.modules())) for each in blocks) > 1


def _names_in(module: Module) -> frozenset[str]:
    kind: Any = type(module)
    return _names_in_class(kind)


@functools.lru_cache(maxsize=4096)
def _names_in_class(kind: Any) -> frozenset[str]:
    """Those in `forward`, and in the methods and nearby functions that it names. "/" stands for a
    division."""
    names: set[str] = set()
    seen: set[FunctionType] = set()
    waiting: list[Any] = [kind.forward]
    while waiting:
        function = waiting.pop()
        if hasattr(function, "_torchdynamo_orig_callable"):
            names.add(_COMPILED)
        function = inspect.unwrap(function)
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        own = _names_of(function.__code__)
        names |= own
        for name in own:
            methods = [vars(base).get(name) for base in kind.__mro__ if base not in Module.__mro__]
            for found in (function.__globals__.get(name), *methods):
                is_function = isinstance(found, (FunctionType, staticmethod))
                if is_function and _package(found) == _package(function):
                    waiting.append(found)
    return frozenset(names)


def _package(function: object) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def _names_of(code: CodeType) -> frozenset[str]:
    names = set(code.co_names)
    if names & {"div", "div_"} or any(
        i.argrepr in ("/", "/=", "**") for i in dis.get_instructions(code)
    ):
        names.add("/")
    return frozenset(names).union(
        *(_names_of(c) for c in code.co_consts if isinstance(c, CodeType))
    )
