"""The operators on DTensors. Each rank works on its shard, after a gather of what it must fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

LocalCall = Callable[..., Any]
# For each dimension of an operand: the result's dimension that it runs along, or None if every
# rank needs it whole.
Axes = Sequence[int | None]
_REDUCTION = 9  # among the arguments of `overlap_loss`


@dataclass(frozen=True)
class _Layout:
    data: dict[int, Axes]  # by argument; all other tensors are parameters
    result_shape: Sequence[int]
    sides: dict[int, Axes] = field(default_factory=dict)  # as data, but they may be plain tensors


def call(local_call: LocalCall, name: str, arguments: tuple[Any, ...]) -> Any:
    if name == "layer_norm_":
        x, shape, weight, bias, eps = arguments
        if torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments):
            raise RuntimeError(
                "foldnorm: layer_norm_ is for inference and has no gradient, but input, weight or "
                "bias requires grad. Call it under torch.no_grad(), or use layer_norm"
            )
        out_of_place = (x, None, shape, weight, bias, eps, True, 0.0, x.dtype)
        return x.copy_(call(local_call, "row_norm", out_of_place)[0])
    if name == "overlap_loss" and arguments[_REDUCTION] in ("mean", "sum"):
        return _reduced_loss(local_call, arguments)
    if name == "pairwise_tanimoto" and arguments[1] is None:
        arguments = (arguments[0], arguments[0], arguments[2])
    if name not in _LAYOUTS:
        raise TypeError(f"foldnorm: {name} takes no DTensor; pass it full_tensor() or to_local()")
    return _call_on_shards(local_call, name, arguments, _LAYOUTS[name](*arguments))


def _reduced_loss(local_call: LocalCall, arguments: tuple[Any, ...]) -> Tensor:
    before, reduction, terms = (
        arguments[:_REDUCTION],
        arguments[_REDUCTION],
        arguments[_REDUCTION + 1 :],
    )
    if not _has_entropy(terms):
        losses: Tensor = call(local_call, "overlap_loss", (*before, "none", *terms))
        return losses.sum() / losses.numel() if reduction == "mean" else losses.sum()
    _, _, overlap, _, _, include_background, weight, batch, eps = before
    sums = call(local_call, "overlap_loss", (*before, "unscored", *terms))
    weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
    scoring = (overlap, include_background, weight, batch, eps, reduction, *terms[:3])
    loss = torch.ops.foldnorm.score_overlap(sums.full_tensor(), *scoring)
    return DTensor.from_local(loss, sums.device_mesh)


def _has_entropy(terms: Sequence[Any]) -> bool:
    return len(terms) > 2 and terms[2] is not None


def _call_on_shards(
    local_call: LocalCall, name: str, arguments: tuple[Any, ...], layout: _Layout
) -> Any:
    if not all(isinstance(arguments[index], DTensor) for index in layout.data):
        raise TypeError(
            f"foldnorm: {name} got a DTensor beside input that is a plain tensor. Distribute the "
            "input too, or pass plain tensors only"
        )
    mesh = arguments[0].device_mesh
    if any(isinstance(each, DTensor) and each.device_mesh != mesh for each in arguments):
        raise ValueError(f"foldnorm: the DTensors of {name} must be on the same device mesh")
    split = [_split_axis(arguments, layout, mesh_dim) for mesh_dim in range(mesh.ndim)]

    def local(index: int, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        axes = list((layout.data | layout.sides).get(index, ()))
        placements: list[Placement] = [
            Shard(axes.index(axis)) if axis is not None and axis in axes else Replicate()
            for axis in split
        ]
        # What every rank has whole gets, from each, the gradient of its own shard.
        of_gradient = [
            Partial() if axis is not None and axis not in axes else placement
            for axis, placement in zip(split, placements, strict=True)
        ]
        if tuple(placements) != tensor.placements:
            tensor = tensor.redistribute(placements=placements)
        return tensor.to_local(grad_placements=of_gradient)

    def whole(result: Tensor) -> Tensor:
        shape = torch.Size(layout.result_shape)
        placements = [Replicate() if axis is None else Shard(axis) for axis in split]
        strides = _strides_like(result, shape)
        return DTensor.from_local(result, mesh, placements, shape=shape, stride=strides)

    results = local_call(
        name, *(local(i, a) if isinstance(a, Tensor) else a for i, a in enumerate(arguments))
    )
    return whole(results) if isinstance(results, Tensor) else [whole(each) for each in results]


def _split_axis(arguments: tuple[Any, ...], layout: _Layout, mesh_dim: int) -> int | None:
    for index, axes in layout.data.items():
        placement = arguments[index].placements[mesh_dim]
        if type(placement) is Shard and axes[placement.dim] is not None:
            return axes[placement.dim]
    return None


def _strides_like(result: Tensor, shape: torch.Size) -> tuple[int, ...]:
    """Results are dense, in some order of their dimensions."""
    order = list(range(len(shape)))
    if not result.is_contiguous():
        order.sort(key=lambda dim: -result.stride()[dim])
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * max(shape[dim], 1)
    return tuple(strides)


def _along(tensor: Tensor, dims: Sequence[int]) -> Axes:
    return [dim if dim in dims else None for dim in range(tensor.dim())]


def _broadcast(tensor: Tensor, shape: Sequence[int], axes: Axes) -> Axes:
    missing = len(shape) - tensor.dim()
    return [
        axes[missing + dim] if size == shape[missing + dim] else None
        for dim, size in enumerate(tensor.shape)
    ]


def _along_rows(arguments: Sequence[Any], row_dims: int, data: Sequence[int]) -> _Layout:
    """Every other tensor broadcasts against the first."""
    x = arguments[0]
    axes = _along(x, range(x.dim() - row_dims))
    tensors = {i: each for i, each in enumerate(arguments) if isinstance(each, Tensor)}
    sides = {
        i: _broadcast(each, x.shape, axes) for i, each in tensors.items() if each.dim() <= x.dim()
    }
    return _Layout({i: axes for i in data if i in tensors}, x.shape, sides)


def _rows(*arguments: Any) -> _Layout:
    return _along_rows(arguments, len(arguments[2]), (0, 1))


def _rotated_rows(*arguments: Any) -> _Layout:
    return _along_rows(arguments, 1, (0,))


def _channels(x: Tensor, *_: Any) -> _Layout:
    return _Layout({0: _along(x, (0, *range(2, x.dim())))}, x.shape)


def _images(arguments: Sequence[Any], first_side: int, dims: Sequence[int]) -> _Layout:
    """From `first_side` on come `input_bias`, `residual`, and the other sides."""
    x = arguments[0]
    data = {0: _along(x, dims)}
    for index, each in enumerate(arguments[first_side:], first_side):
        if each is not None and each.dim() > 1 and each.shape[:2] == x.shape[:2]:
            data[index] = _along(each, dims)
    return _Layout(data, x.shape)


def _groups(*arguments: Any) -> _Layout:
    return _images(arguments, 8, (0,))


def _instances(*arguments: Any) -> _Layout:
    return _images(arguments, 11, () if _moves_running(*arguments) else (0,))


def _batch(*arguments: Any) -> _Layout:
    training = arguments[5]
    return _images(arguments, 11, () if _moves_running(*arguments) or training else (0,))


def _moves_running(_x: Tensor, mean: Tensor | None, variance: Tensor | None, *rest: Any) -> bool:
    measures = rest[2]
    moved = [each for each in (mean, variance) if measures and each is not None]
    for each in moved:
        _check_replicated("running_mean" if each is mean else "running_var", each)
    return bool(moved)


def _check_replicated(name: str, running: Tensor) -> None:
    placements = getattr(running, "placements", ())
    if not all(placement.is_replicate() for placement in placements):
        raise ValueError(f"foldnorm: {name} is placed as {placements}, but must be replicated")


def _sample_evo_norm(x: Tensor, *rest: Any) -> _Layout:
    axes = _along(x, (0,))
    return _Layout({0: axes} if rest[-1] is None else {0: axes, len(rest): axes}, x.shape)


def _batch_evo_norm(x: Tensor, *rest: Any) -> _Layout:
    running_var, training = rest[4:6]
    if training:
        _check_replicated("running_var", running_var)
    return _Layout({0: _along(x, () if training else (0,))}, x.shape)


def _pair(x: Tensor, y: Tensor, dims: Sequence[int] | None, keepdim: bool) -> _Layout:
    shape = torch.broadcast_shapes(x.shape, y.shape)  # type: ignore[no-untyped-call]
    rank = len(shape)
    folded = range(min(1, rank - 1), rank) if dims is None else [d % max(rank, 1) for d in dims]
    kept = [dim for dim in range(rank) if keepdim or dim not in folded]
    axes = [None if dim in folded else kept.index(dim) for dim in range(rank)]
    return _Layout(
        {0: _broadcast(x, shape, axes), 1: _broadcast(y, shape, axes)},
        [1 if dim in folded else shape[dim] for dim in kept],
    )


def _similarity(x: Tensor, y: Tensor, dims: Sequence[int] | None, *rest: Any) -> _Layout:
    _eps, keepdim, _exact = rest
    return _pair(x, y, dims, keepdim)


def _pairwise(x: Tensor, y: Tensor, _: float) -> _Layout:
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])  # type: ignore[no-untyped-call]
    rank = len(batch)
    data = {
        index: _broadcast(each, (*batch, *each.shape[-2:]), [*range(rank), rank + index, None])
        for index, each in enumerate((x, y))
    }
    return _Layout(data, (*batch, x.shape[-2], y.shape[-2]))


def _loss(x: Tensor, target: Tensor, *options: Any) -> _Layout:
    include_background, batch = options[3], options[5]
    classes = x.shape[1] - (0 if include_background else 1)
    dims = () if batch else (0,)
    data = {0: _along(x, dims), 1: _along(target, dims)}
    if options[7] == "unscored":
        sums = 4 if _has_entropy(options[8:]) else 3
        return _Layout(data, (1 if batch else x.shape[0], x.shape[1], sums))
    return _Layout(data, (classes,) if batch else (x.shape[0], classes))


_LAYOUTS: dict[str, Callable[..., _Layout]] = {
    "row_norm": _rows,
    "gated_rms_norm": _rows,
    "rotary_rms_norm": _rotated_rows,
    "channel_norm": _channels,
    "group_norm": _groups,
    "batch_norm": _batch,
    "instance_norm": _instances,
    "evo_norm_s": _sample_evo_norm,
    "evo_norm_b": _batch_evo_norm,
    "tanimoto": _similarity,
    "tanimoto_sums": _pair,
    "pairwise_tanimoto": _pairwise,
    "overlap_loss": _loss,
}
