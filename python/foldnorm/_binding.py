"""Loads the binding, which registers the operators under `torch.ops.foldnorm`."""

import ctypes
import importlib.util
import os
import threading
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling

from foldnorm import _build, _nested

_module: ModuleType | None = None
_loading = threading.Lock()


def load() -> ModuleType:
    """The binding's module, compiled first if the cache has none."""
    global _module
    with _loading:
        if _module is None:
            # Loaded by its path first, so that a cached binding does not depend on where it lies.
            ctypes.CDLL(str(_build.native_folder() / _build.CORE_NAME))
            spec = importlib.util.spec_from_file_location(_build.MODULE_NAME, _build.build())
            assert spec is not None
            assert spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            _module = module
    return _module


def load_if_cached() -> None:
    """Makes the operators known on import, as a saved exported program needs, without compiling."""
    with suppress(_build.BuildError):
        if os.path.exists(_build.binding_path()):  # False for a folder that we may not read
            load()


def register_operators() -> None:
    if _module is None:
        load()


# What torch.compiler.assume_constant_result does, without its second of imports: Dynamo calls the
# function instead of tracing it, so a first call can come from compiled code.
register_operators._dynamo_marked_constant = True  # type: ignore[attr-defined]


def call(name: str, *arguments: Any) -> Any:
    """Calls an operator: directly if its arguments are plain, else through `torch.ops`."""
    if not is_compiling():
        result = getattr(_module or load(), name)(*arguments)
        if result is not None:
            return result
    return call_operator(name, *arguments)


def call_operator(name: str, *arguments: Any) -> Any:
    register_operators()
    for each in arguments:
        if isinstance(each, torch.Tensor) and hasattr(each, "placements"):
            from foldnorm import _sharded  # it imports torch.distributed.tensor, which is slow

            return _sharded.call(call, name, arguments)
    if name == "row_norm" and isinstance(arguments[0], torch.Tensor) and arguments[0].is_nested:
        return _nested.row_norm(call, *arguments)
    return getattr(torch.ops.foldnorm, name).default(*arguments)
