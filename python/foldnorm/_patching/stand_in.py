"""What a module's `forward` gets for `self` in a proof. Each attribute that it reads is guarded,
and the module itself cannot be reached."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from foldnorm._patching.guards import MODULE, Guards
from foldnorm._patching.matcher import Symbolic, Trace, Unproven, Value
from foldnorm._patching.matcher.algebra import Expression
from foldnorm._patching.modes import current_modes
from foldnorm._patching.observers import GLOBAL_HOOKS, HOOKS, PLAIN_TENSORS, can_reach_kernels
from foldnorm._patching.watch import Watch, is_plain_object

_MISSING = object()
_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class Supposed:
    """Stands for the module's own state, to prove a case before the module is in it."""

    dtype: torch.dtype
    training: bool


@dataclass(frozen=True)
class _Place:
    """An object, the source that gives it in a check, and its name in the module."""

    target: Any
    source: str
    name: str

    def name_of(self, attribute: str) -> str:
        return f"{self.name}.{attribute}".lstrip(".")


class _StandIn:
    def __init__(self, run: "Run", place: _Place) -> None:
        object.__setattr__(self, "parts", (run, place))

    def __getattribute__(self, name: str) -> Any:
        run, place = _parts(self)
        # `isinstance` and `super` believe `__class__`.
        return type(place.target) if name == "__class__" else run.read(self, place, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        run, place = _parts(self)
        return run.call_child(self, place, arguments, options)

    def __bool__(self) -> bool:
        kind = type(_parts(self)[1].target)
        if hasattr(kind, "__len__") or hasattr(kind, "__bool__"):
            _StandIn._refuse(self)
        return True

    def _refuse(self, *_: object) -> NoReturn:
        raise Unproven(f"it uses {_parts(self)[1].name or 'self'} as more than its attributes")

    __eq__ = __hash__ = __len__ = __iter__ = __getitem__ = __str__ = __repr__ = _refuse


def _parts(stand_in: _StandIn) -> tuple["Run", _Place]:
    parts: tuple[Run, _Place] = object.__getattribute__(stand_in, "parts")
    return parts


@dataclass
class Run:
    """One symbolic run of a module, as an instance of `original`.

    If it `enters_children`, their code is proved with the module's. If not, they must all come
    last, one after the other, so that they can simply be called on the formula's result.
    """

    guards: Guards
    trace: Trace
    original: type[Module]
    supposed: Supposed | None
    enters_children: bool
    has_called_child: bool = False
    sources: dict[str, str] = field(default_factory=dict)  # of tensors and children, by name
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    gates: dict[Expression, str] = field(default_factory=dict)  # what children gave for the input
    tail: list[str] = field(default_factory=list)  # the children that were not entered

    def __post_init__(self) -> None:
        self._watch = Watch(self.guards, self._classes_of)
        self._modes = current_modes()
        self._read: dict[tuple[str, str], Any] = {}
        self._lent_lists: list[tuple[str, list[Any], list[Any]]] = []
        self._before_tail: Value | None = None
        self._writes_before_tail = 0
        self._after_tail: _Unknown | None = None

    def result(self, module: Module) -> Value:
        """What the module computes, up to its tail."""
        forward = self.original.forward
        stand_in = self._stand_in(_Place(module, MODULE, ""))
        self._watch.admit(f"{self.guards.constant(self.original)}.forward", forward, "its forward")
        with self._watch.watching():
            output = forward(stand_in, Symbolic.of(self.trace.input))
        if current_modes() != self._modes:
            raise Unproven("it leaves autocast or gradients switched")
        for name, lent, own in self._lent_lists:
            if lent != own:
                raise Unproven(f"it changes its {name}")
        if self._before_tail is None:
            return Symbolic.value_of(output)
        is_changed = self._before_tail.memory.writes != self._writes_before_tail
        if output is not self._after_tail or is_changed:
            raise Unproven(f"it goes on computing after its {self.tail[-1]}")
        return self._before_tail

    def _stand_in(self, place: _Place) -> _StandIn:
        self.guards.require(f"type({place.source}) is {self.guards.constant(type(place.target))}")
        return _StandIn(self, place)

    def _classes_of(self, value: object) -> tuple[type, ...]:
        if type(value) is not _StandIn:
            return ()
        place = _parts(value)[1]
        return (type(place.target) if place.name else self.original).__mro__[:-1]

    def read(self, stand_in: _StandIn, place: _Place, name: str) -> Any:
        if (place.name, name) not in self._read:
            self._read[place.name, name] = self._look_up(stand_in, place, name)
        found = self._read[place.name, name]
        if found is _MISSING:
            raise AttributeError(f"{type(place.target).__name__} has no attribute {name!r}")
        return found

    def _look_up(self, stand_in: _StandIn, place: _Place, name: str) -> Any:
        """In Python's order, and then in that of `Module.__getattr__`."""
        guards, kind, own = self.guards, type(place.target), vars(place.target)
        if not name.isidentifier() or _overrides(kind, "__getattribute__"):
            raise Unproven(f"it looks {place.name_of(name)} up in a way of its own")
        if name == "training" and self.supposed is not None:
            return self.supposed.training
        inherited = inspect.getattr_static(kind, name, _MISSING)
        in_class = f"{guards.constant(kind)}.{name}"
        if isinstance(inherited, property):
            self._watch.admit(f"{in_class}.fget", inherited.fget, place.name_of(name))
            return inherited.__get__(stand_in)
        is_method = isinstance(inherited, (FunctionType, staticmethod))
        if name in own or (inherited is not _MISSING and not is_method):
            if hasattr(inherited, "__get__") and not is_method:
                raise Unproven(f"it looks {place.name_of(name)} up in a way of its own")
            return self._lent(own.get(name, inherited), f"{place.source}.{name}", place, name)
        guards.require(f"{name!r} not in {guards.fetch(f'{place.source}.__dict__')}")
        if is_method:
            function = getattr(kind, name)
            self._watch.admit(in_class, function, place.name_of(name))
            return function if function is not inherited else MethodType(function, stand_in)
        if _overrides(kind, "__getattr__"):
            raise Unproven(f"it looks {place.name_of(name)} up in a way of its own")
        for base in kind.__mro__:
            if base not in Module.__mro__:
                guards.require_no_new_member(base)
        tables = _TABLES if isinstance(place.target, Module) else ()
        for table in tables:
            if name in own[table]:
                source = f"{guards.fetch(f'{place.source}.{table}')}[{name!r}]"
                return self._lent(own[table][name], source, place, name)
        for table in tables:
            guards.require(f"{name!r} not in {place.source}.{table}")
        return _MISSING

    def _lent(self, value: Any, source: str, owner: _Place, attribute: str) -> Any:
        """What the code gets for an attribute's value."""
        name = owner.name_of(attribute)
        if isinstance(value, (Tensor, Module)) or is_plain_object(value):
            place = _Place(value, self.guards.fetch(source), name)
            self.sources[name] = place.source
            return self._tensor(place) if isinstance(value, Tensor) else self._stand_in(place)
        if type(value) is list:
            self.guards.require(f"type({source}) is list")
            self._watch.admit(f"tuple({source})", tuple(value), name)
            self._lent_lists.append((name, lent := list(value), value))
            return lent
        self._watch.admit(source, value, name)
        return value

    def _tensor(self, place: _Place) -> Symbolic:
        guards, tensor, kind = self.guards, place.target, type(place.target)
        kinds = PLAIN_TENSORS if kind in PLAIN_TENSORS else (kind,)
        guards.require(f"type({place.source}) in {guards.constant(kinds)}")
        if not can_reach_kernels(kind):
            raise Unproven(f"its {place.name} is a {kind.__name__}, with operators of its own")
        shape = self.shapes[place.name] = tuple(map(int, tensor.shape))
        guards.require(f"{place.source}.dtype is {guards.constant(tensor.dtype)}")
        guards.require(f"{place.source}.shape == {shape}")
        supposed = self.supposed if tensor.is_floating_point() else None
        dtype = tensor.dtype if supposed is None else supposed.dtype
        return Symbolic.of(self.trace.operand(place.name, shape, dtype))

    def call_child(
        self, stand_in: _StandIn, place: _Place, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if not place.name or not isinstance(place.target, Module):
            raise Unproven(f"it calls {place.name or 'itself'}")
        self.has_called_child = True
        can_be_repeated = len(arguments) == 1 and not options and current_modes() == self._modes
        if not self.enters_children:
            if not can_be_repeated:
                raise Unproven(f"it calls its {place.name} with options, or in another mode")
            return self._add_to_tail(place, arguments[0])
        self._check_only_forward_runs(place)
        forward: Callable[..., Any] = self.read(stand_in, place, "forward")
        output = forward(*arguments, **options)
        if can_be_repeated and Symbolic.value_of(arguments[0]) is self.trace.input:
            self.gates[Symbolic.value_of(output).expression] = place.name
        return output

    def _add_to_tail(self, place: _Place, argument: Any) -> "_Unknown":
        if self._before_tail is None:
            self._before_tail = Symbolic.value_of(argument)
            self._writes_before_tail = self._before_tail.memory.writes
        elif argument is not self._after_tail:
            raise Unproven(f"its {place.name} does not simply follow its {self.tail[-1]}")
        self.tail.append(place.name)
        self._after_tail = _Unknown()
        return self._after_tail

    def _check_only_forward_runs(self, place: _Place) -> None:
        guards, kind = self.guards, type(place.target)
        if _overrides(kind, "__call__") or _overrides(kind, "_call_impl"):
            raise Unproven(f"its {place.name} is called in a way of its own")
        guards.require_no_new_member(kind)
        home = torch.nn.modules.module
        own = guards.fetch(f"{place.source}.__dict__")
        tables = [(f"{own}[{name!r}]", getattr(place.target, name)) for name in HOOKS]
        tables += [(f"{guards.constant(home)}.{n}", getattr(home, n)) for n in GLOBAL_HOOKS]
        for source, hooks in tables:
            guards.require(source if hooks else f"not {source}")
            if hooks:
                raise Unproven(f"its {place.name} has hooks")


def _overrides(kind: type, name: str) -> bool:
    """Whether a class written in Python, other than `Module`, defines the method."""
    defined = (vars(base).get(name) for base in kind.__mro__ if base is not Module)
    return any(each is not None and not inspect.ismethoddescriptor(each) for each in defined)


class _Unknown:
    """The result of a child that was not entered. It can only be passed on."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unproven("it goes on computing after a child whose effect foldnorm cannot tell")

    __getattribute__ = __bool__ = __eq__ = __hash__ = _refuse
