"""Tells packed words from numbers by their values, since both come in the same dtypes."""

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

WORD_DTYPES = frozenset((torch.int32, torch.uint32, torch.int64, torch.uint64))
# No feature occurs this often in a molecule. Words stay below it only if no bit of any
# fingerprint falls in a word's upper 22 places.
_BEYOND_COUNTS = 1 << 10
# From here float32 loses an integer's last digits, and a quarter of a word's bits lie here.
_BEYOND_NUMBERS = 1 << 24
# Rows and columns that show words for what they are, and take microseconds to look at.
_SAMPLE = (slice(16), slice(512))


def has_values(tensor: Tensor) -> bool:
    """Whether its values can be read now: it is not traced, transformed or being captured."""
    return (
        not is_compiling()
        and type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and (tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing()))
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not is_in_torch_dispatch_mode()
        and tensor.numel() > 0
    )


def _largest(words: Tensor) -> int:
    """Or at least 2^31, if a word's highest bit is set."""
    signed = words.view(torch.int32 if words.dtype.itemsize == 4 else torch.int64)
    least, most = torch.stack(signed.aminmax()).tolist()
    return int(most) if least >= 0 else 1 << 31


def refuse_counts(operands: dict[str, Tensor]) -> None:
    """For a bit search. The operands are judged together, so a sparse query is no false alarm."""
    words = {
        name: each
        for name, each in operands.items()
        # With one word in a row, small values are just short fingerprints.
        if each.dtype in WORD_DTYPES and each.dim() == 2 and each.shape[1] > 1 and has_values(each)
    }
    if any(_largest(each[_SAMPLE]) >= _BEYOND_COUNTS for each in words.values()):
        return
    largest = {name: _largest(each) for name, each in words.items()}
    # A word for each bit wastes memory, but scores right.
    if largest and 1 < (most := max(largest.values())) < _BEYOND_COUNTS:
        name = next(name for name in largest if largest[name] == most)
        raise ValueError(
            f"foldnorm: {name} holds counts from 0 to {most}, and not packed words. Search "
            "which features are present with fingerprints.pack(x != 0), or score the counts with "
            "pairwise_counts or top_k_counts. If they are words, pass their uint8 view"
        )


def refuse_words(x: Tensor, y: Tensor | None) -> None:
    """For a similarity of numbers. It looks only on the CPU, where that needs no waiting."""
    for name, each in (("x", x), ("y", y)):
        if not (isinstance(each, Tensor) and each.dtype in WORD_DTYPES):
            continue
        if each.is_cpu and each.dim() >= 2 and has_values(each):
            _refuse_large_integers(name, each[(0,) * (each.dim() - 2)][_SAMPLE])


def _refuse_large_integers(name: str, sample: Tensor) -> None:
    if sample.float().abs().max() >= _BEYOND_NUMBERS:
        raise ValueError(
            f"foldnorm: {name} has integers of 2^24 or more, as packed fingerprints do. Score "
            "those with foldnorm.fingerprints.pairwise. If they are numbers, convert them to a "
            "floating dtype"
        )
