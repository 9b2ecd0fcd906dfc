"""Packs the operands of a search, and refuses those that cannot be compared."""

from typing import Any

import torch
from torch import Tensor

from foldnorm._words import WORD_DTYPES, has_values, refuse_counts
from foldnorm.fingerprints._forms import Bits, check_length, form_of
from foldnorm.fingerprints._morgan import Morgan
from foldnorm.fingerprints._packing import as_bytes, packed_bits


def operands(
    queries: Any, targets: Any, names: tuple[str, str], allow_mixed_types: bool = False
) -> tuple[Tensor, Tensor]:
    """Without targets, the queries twice."""
    given = {names[0]: queries} | ({} if targets is None else {names[1]: targets})
    sets = as_bits(given)
    _check_lengths(sets)
    if not allow_mixed_types:
        check_types(sets)
    matrices = [each.packed for each in sets.values()]
    a, b = matrices[0], matrices[-1]
    # A file without records may not say how long they are.
    a, b = (x if x.shape[1] else x.new_empty(0, max(a.shape[1], b.shape[1], 1)) for x in (a, b))
    if a.shape[1] != b.shape[1]:
        raise ValueError(
            f"foldnorm: {names[0]} has {a.shape[1]} bytes for each fingerprint and {names[1]} has "
            f"{b.shape[1]}, but they must have the same length"
        )
    if a.device != b.device and not (a.is_cuda and b.is_cpu):
        raise ValueError(
            f"foldnorm: {names[0]} is on {a.device} and {names[1]} is on {b.device}, but "
            f"{names[1]} must be on the same device, or in host memory"
        )
    return a, b


def operand(name: str, value: Any) -> Tensor:
    return operands(value, None, (name, name))[0]


def as_bits(given: dict[str, Any]) -> dict[str, Bits]:
    forms = {name: form_of(name, value) for name, value in given.items()}
    sets, integers = {}, {}
    for name, form in forms.items():
        if isinstance(form, Tensor) and form.shape == (0,):  # an empty list
            sets[name] = Bits(form.new_empty((0, 0), dtype=torch.uint8))
        elif isinstance(form, Tensor) and form.dim() != 2:
            raise ValueError(
                f"foldnorm: {name} has shape {list(form.shape)}, but must be (n, bytes); "
                "one fingerprint is x[None]"
            )
        elif isinstance(form, Tensor) and (form.dtype == torch.uint8 or form.dtype in WORD_DTYPES):
            integers[name] = form
        else:
            sets[name] = packed_bits(name, form)
    refuse_counts(integers)
    # A tensor of uint8 is always packed, so that no search has to wait for its values.
    for name in [*integers]:
        if isinstance(given[name], Tensor) and given[name].dtype == torch.uint8:
            sets[name] = Bits(integers.pop(name))
    loose = _loose_bits(integers, [each.packed for each in sets.values()])
    for name, each in integers.items():
        sets[name] = packed_bits(name, each) if name in loose else Bits(as_bytes(name, each))
    for name, bits in sets.items():
        if bits.packed.shape != (0, 0):
            check_length(name, 8 * bits.packed.shape[1])
    return {name: sets[name] for name in given}


def _loose_bits(integers: dict[str, Tensor], packed: list[Tensor]) -> list[str]:
    """Those that hold one bit in each element, though their dtype could be packed."""
    every = [*integers.values(), *packed]
    widest = max([each.shape[1] for each in every])
    loose = [n for n, each in integers.items() if each.shape[1] == widest and _is_binary(each)]
    # Beside a packed operand of its own size, it is packed too, and merely has few bits set.
    sizes = [each.shape[1] * each.dtype.itemsize for each in every]
    return [] if min(sizes) == max(sizes) and len(loose) < len(every) else loose


def _is_binary(values: Tensor) -> bool:
    # The first row settles it for nearly all packed fingerprints.
    parts = (values[:1], values)
    return has_values(values) and all(((part == 0) | (part == 1)).all() for part in parts)


def _check_lengths(sets: dict[str, Bits]) -> None:
    known = {each.num_bits: name for name, each in sets.items() if each.num_bits}
    if len(known) > 1:
        (bits, name), (other_bits, other) = known.items()
        hint = ". A file without a #num_bits line counts as whole bytes"
        raise ValueError(
            f"foldnorm: {name} has {bits} bits and {other} has {other_bits}, so they cannot be "
            f"compared{hint if abs(bits - other_bits) < 8 and bits * other_bits % 8 == 0 else ''}"
        )


def check_types(sets: dict[str, Bits]) -> None:
    """One file has several if it was joined from others."""
    kinds: dict[object, str] = {}
    for name, each in sets.items():
        for text in filter(str.strip, each.types.split("\n")):
            # The order of a type's parameters means nothing.
            kind = Morgan.named_by(text, each.num_bits) or frozenset(text.split())
            kinds.setdefault(kind, f"{text!r} in {name}")
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise ValueError(
            f"foldnorm: the #type is {first} and {second}, and scores between two kinds of "
            "fingerprint mean nothing. If they are one kind, use .packed or allow_mixed_types=True"
        )
