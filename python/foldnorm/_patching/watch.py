"""Watches Python code run, and guards all that it takes from globals, closures and classes.

Each line is vetted before it runs. It may name constants, operations that the matcher knows, pure
builtins, and Python functions, which are watched in turn. So the code can have no side effect, and
will do the same again for as long as the guards hold.
"""

import builtins
import enum
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from foldnorm._patching import bytecode
from foldnorm._patching.guards import Guards
from foldnorm._patching.matcher import Unproven, is_operation

_CONSTANTS = (type(None), Real, str, enum.Enum, torch.dtype, torch.device, torch.memory_format)
_PURE = {
    id(each)
    for each in (
        *(abs, all, any, bool, enumerate, float, getattr, hasattr, int, isinstance, len, list),
        *(max, min, range, reversed, slice, sorted, sum, super, tuple, zip),
        *(each for each in vars(math).values() if isinstance(each, BuiltinFunctionType)),
        *(
            torch._assert,
            torch.finfo,
            torch.is_tensor,
            torch.promote_types,
            torch.Size,
            nullcontext,
        ),
        # Each case has its own proof, and these tell or set no more than the case.
        *(torch.is_grad_enabled, torch.no_grad, torch.enable_grad, torch.set_grad_enabled),
        *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.autocast),
        *(each for each in torch.autocast.__subclasses__() if each.__module__.startswith("torch.")),
    )
}
# Their answers are guarded. PyTorch is removing TorchScript.
_QUERIES = [torch.compiler.is_compiling] + [
    getattr(torch.jit, name) for name in ("is_scripting", "is_tracing") if hasattr(torch.jit, name)
]


def is_plain_object(value: object) -> bool:
    """Whether it is only a bag of attributes, as a configuration is."""
    is_special = callable(value) or isinstance(value, (*_CONSTANTS, Tensor, ModuleType))
    is_container = hasattr(type(value), "__len__")
    return not is_special and not is_container and hasattr(value, "__dict__")


