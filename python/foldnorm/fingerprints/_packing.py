"""Fingerprints as bytes: bit i is `1 << i % 8` of byte `i // 8`."""

import operator
import warnings
from typing import Any

import torch
from torch import Tensor

from foldnorm._words import WORD_DTYPES, has_values

MAX_BITS = 16384


def as_tensor(name: str, value: Any) -> Tensor:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            tensor = value if isinstance(value, Tensor) else torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"foldnorm: {name} must be a tensor or an array, got {type(value).__name__}: {error}"
        ) from None
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"foldnorm: {name} must be dense, got layout {tensor.layout}")
    return tensor


def as_bytes(name: str, packed: Any) -> Tensor:
    """The memory of packed fingerprints as uint8."""
    tensor = as_tensor(name, packed)
    if tensor.dtype in WORD_DTYPES and tensor.dim() > 0:
        if tensor.stride(-1) != 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return tensor.view(torch.uint8)
    if tensor.dtype != torch.uint8:
        raise TypeError(
            f"foldnorm: {name} must be packed as uint8 or int32, got {tensor.dtype}. "
            "fingerprints.pack() makes that from bits"
        )
    return tensor


def pack(bits: Any) -> Tensor:
    """uint8 (..., ceil(bits / 8)) from (..., bits). Each value must be 0 or 1.

    The order is that of `numpy.packbits(bitorder="little")`: bytes packed in NumPy's default order
    score wrong against these, and no search can tell.
    """
    tensor = as_tensor("bits", bits)
    if tensor.dim() == 0:
        raise ValueError("foldnorm: bits must have the shape (n, bits), got a single number")
    packed = tensor.new_zeros((*tensor.shape[:-1], (tensor.shape[-1] + 7) // 8), dtype=torch.uint8)
    for place in range(8):
        values = tensor[..., place::8]
        is_set = values != 0
        if values.dtype != torch.bool and has_values(values):
            _refuse_other_values(values, is_set)
        packed[..., : is_set.shape[-1]] |= is_set.to(torch.uint8) << place
    return packed


def _refuse_other_values(values: Tensor, is_set: Tensor) -> None:
    is_other = is_set & (values != 1)
    if is_other.any():
        first = values[tuple(is_other.nonzero()[0].tolist())].item()
        raise ValueError(
            f"foldnorm: bits has the value {first}, but must have only 0 and 1. Of counts, "
            "pack(x != 0) keeps which features are present, and foldnorm.pairwise_tanimoto scores "
            "them as vectors"
        )


def unpack(packed: Any, num_bits: int) -> Tensor:
    """bool (..., num_bits), the inverse of `pack`."""
    tensor = as_bytes("packed", packed)
    num_bits = operator.index(num_bits)
    if tensor.dim() == 0 or not 0 <= num_bits <= 8 * tensor.shape[-1]:
        raise ValueError(
            f"foldnorm: num_bits is {num_bits}, but packed has {list(tensor.shape)} bytes"
        )
    bits = tensor.new_empty((*tensor.shape[:-1], num_bits), dtype=torch.bool)
    for place in range(8):
        column = bits[..., place::8]
        column.copy_(tensor[..., : column.shape[-1]] & (1 << place))
    return bits
