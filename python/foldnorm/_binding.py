"""Loads the binding, which registers the operators under `torch.ops.foldnorm`."""

import ctypes
import importlib.util
import os
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from foldnorm import _build, _nested

_ON_ROCM = (
    "foldnorm has no kernels for ROCm. On an AMD card its operators run as plain PyTorch formulas, "
    "which are slower than PyTorch's own layers: keep those, and use torch.compile alone."
)

_module: ModuleType | None = None
_loading = threading.Lock()
# A fork waits for the load, so that no child inherits half of one. It never waits for a build.
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)


def load() -> ModuleType:
    """The binding's module, compiled first if neither the wheel nor the cache has it."""
    return _module or _load_from(_build.build())


def _load_from(library: Path) -> ModuleType:
    global _module
    with _loading:
        if _module is None:
            spec = importlib.util.spec_from_file_location(_build.MODULE_NAME, library)
            assert spec is not None
            assert spec.loader is not None
            try:
                # By its path first, so that a cached binding does not depend on where it lies.
                ctypes.CDLL(str(_build.native_folder() / _build.CORE_NAME))
                module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
            except (ImportError, OSError) as error:
                raise _build.BuildError(f"foldnorm cannot load its libraries: {error}") from error
            vars(torch.ops.foldnorm).pop("__getattr__", None)
            _module = module
            if torch.version.hip is not None:
                warnings.warn(_ON_ROCM, stacklevel=1)
    return _module


def offer_operators() -> None:
    """Makes the operators known to saved programs and `torch.ops`, and compiles nothing yet."""
    # The namespace is a module, so Python asks this function first for a name that it lacks.
    vars(torch.ops.foldnorm)["__getattr__"] = _load_on_lookup
    # Lookups from C++, as by AOTInductor's runtime, do not pass there.
    with suppress(_build.BuildError):
        if _build.is_ready(library := _build.binding_path()):
            _load_from(library)


def _load_on_lookup(name: str) -> NoReturn:
    if not (name.startswith("_") and name.endswith("_")):  # as inspect and IPython probe for
        register_operators()
    raise AttributeError(name)  # PyTorch's own lookup follows


def register_operators() -> None:
    if _module is None:
        load()


# What torch.compiler.assume_constant_result does, without its second of imports: Dynamo calls the
# function instead of tracing it, so a first call can come from compiled code.
register_operators._dynamo_marked_constant = True  # type: ignore[attr-defined]


def call(name: str, *arguments: Any) -> Any:
    """Calls an operator: directly if its arguments are plain, else through `torch.ops`."""
    if not is_dynamo_compiling():  # any other tracer's arguments are not plain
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
