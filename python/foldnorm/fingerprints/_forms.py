"""Brings what chemists hold into one of three forms. It imports none of their packages unasked."""

import warnings
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from foldnorm.fingerprints._fps import as_rows

MAX_BITS = 16384


class Bits(NamedTuple):
    """Fingerprints that are known to be packed bits."""

    packed: Tensor
    num_bits: int = 0  # 0: unknown
    types: str = ""  # the ways they were made, a line for each


class Entries(NamedTuple):
    """The values of a sparse matrix, by rising row."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    height: int
    width: int


def form_of(name: str, value: Any) -> Bits | Entries | Tensor:
    if isinstance(value, Tensor) and not value.is_nested:
        return value if value.layout == torch.strided else entries_of(name, value)
    if isinstance(value, Bits):
        return value
    if hasattr(value, "tocoo"):  # SciPy's
        by_rows = value.tocoo().tocsr()  # a copy, with repeated entries added up
        rows, columns = (torch.tensor(each).long() for each in by_rows.nonzero())
        values = torch.tensor(by_rows.data[by_rows.data != 0])
        return Entries(rows, columns, _signed(values), *by_rows.shape)
    if isinstance(getattr(value, "packed", None), Tensor):  # an Fps or a Library
        return Bits(value.packed, value.num_bits, value.metadata.get("type", ""))
    items = items_of(value)
    if isinstance(items, list) and any(map(_is_rdkit_vector, items)):
        return _from_rdkit(name, items)
    try:
        array = numpy.asarray(items)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.as_tensor(array.copy() if min(array.strides, default=0) < 0 else array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"foldnorm: {name} must be a tensor or an array, got {type(value).__name__}. A table "
            f"must have numbers alone, and SMILES or files go through a Library: {error}"
        ) from None


def items_of(value: Any) -> Any:
    """A list, if the value is or holds Python objects."""
    if hasattr(value, "to_numpy"):  # a table or its column
        value = value.to_numpy()
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "OUT":
        return (value[:, 0] if value.shape[1:] == (1,) else value).tolist()
    if isinstance(value, tuple):
        return list(value)
    return [value] if _is_rdkit_vector(value) else value


def entries_of(name: str, matrix: Tensor) -> Entries:
    if matrix.dim() != 2:
        raise ValueError(
            f"foldnorm: {name} has shape {list(matrix.shape)}, but must be (n, features); "
            "one fingerprint is x[None]"
        )
    if matrix.layout == torch.strided:
        signed = _signed(matrix)
        rows, columns = signed.nonzero().T
        return Entries(rows, columns, signed[rows, columns], *matrix.shape)
    listed = matrix.detach().to_sparse(layout=torch.sparse_coo).coalesce()
    rows, columns = listed.indices()
    return Entries(rows, columns, listed.values(), *matrix.shape)


def _signed(values: Tensor) -> Tensor:
    """PyTorch has few operators for the wide unsigned types."""
    is_wide = not values.dtype.is_signed and values.dtype.itemsize > 1
    return values.long() if is_wide else values.detach()


def _is_rdkit_vector(value: Any) -> bool:
    return type(value).__module__ == "rdkit.DataStructs.cDataStructs"


def _from_rdkit(name: str, vectors: list[Any]) -> Bits | Entries:
    from rdkit import DataStructs

    first = next(filter(_is_rdkit_vector, vectors))
    has_bits = hasattr(first, "GetNumBits")
    length_of = type(first).GetNumBits if has_bits else type(first).GetLength
    length = length_of(first)
    for index, each in enumerate(vectors):
        if type(each) is not type(first) or length_of(each) != length:
            found = f"of length {length_of(each)}" if type(each) is type(first) else repr(each)
            raise ValueError(
                f"foldnorm: {name}[{index}] is {found}, but all must be {type(first).__name__}s "
                f"of length {length}"
            )
    if has_bits:
        check_length(name, length)
        records = bytearray().join(map(DataStructs.BitVectToBinaryText, vectors))
        return Bits(as_rows(records, length), length)
    counts = [each.GetNonzeroElements() for each in vectors]
    rows = torch.repeat_interleave(torch.tensor([len(each) for each in counts]))
    # Unfolded features are hashes of up to 64 bits.
    columns = numpy.fromiter((key for each in counts for key in each), "uint64").view("int64")
    values = numpy.fromiter((count for each in counts for count in each.values()), "int64")
    return Entries(rows, torch.as_tensor(columns), torch.as_tensor(values), len(counts), length)


def check_length(name: str, num_bits: int) -> None:
    if not 0 < num_bits <= MAX_BITS:
        raise ValueError(f"foldnorm: {name} has {num_bits} bits, but must have 1 to {MAX_BITS}")
