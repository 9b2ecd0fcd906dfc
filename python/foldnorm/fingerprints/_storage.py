"""A library's own file: safetensors, with the bits, the ids as UTF-8, and where each id ends."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

_FORMAT, _VERSION = "foldnorm.fingerprints.Library", "1"


class StoredIds(Sequence[str]):
    """Decodes only those that are asked for."""

    def __init__(self, text: Tensor, offsets: Tensor) -> None:
        self._text, self._offsets = text.numpy(), offsets.numpy()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        return self._text[self._offsets[index] : self._offsets[index + 1]].tobytes().decode()


def is_stored(path: Path) -> bool:
    if not path.is_file():  # only a file can be mapped, and a pipe would lose what was read
        return False
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"  # a header's length in 64 bits, and its JSON


def store(
    path: Path, packed: Tensor, ids: Sequence[str], num_bits: int, metadata: dict[str, str]
) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    text, offsets = bytearray(), numpy.zeros(len(ids) + 1, "int64")
    for index, each in enumerate(ids, 1):
        text += each.encode()
        offsets[index] = len(text)
    tensors = {
        "fingerprints": packed.cpu().contiguous(),
        "id_text": torch.from_numpy(numpy.frombuffer(text, "uint8")),
        "id_offsets": torch.from_numpy(offsets),
    }
    described = {"num_bits": str(num_bits), "metadata": json.dumps(metadata)}
    try:
        save_file(tensors, path, {"format": _FORMAT, "version": _VERSION} | described)
    except SafetensorError as error:
        raise OSError(str(error)) from None


def mapped(path: Path) -> tuple[Tensor, StoredIds, int, dict[str, str]]:
    """The arguments of `store`. The pages of the file are read as they are used."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != _FORMAT:
                raise ValueError("it holds other tensors")
            if header["version"] != _VERSION:
                raise ValueError(f"it has version {header['version']}, and needs a newer foldnorm")
            packed, text, offsets = map(file.get_tensor, ("fingerprints", "id_text", "id_offsets"))
        num_bits, metadata = int(header["num_bits"]), dict(json.loads(header["metadata"]))
        if not (
            (packed.dtype, text.dtype, offsets.dtype) == (torch.uint8, torch.uint8, torch.int64)
            and packed.shape == (offsets.numel() - 1, (num_bits + 7) // 8)
            and offsets[[0, -1]].tolist() == [0, text.numel()]
        ):
            raise ValueError("its parts do not fit together")
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be opened as a library: {error}") from None
    return packed, StoredIds(text, offsets), num_bits, metadata
