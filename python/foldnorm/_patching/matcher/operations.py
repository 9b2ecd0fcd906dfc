"""The tensor that traced code gets. It applies the rules, and refuses all that has none."""

from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foldnorm._patching.matcher import rules
from foldnorm._patching.matcher.algebra import Unproven
from foldnorm._patching.matcher.sizes import Size
from foldnorm._patching.matcher.trace import INPUT, Memory, Value

_RULES = rules.ARITHMETIC | rules.VIEWS
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_BINARY = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_OPERATORS = (
    {"__neg__": "neg", "__radd__": "add", "__rmul__": "mul"}
    | {f"__{symbol}__": name for symbol, name in _BINARY.items()}
    | {f"__i{symbol}__": f"{name}_" for symbol, name in _BINARY.items()}
    | {name: name for name in _RULES if name.startswith("__")}
)
_READS_VALUES = ("__bool__", "__float__", "__int__", "__index__", "item", "tolist")


def is_operation(function: object) -> bool:
    """Whether this is PyTorch's own function, and has a rule. A wrapper of its name is not."""
    if isinstance(function, FunctionType):
        is_pytorchs = function.__globals__ is vars(functional)
    elif isinstance(function, BuiltinFunctionType):
        is_pytorchs = function.__module__ in ("torch", "torch._C._nn")
    else:
        return False
    return is_pytorchs and has_rule(function.__name__)


def has_rule(name: str) -> bool:
    return _without_underscore(name) in _RULES


def _without_underscore(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


def _refusal(name: str) -> Unproven:
    if name in _READS_VALUES:
        return Unproven("what it computes depends on the values in a tensor")
    return Unproven(f"it uses {name.strip('_')}, which none of foldnorm's formulas does")


class Symbolic(Tensor):
    _value: Value

    @staticmethod
    def of(value: Value) -> "Symbolic":
        tensor = torch.empty(0, device="cpu").as_subclass(Symbolic)
        tensor._value = value
        return tensor

    @staticmethod
    def value_of(tensor: object) -> Value:
        if type(tensor) is not Symbolic:
            raise Unproven("its result is not a tensor that it computed")
        value = tensor._value
        if value.writes_seen != value.memory.writes:
            raise Unproven("it changes a tensor in place, and then uses a view of it")
        return value

    def __getattribute__(self, name: str) -> Any:
        if name in ("_value", "__class__", "__torch_function__", "__torch_dispatch__"):
            return object.__getattribute__(self, name)
        if name in _PROPERTIES:
            return _PROPERTIES[name](self._value)
        if name in _QUESTIONS:
            return partial(_QUESTIONS[name], self._value)
        if has_rule(name):
            return partial(_apply, name, getattr(Tensor, name), self)
        raise _refusal(name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _apply(func.__name__, func, *args, **(kwargs or {}))


def _operator(name: str) -> Callable[..., Any]:
    return lambda *arguments: _apply(name, getattr(Tensor, name), *arguments)


for _special, _name in _OPERATORS.items():
    setattr(Symbolic, _special, _operator(_name))


def _shape(x: Value) -> tuple[Any, ...]:
    sizes = x.trace.sizes
    return tuple(sizes.number(sizes.length(each)) for each in x.dimensions)


def _size(x: Value, dim: int | None = None) -> Any:
    return _shape(x) if dim is None else _shape(x)[dim]


def _count(x: Value) -> Any:
    return x.trace.sizes.number(x.trace.sizes.length(sum(x.dimensions, ())))


def _device(x: Value) -> torch.device:
    rules.note_device(x)
    return x.trace.device


def _is_contiguous(x: Value, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    if x is not x.trace.input:
        raise _refusal("is_contiguous")
    answer = x.sample.is_contiguous(memory_format=memory_format)
    return x.trace.contiguity.setdefault(memory_format, answer)


_PROPERTIES: dict[str, Callable[[Value], Any]] = {
    "dtype": lambda x: x.sample.dtype,
    "device": _device,
    "is_cuda": lambda x: _device(x).type == "cuda",
    "is_cpu": lambda x: _device(x).type == "cpu",
    "ndim": lambda x: len(x.dimensions),
    "shape": _shape,
}
_QUESTIONS: dict[str, Callable[..., Any]] = {
    "dim": _PROPERTIES["ndim"],
    "size": _size,
    "numel": _count,
    "is_floating_point": lambda x: x.sample.is_floating_point(),
    "is_contiguous": _is_contiguous,
}


def _apply(name: str, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    plain = _without_underscore(name)
    if plain not in _RULES:
        raise _refusal(name)
    if "input" in options:
        arguments = (options.pop("input"), *arguments)
    given = [_unwrapped(each) for each in arguments]
    named = {_SYNONYMS.get(key, key): _unwrapped(each) for key, each in options.items()}
    is_in_place = named.pop("inplace", False) or plain != name
    try:
        found = _RULES[plain](*given, **named)
    except (TypeError, AttributeError):
        raise Unproven(f"it gives {name} arguments that none of foldnorm's formulas has") from None
    first = next(each for each in (*given, *named.values()) if isinstance(each, Value))
    if is_in_place:
        _check_may_write(first, found)

    if isinstance(found, rules.Result) and found.sample_arguments is not None:
        given[1:] = found.sample_arguments
        named = named if plain in rules.VIEWS else {}
    if "device" in named:
        named["device"] = first.trace.sample_device
    samples = {key: _sample(each) for key, each in named.items()}
    sample = first.trace.sample_of(partial(function, *map(_sample, given), **samples))

    if isinstance(found, list):
        pairs = zip(found, sample, strict=True)
        return tuple(Symbolic.of(_result(first, *pair, is_view=False)) for pair in pairs)
    result = _result(first, found, sample, is_view=plain in rules.VIEWS)
    if not is_in_place:
        return Symbolic.of(result)
    _write(first, result)
    return arguments[0]


def _unwrapped(argument: Any) -> Any:
    return Symbolic.value_of(argument) if isinstance(argument, Tensor) else argument


def _sample(argument: Any) -> Any:
    if isinstance(argument, Value):
        return argument.sample
    return 1.0 if isinstance(argument, Size) else argument


def _result(first: Value, found: rules.Result, sample: Any, is_view: bool) -> Value:
    trace = first.trace
    if not isinstance(sample, Tensor) or sample.dim() != len(found.dimensions):
        raise Unproven("it reshapes a tensor as none of foldnorm's formulas does")
    if is_view and sample.dtype == first.sample.dtype:
        memory = first.memory
    else:
        memory = Memory()
        if sample.is_floating_point() or first.sample.is_floating_point():  # a counter is neither
            trace.rounded_to.add(sample.dtype)
    result = Value(trace, found.expression, found.dimensions, sample, memory, memory.writes)
    if torch.is_grad_enabled() != trace.records_gradients:
        if not trace.records_gradients:
            raise Unproven("it turns gradients on")
        result.expression = rules.detached(result).expression
    return result


def _check_may_write(target: Value, found: rules.Result) -> None:
    owner, sizes = target.memory.owner, target.trace.sizes
    if owner == INPUT.name:
        raise Unproven("it changes its input")
    if owner is not None and target is not target.trace.operands[owner]:
        raise Unproven(f"it changes its {owner}")
    if [*map(sizes.placed, found.dimensions)] != [*map(sizes.placed, target.dimensions)]:
        raise Unproven("it changes the shape of a tensor in place")


def _write(target: Value, result: Value) -> None:
    target.expression = result.expression
    target.memory.writes += 1
    target.writes_seen += 1
    if target.memory.owner is not None:
        target.trace.updates[target.memory.owner] = result.expression
