"""Fingerprints as bytes: bit i is `1 << i % 8` of byte `i // 8`."""

import operator
from typing import Any

import torch
from torch import Tensor

from foldnorm._words import WORD_DTYPES, has_values
from foldnorm.fingerprints._forms import Bits, Entries, check_length, form_of


def as_bytes(name: str, packed: Tensor | Entries) -> Tensor:
    """The memory of packed fingerprints as uint8."""
    if not isinstance(packed, Tensor) or packed.dtype not in {torch.uint8, *WORD_DTYPES}:
        got = getattr(packed, "dtype", "a sparse matrix")
        raise TypeError(
            f"foldnorm: {name} must be packed as uint8 or int32, got {got}. "
            "fingerprints.pack() makes that from bits"
        )
    if packed.dtype == torch.uint8 or packed.dim() == 0:
        return packed
    if packed.stride(-1) != 1:
        packed = packed.clone(memory_format=torch.contiguous_format)
    return packed.view(torch.uint8)


def pack(bits: Any) -> Tensor:
    """uint8 (..., ceil(bits / 8)) from (..., bits). Each value must be 0 or 1.

    The order is that of `numpy.packbits(bitorder="little")`: bytes packed in NumPy's default order
    score wrong against these, and no search can tell.
    """
    return packed_bits("bits", form_of("bits", bits)).packed


def packed_bits(name: str, bits: Bits | Entries | Tensor) -> Bits:
    if isinstance(bits, Bits):
        return bits
    if isinstance(bits, Entries):
        is_set = bits.values != 0
        _refuse_other_values(name, bits.values, is_set)
        check_length(name, bits.width)
        places = bits.rows[is_set], bits.columns[is_set]
        return Bits(with_bits_at(*places, bits.height, bits.width), bits.width)
    if bits.dim() == 0:
        raise ValueError(f"foldnorm: {name} must have the shape (n, bits), got a single number")
    packed = bits.new_zeros((*bits.shape[:-1], (bits.shape[-1] + 7) // 8), dtype=torch.uint8)
    for place in range(8):
        values = bits[..., place::8]
        is_set = values != 0
        if values.dtype != torch.bool and has_values(values):
            _refuse_other_values(name, values, is_set)
        packed[..., : is_set.shape[-1]] |= is_set.to(torch.uint8) << place
    return Bits(packed, bits.shape[-1])


def with_bits_at(rows: Tensor, places: Tensor, height: int, num_bits: int) -> Tensor:
    """No bit may be named twice."""
    packed = rows.new_zeros((height, (num_bits + 7) // 8), dtype=torch.uint8)
    masks = (1 << (places & 7)).to(torch.uint8)
    packed.view(-1).scatter_add_(0, rows * packed.shape[1] + (places >> 3), masks)
    return packed


def _refuse_other_values(name: str, values: Tensor, is_set: Tensor) -> None:
    is_other = is_set & (values != 1)
    if is_other.any():
        first = values[tuple(is_other.nonzero()[0].tolist())].item()
        raise ValueError(
            f"foldnorm: {name} has the value {first}, but must have only 0 and 1. Of counts, "
            "pack(x != 0) keeps which features are present, and pairwise_counts and top_k_counts "
            "score them as they are"
        )


def unpack(packed: Any, num_bits: int) -> Tensor:
    """bool (..., num_bits), the inverse of `pack`."""
    form = form_of("packed", packed)
    tensor = form.packed if isinstance(form, Bits) else as_bytes("packed", form)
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