class Watch:
    """`classes_of` gives the classes that `super()` may search for a method's first argument."""

    def __init__(self, guards: Guards, classes_of: Callable[[Any], tuple[type, ...]]) -> None:
        self._guards, self._classes_of = guards, classes_of
        self._functions: dict[int, list[FunctionType]] = {}  # by code that they hold

    @contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
            if sys.gettrace() != self._on_call:  # Python drops a trace function that raises
                raise Unproven("it hides an error")
        finally:
            sys.settrace(earlier)

    def admit(self, source: str, value: Any, name: str, traced: bool = True) -> None:
        """Lets the code have the value that `source` gives, if it is harmless."""
        try:
            self._vet(value, name)
        except Unproven:
            self._refuse(source, value, traced)
            raise
        self._guards.require_same(source, value, traced and self._can_be_traced(value))

    def _refuse(self, source: str, value: Any, traced: bool) -> None:
        """A refusal too lasts only as long as its cause."""
        if callable(value):  # a bound method is a new object each time, but an equal one
            self._guards.require(f"{source} == {self._guards.constant(value)}", traced=False)
        else:
            self._guards.require(f"type({source}) is {self._guards.constant(type(value))}", traced)

    def _can_be_traced(self, value: Any) -> bool:
        """torch.compile has its own idea of modules, classes and PyTorch's functions."""
        if isinstance(value, FunctionType):
            return id(value.__code__) in self._functions
        return isinstance(value, (*_CONSTANTS, tuple, list))

    def _vet(self, value: Any, name: str) -> None:
        if isinstance(value, (*_CONSTANTS, torch.autocast)):
            return
        if id(value) in _PURE or is_operation(value) or _is_builtin_error(value):
            return
        if any(value is each for each in _QUERIES):
            self._guards.require(f"{self._guards.constant(value)}() is {bool(value())}")
        elif isinstance(value, tuple):
            for each in value:
                self._vet(each, name)
        elif isinstance(value, FunctionType) and value.__globals__ is not vars(torch.nn.functional):
            self._follow(value)
        elif isinstance(getattr(value, "__self__", None), torch.autograd.function.FunctionMeta):
            raise Unproven(f"it calls {name}, which has a backward pass of its own")
        else:
            raise Unproven(f"it uses {name}, whose effect foldnorm cannot tell")

    def _follow(self, function: FunctionType) -> None:
        if function in self._functions.get(id(function.__code__), ()):
            return
        codes = [function.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]
            self._functions.setdefault(id(code), []).append(function)
        source, name = self._guards.constant(function), f"a default of {function.__name__}"
        self._guards.require_same(f"{source}.__code__", function.__code__, traced=False)
        if function.__defaults__:
            self.admit(f"{source}.__defaults__", function.__defaults__, name, traced=False)
        for key, value in (function.__kwdefaults__ or {}).items():
            self.admit(f"{source}.__kwdefaults__[{key!r}]", value, name, traced=False)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if id(frame.f_code) in self._functions else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        line = bytecode.lines_of(frame.f_code).get(frame.f_lineno)
        if event != "line" or line is None:
            return self._on_line
        if line.effect is not None:
            raise Unproven(f"it {line.effect}")
        beside = {path[0] for path in line.globals}
        for path in line.globals:
            self._read(*self._global(frame.f_globals, path[0]), path, beside)
        for function in list(self._functions[id(frame.f_code)]):
            cells = dict(
                zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            )
            if changed := cells.keys() & line.changed_cells:
                raise Unproven(f"it changes the variable {changed.pop()}")
            for path in line.cells:
                if (cell := cells.get(path[0])) is not None:
                    source = f"{self._guards.constant(cell)}.cell_contents"
                    self._read(source, cell.cell_contents, False, path, beside)
        if "super" in beside:
            self._inherit(frame, line.inherited)
        return self._on_line

    def _global(self, namespace: dict[str, Any], name: str) -> tuple[str, Any, bool]:
        """Its source, its value, and whether torch.compile can trace that source."""
        constant = self._guards.constant
        if name not in namespace:
            self._guards.require(f"{name!r} not in {constant(namespace)}", traced=False)
            if not hasattr(builtins, name):
                raise Unproven(f"it uses {name}, which is not defined")
            namespace = vars(builtins)
        home = sys.modules.get(namespace.get("__name__", ""))
        if getattr(home, "__dict__", None) is namespace:
            return f"{constant(home)}.{name}", namespace[name], True
        return f"{constant(namespace)}[{name!r}]", namespace[name], False

    def _read(
        self, source: str, value: Any, traced: bool, path: list[str], beside: set[str]
    ) -> None:
        name = ".".join(path)
        for attribute in path[1:]:
            is_instance = is_plain_object(value)
            if not is_instance and not isinstance(value, (ModuleType, type, FunctionType)):
                break
            self._guards.require_same(source, value, traced=False)
            found = inspect.getattr_static(value, attribute, None)
            if isinstance(found, property) or (found is None and not hasattr(value, attribute)):
                raise Unproven(f"it uses {name}, whose effect foldnorm cannot tell")
            source, traced = f"{self._guards.constant(value)}.{attribute}", True
            value = getattr(value, attribute)
        if _is_only_looked_at(value, beside):
            self._guards.require_same(source, value, traced=False)
        else:
            self.admit(source, value, name, traced)

    def _inherit(self, frame: FrameType, names: list[str]) -> None:
        classes = self._classes_of(frame.f_locals.get(next(iter(frame.f_code.co_varnames), "")))
        if not names or not classes:
            raise Unproven("it uses super(), whose effect foldnorm cannot tell")
        for name in names:
            for base in classes:
                if name in vars(base):
                    source = f"{self._guards.constant(base)}.{name}"
                    self.admit(source, getattr(base, name), f"super().{name}")
                else:
                    self._guards.require_no_new_member(base)


def _is_builtin_error(value: object) -> bool:
    is_error = isinstance(value, type) and issubclass(value, Exception)
    return is_error and value.__module__ == "builtins"


def _is_only_looked_at(value: object, beside: set[str]) -> bool:
    """Whether a class or a Python module is named for a test, and not to be called or read."""
    if isinstance(value, ModuleType):
        return "hasattr" in beside and value.__name__.partition(".")[0] == "torch"
    if not isinstance(value, type) or id(value) in _PURE or not beside & {"isinstance", "super"}:
        return False
    return value is Tensor or not issubclass(value, Tensor)  # a trace has no subclasses
