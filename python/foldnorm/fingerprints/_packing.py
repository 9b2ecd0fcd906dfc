"""Fingerprints as bytes: bit i is `1 << i % 8` of byte `i // 8`."""

import operator
import warnings
from typing import Any

import torch
from torch import Tensor

MAX_BITS = 16384
_WORD_DTYPES = (torch.int32, torch.uint32, torch.int64, torch.uint64)


def _as_tensor(name: str, value: Any) -> Tensor:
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
    tensor = _as_tensor(name, packed)
    if tensor.dtype in _WORD_DTYPES and tensor.dim() > 0:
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
    """uint8 (..., ceil(bits / 8)) from (..., bits). Any value but 0 is a set bit."""
    tensor = _as_tensor("bits", bits)
    if tensor.dim() == 0:
        raise ValueError("foldnorm: bits must have the shape (n, bits), got a single number")
    packed = tensor.new_zeros((*tensor.shape[:-1], (tensor.shape[-1] + 7) // 8), dtype=torch.uint8)
    for place in range(8):
        column = (tensor[..., place::8] != 0).to(torch.uint8)
        packed[..., : column.shape[-1]] |= column << place
    return packed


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
