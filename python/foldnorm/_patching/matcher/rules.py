"""What each of PyTorch's operations means, by its name. Each rule takes PyTorch's arguments, with
a `Value` for each tensor. An operation or an argument that is not here ends the proof."""

import operator
from collections.abc import Callable, Hashable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from foldnorm._patching import formulas
from foldnorm._patching.matcher import algebra
from foldnorm._patching.matcher.algebra import Expression, Unproven, applied
from foldnorm._patching.matcher.sizes import CHANNELS, GROUP, MEMBER, Dimensions, as_expression
from foldnorm._patching.matcher.trace import INPUT, Value, sample_shape


class Result(NamedTuple):
    expression: Expression
    dimensions: Dimensions
    # For an operation that takes sizes: its arguments after the first, fitted to the samples.
    sample_arguments: tuple[Any, ...] | None = None


Rule = Callable[..., Any]


def _elementwise(function: Callable[..., Expression], *operands: Any) -> Result:
    values = [each for each in operands if isinstance(each, Value)]
    dimensions = values[0].trace.sizes.broadcast(*(each.dimensions for each in values))
    arguments = [a.expression if isinstance(a, Value) else as_expression(a) for a in operands]
    return Result(function(*arguments), dimensions)


def _unary(function: Callable[[Expression], Expression]) -> Rule:
    return lambda x: _elementwise(function, x)


def _binary(function: Callable[[Expression, Expression], Expression]) -> Rule:
    return lambda x, other: _elementwise(function, x, other)


def _power(x: Value, exponent: Any) -> Result:
    if not isinstance(exponent, Real):
        raise TypeError
    return _elementwise(lambda base: base ** float(exponent), x)


def _opaque(name: str) -> Rule:
    """For an elementwise function of one tensor, whatever its options."""

    def rule(x: Value, *arguments: Any, **options: Any) -> Result:
        given = [*enumerate(arguments), *options.items()]
        if not all(isinstance(each, (Real, str, type(None))) for _, each in given):
            raise TypeError
        return Result(applied(name, x.expression, options=str(given or "")), x.dimensions)

    return rule


def _gelu(x: Value, approximate: str = "none") -> Any:
    return _opaque("gelu" if approximate == "none" else f"gelu ({approximate})")(x)


def _dropout(x: Value, p: float, training: bool) -> Result:
    if training and p:
        raise Unproven("it applies dropout")
    return _same(x)


def _same(x: Value, *, memory_format: torch.memory_format | None = None) -> Result:
    return Result(x.expression, x.dimensions)


def detached(x: Value) -> Result:
    stops = x.trace.records_gradients
    return Result(applied("detach", x.expression) if stops else x.expression, x.dimensions)


def note_device(x: Value) -> None:
    """The operands are said to be on the input's device, which each call must then check."""
    x.trace.assumes_one_device |= INPUT not in x.expression.atoms()


def _cast(x: Value, *arguments: Any, **options: Any) -> Result:
    """A cast only rounds. The matcher judges the dtypes that were rounded to."""
    fitted = []
    for each in (*arguments, *options.values()):
        if isinstance(each, Value):
            note_device(each)
            note_device(x)
        elif isinstance(each, (torch.device, str)) or type(each) is int:
            if torch.device(each) != x.trace.device:
                raise Unproven("it moves a tensor to another device")
            note_device(x)
            each = x.trace.sample_device
        fitted.append(each)
    return Result(x.expression, x.dimensions, tuple(fitted[: len(arguments)]))


def _listed(arguments: Sequence[Any]) -> Sequence[Any]:
    """PyTorch takes both `f(a, b)` and `f((a, b))`."""
    is_packed = len(arguments) == 1 and isinstance(arguments[0], (tuple, list))
    return arguments[0] if is_packed else arguments


def _indices(x: Value, dims: Any) -> list[int]:
    return [range(len(x.dimensions))[each] for each in _listed([dims])]


def _axes(x: Value, indices: Sequence[int]) -> frozenset[Hashable]:
    return frozenset(x.trace.sizes.placed(sum((x.dimensions[i] for i in indices), ())))


