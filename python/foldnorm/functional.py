"""The similarities and the norms over the last dimensions, as functions."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from foldnorm._activations import Activation, split
from foldnorm._binding import call, call_operator
from foldnorm._words import refuse_words

Shape = int | Sequence[int]
Device = torch.device | str | int


def _as_sequence(value: Shape) -> Sequence[int]:
    if isinstance(value, tuple):  # the usual case, and much quicker to test than the next
        return value
    return (value,) if isinstance(value, (int, Integral, torch.SymInt)) else value


def tanimoto(
    x: Tensor,
    y: Tensor,
    dim: Shape | None = None,
    eps: float = 1e-6,
    *,
    keepdim: bool = False,
    exact: bool = False,
    device: Device | None = None,
) -> Tensor:
    """(Σxy + eps) / (Σx² + Σy² - Σxy + eps), summed over `dim`.

    `dim=None` means every dimension but the first, or the only one. `x` and `y` broadcast and may
    have any real dtype. The result is float32, or float64 if an input is. `device` moves both
    inputs there first. `exact` gives the bits of the eager PyTorch expression on the inputs after
    their conversion to the result's dtype.

    Every element is a number: packed bits score wrong here, and belong to `foldnorm.fingerprints`.
    """
    if device is not None:
        x, y = x.to(device), y.to(device)
    dims = None if dim is None else _as_sequence(dim)
    similarity: Tensor = call("tanimoto", x, y, dims, eps, keepdim, exact)
    return similarity


def tanimoto_sums(
    x: Tensor, y: Tensor, dim: Shape | None = None, *, keepdim: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """(Σxy, Σx², Σy²) in one pass, each with the shape and dtype of `tanimoto`'s result."""
    dims = None if dim is None else _as_sequence(dim)
    xy, xx, yy = call("tanimoto_sums", x, y, dims, keepdim)
    return xy, xx, yy


def pairwise_tanimoto(x: Tensor, y: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`tanimoto` of every row of `x` (..., n, d) with every row of `y` (..., m, d): (..., n, m).

    Without `y`, the rows of `x` are compared with each other.

    Every element is a number: packed bits score wrong here, and belong to `foldnorm.fingerprints`.
    """
    refuse_words(x, y)
    similarity: Tensor = call("pairwise_tanimoto", x, y, eps)
    return similarity


def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(n * (1 + scale) + shift)`, where `n` is `torch.nn.functional.layer_norm` with a
    weight of `weight_offset + weight`.

    `scale` and `shift` end in `normalized_shape`, and broadcast against the input. `weight` and
    `bias` may have the input's last leading dimensions too, as for each head. `activation` is as in
    `group_norm`.
    """
    fused, after = (None, None) if activation is None else split(activation)
    shape = _as_sequence(normalized_shape)
    # Unpacking a tuple of the arguments would cost a small call 3%.
    output: Tensor = call(
        "row_norm", input, None, shape, weight, bias, eps, True, weight_offset, out_dtype,
        fused, None, scale, shift,
    )[0]  # fmt: skip
    return output if after is None else after(output)


def layer_norm_(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`layer_norm` in place, for inference. Returns `input`."""
    call_operator("layer_norm_", input, _as_sequence(normalized_shape), weight, bias, eps)
    return input


def rms_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with the options of `layer_norm`.

    `eps=None` means float32's epsilon, or float64's for float64 input.
    """
    fused, after = (None, None) if activation is None else split(activation)
    shape = _as_sequence(normalized_shape)
    output: Tensor = call(
        "row_norm", input, None, shape, weight, None, eps, False, weight_offset, out_dtype,
        fused, None, scale, shift,
    )[0]  # fmt: skip
    return output if after is None else after(output)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `(layer_norm(total), total)` for `total = residual + gate * input`.

    `gate` broadcasts as `scale` does. `total` has the residual's dtype. The first result has the
    input's, or `out_dtype`.
    """
    norm = (input, _needed(residual), _as_sequence(normalized_shape), weight, bias, eps, True)
    results = call("row_norm", *norm, weight_offset, out_dtype, None, None, scale, shift, gate)
    return results[0], results[1]


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`add_layer_norm`, with `rms_norm` for its norm."""
    norm = (input, _needed(residual), _as_sequence(normalized_shape), weight, None, eps, False)
    results = call("row_norm", *norm, weight_offset, out_dtype, None, None, scale, shift, gate)
    return results[0], results[1]


def _needed(residual: Tensor | None) -> Tensor:
    if residual is None:
        raise TypeError("foldnorm: residual must be a tensor, got None")
    return residual


def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: str = "silu",
    norm_before_gate: bool = True,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`rms_norm(input) * activation(gate)`, or else `rms_norm(input * activation(gate))`.

    `gate` has the input's shape, and `activation` is "silu" or "sigmoid".
    """
    norm = (input, gate, _as_sequence(normalized_shape), weight, eps)
    output: Tensor = call(
        "gated_rms_norm", *norm, activation, norm_before_gate, weight_offset, out_dtype
    )
    return output


def rotary_rms_norm(
    input: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None = None,
    *,
    interleaved: bool = False,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`n * cos + rotate(n) * sin`, where `n` is `rms_norm` over the last dimension.

    `rotate` maps halves (a, b) to (-b, a), or neighbouring pairs if `interleaved`. The tables
    broadcast against the input. If they are narrower, only that many leading elements rotate. The
    result's dimensions lie in memory in the order of the input's.
    """
    output: Tensor = call(
        "rotary_rms_norm", input, weight, cos, sin, eps, interleaved, weight_offset, out_dtype
    )
    return output