def _reduced(x: Value, dim: Any, keepdim: bool) -> tuple[frozenset[Hashable], Dimensions]:
    indices = ([] if dim is None else _indices(x, dim)) or range(len(x.dimensions))
    left = [() if i in indices else each for i, each in enumerate(x.dimensions)]
    kept = tuple(each for i, each in enumerate(left) if keepdim or i not in indices)
    return _axes(x, indices), kept


def _mean(x: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Result:
    axes, dimensions = _reduced(x, dim, keepdim)
    return Result(algebra.mean(x.expression, axes), dimensions)


def _sum(x: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Result:
    axes, dimensions = _reduced(x, dim, keepdim)
    return Result(algebra.mean(x.expression, axes) * x.trace.sizes.length(axes), dimensions)


def _variance(
    x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Result:
    if isinstance(dim, bool):  # it is `unbiased`, of another overload
        raise TypeError
    axes, dimensions = _reduced(x, dim, keepdim)
    variance, count = algebra.variance(x.expression, axes), x.trace.sizes.length(axes)
    if lost := int(unbiased) if correction is None else correction:
        variance = variance * count / (count - lost)
    return Result(variance, dimensions)


def _deviation(*arguments: Any, **options: Any) -> Result:
    variance = _variance(*arguments, **options)
    return Result(variance.expression**0.5, variance.dimensions)


def _variance_and_mean(x: Value, dim: Any = None, *arguments: Any, **options: Any) -> list[Result]:
    variance = _variance(x, dim, *arguments, **options)
    return [variance, Result(_mean(x, dim).expression, variance.dimensions)]


def _affine(x: Value, z: Expression, along: Dimensions, weight: Any, bias: Any) -> Expression:
    for operand, function in ((weight, operator.mul), (bias, operator.add)):
        if operand is not None:
            x.trace.sizes.broadcast(along, operand.dimensions)
            z = function(z, operand.expression)
    return z


def _row_norm(
    x: Value, shape: Sequence[Any], weight: Any, bias: Any, eps: float, centered: bool
) -> tuple[Expression, list[int]]:
    rows = x.dimensions[-len(shape) :]
    for dimension, size in zip(rows, shape, strict=True):
        x.trace.sizes.assume(x.trace.sizes.length(dimension), size)
    z = algebra.standardized(x.expression, _axes(x, range(-len(shape), 0)), eps, centered)
    return _affine(x, z, rows, weight, bias), sample_shape(rows)


def _fitted(operand: Value | None, shape: list[int]) -> torch.Tensor | None:
    """An operand of size 1 has a sample of size 1, though the input's is larger."""
    if operand is None:
        return None
    if len(operand.dimensions) != len(shape):
        raise ValueError(f"an operand has {len(operand.dimensions)} dimensions, not {len(shape)}")
    return operand.sample.expand(shape)


def _check_unbroadcast(x: Value, along: Dimensions, *operands: Value | None) -> None:
    """PyTorch's norms do not broadcast their operands."""
    sizes = x.trace.sizes
    for operand in filter(None, operands):
        for own, theirs in zip(along, operand.dimensions, strict=False):
            sizes.assume(sizes.length(own), sizes.length(theirs))


def _layer_norm(
    x: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Result:
    result, shape = _row_norm(x, normalized_shape, weight, bias, eps, centered=True)
    return Result(result, x.dimensions, (shape, _fitted(weight, shape), _fitted(bias, shape), eps))


def _rms_norm(x: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Result:
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.sample.dtype, torch.float32)).eps
    result, shape = _row_norm(x, normalized_shape, weight, None, eps, centered=False)
    return Result(result, x.dimensions, (shape, _fitted(weight, shape), eps))


def _group_norm(
    x: Value, num_groups: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Result:
    if x.dimensions[1] != CHANNELS or not isinstance(num_groups, Integral):
        raise Unproven("its groups are not of the input's second dimension")
    sizes, shape = x.trace.sizes, sample_shape((CHANNELS,))
    sizes.assume(sizes.length([GROUP]), num_groups)
    _check_unbroadcast(x, (CHANNELS,), weight, bias)
    axes = _axes(x, range(2, len(x.dimensions))) | {MEMBER}
    z = algebra.standardized(x.expression, axes, eps, centered=True)
    fitted = (*sample_shape(((GROUP,),)), _fitted(weight, shape), _fitted(bias, shape), eps)
    return Result(_affine(x, z, (CHANNELS,), weight, bias), x.dimensions, fitted)


def _with_running(
    kind: type[formulas.RunningNorm], x: Value, operands: Sequence[Any], *settings: Any
) -> Result:
    (mean, variance, weight, bias), (measures, momentum, eps) = operands, settings
    if not isinstance(momentum, Real):
        raise TypeError
    if x.dimensions != x.trace.sizes.input:
        raise Unproven("its channels are not those of the input")
    _check_unbroadcast(x, (CHANNELS,), mean, variance, weight, bias)
    x.trace.sizes.broadcast((CHANNELS,), *(e.dimensions for e in (mean, variance) if e is not None))
    if measures:
        if x.trace.measured is not None or x.expression != x.trace.input.expression:
            raise Unproven("it takes statistics twice, or not of its input")
        x.trace.measured = (
            kind,
            formulas.Running(_moved(mean), _moved(variance), True, float(momentum)),
        )
        z = algebra.standardized(x.expression, kind.axes(len(x.dimensions)), eps, True)
    else:
        z = algebra.frozen(x.expression, mean.expression, variance.expression, eps)
    fitted = [_fitted(each, sample_shape((CHANNELS,))) for each in (mean, variance, weight, bias)]
    copies = [each if each is None else each.clone() for each in fitted]  # they may be written
    result = _affine(x, z, (CHANNELS,), weight, bias)
    return Result(result, x.dimensions, (*copies, measures, momentum, eps))


def _moved(statistic: Value | None) -> str | None:
    """Its name. Whatever reads it afterwards matches no formula."""
    if statistic is None:
        return None
    name, trace = statistic.memory.owner, statistic.trace
    if name is None or trace.operands.get(name) is not statistic or name in trace.updates:
        raise Unproven("its running statistics are not tensors of its own")
    statistic.expression = trace.updates[name] = applied("moved", statistic.expression)
    statistic.memory.writes += 1
    statistic.writes_seen += 1
    return name


def _instance_norm(
    x: Value,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Result:
    operands = (running_mean, running_var, weight, bias)
    return _with_running(formulas.InstanceNorm, x, operands, use_input_stats, momentum, eps)


def _batch_norm(
    x: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Result:
    operands = (running_mean, running_var, weight, bias)
    return _with_running(formulas.BatchNorm, x, operands, training, momentum, eps)


def _normalize(x: Value, p: Any = 2, dim: Any = 1, eps: float = 1e-12, out: Any = None) -> Result:
    if p != 2 or out is not None or not isinstance(eps, Real):
        raise Unproven("it normalizes by another length than the Euclidean")
    return Result(algebra.normalized(x.expression, _axes(x, _indices(x, dim)), eps), x.dimensions)


def _resized(x: Value, dimensions: Dimensions) -> Result:
    return Result(x.expression, dimensions, (sample_shape(dimensions),))


def _reshape(x: Value, *shape: Any) -> Result:
    return _resized(x, x.trace.sizes.reshaped(x.dimensions, _listed(shape)))


def _reshape_as(x: Value, other: Value) -> Result:
    sizes = x.trace.sizes
    shape = [sizes.number(sizes.length(each)) for each in other.dimensions]
    return Result(x.expression, sizes.reshaped(x.dimensions, shape))


def _expand(x: Value, *shape: Any) -> Result:
    return _resized(x, x.trace.sizes.expanded(x.dimensions, _listed(shape)))


def _flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Result:
    (start, end), own = _indices(x, (start_dim, end_dim)), x.dimensions
    return Result(x.expression, (*own[:start], sum(own[start : end + 1], ()), *own[end + 1 :]))


def _permute(x: Value, *dims: Any) -> Result:
    return Result(x.expression, tuple(x.dimensions[i] for i in _listed(dims)))


def _transpose(x: Value, dim0: int, dim1: int) -> Result:
    order = list(range(len(x.dimensions)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(x, order)


def _move(x: Value, source: Any, destination: Any) -> Result:
    moved = dict(zip(_indices(x, destination), _indices(x, source), strict=True))
    everything = range(len(x.dimensions))
    others = (i for i in everything if i not in moved.values())
    return _permute(x, [moved[i] if i in moved else next(others) for i in everything])


def _unsqueeze(x: Value, dim: int) -> Result:
    at = range(len(x.dimensions) + 1)[dim]
    return Result(x.expression, (*x.dimensions[:at], (), *x.dimensions[at:]))


def _index(x: Value, index: Any) -> Result:
    """Only an index that adds dimensions, such as `[:, None, None]`."""
    entries = index if isinstance(index, tuple) else (index,)
    wholes = [each for each in entries if each is not None and each is not ...]
    if any(type(each) is not slice or each != slice(None) for each in wholes):
        raise Unproven("it picks elements out of a tensor")
    left, dimensions = list(x.dimensions), list[Any]()
    for entry in entries:
        count = len(x.dimensions) - len(wholes) if entry is ... else int(entry is not None)
        dimensions += [()] if entry is None else left[:count]
        del left[:count]
    return Result(x.expression, (*dimensions, *left))


_maximum = _binary(lambda a, b: applied("maximum", a, b))
_divide = _binary(operator.truediv)

# No formula has most of these, but an EvoNorm's activation may, and the report can name them.
_OPAQUE = (
    *("relu", "sigmoid", "abs", "celu", "clamp", "clamp_max", "clamp_min", "clip", "elu", "erf"),
    *("exp", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_sigmoid"),
    *("mish", "relu6", "selu", "softplus", "softshrink", "softsign", "tanh", "tanhshrink"),
)
ARITHMETIC: dict[str, Rule] = {name: _opaque(name) for name in _OPAQUE} | {
    "add": lambda x, other, *, alpha=1: _elementwise(lambda a, b, c: a + b * c, x, other, alpha),
    "sub": lambda x, other, *, alpha=1: _elementwise(lambda a, b, c: a - b * c, x, other, alpha),
    "__rsub__": _binary(lambda a, b: b - a),
    "mul": _binary(operator.mul),
    "div": _divide,
    "true_divide": _divide,
    "__rtruediv__": _binary(lambda a, b: b / a),
    "addcmul": lambda x, a, b: _elementwise(lambda x, a, b: x + a * b, x, a, b),
    "neg": _unary(lambda a: a * -1),
    "pow": _power,
    "square": lambda x: _power(x, 2),
    "sqrt": lambda x: _power(x, 0.5),
    "rsqrt": lambda x: _power(x, -0.5),
    "reciprocal": lambda x: _power(x, -1),
    "maximum": _maximum,
    "max": lambda x, other: _maximum(x, other if isinstance(other, Value) else None),
    "silu": _unary(lambda a: a * applied("sigmoid", a)),
    "gelu": _gelu,
    "prelu": lambda x, weight: Result(
        applied("prelu", x.expression, weight.expression), x.dimensions
    ),
    "copy": _binary(lambda _, source: source),
    "clone": _same,
    "mean": _mean,
    "sum": _sum,
    "var": _variance,
    "std": _deviation,
    "var_mean": _variance_and_mean,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "batch_norm": _batch_norm,
    "normalize": _normalize,
}
# Their result may share its memory with their first argument, unless it has another dtype.
VIEWS: dict[str, Rule] = dict.fromkeys(("to", "type", "type_as"), _cast) | {
    **dict.fromkeys(("float", "double", "half", "bfloat16", "contiguous"), _same),
    "detach": detached,
    "dropout": _dropout,
    "view": _reshape,
    "reshape": _reshape,
    "view_as": _reshape_as,
    "reshape_as": _reshape_as,
    "expand": _expand,
    "expand_as": _binary(lambda own, _: own),
    "flatten": _flatten,
    "permute": _permute,
    "transpose": _transpose,
    "movedim": _move,
    "unsqueeze": _unsqueeze,
    "__getitem__": _index,
}
