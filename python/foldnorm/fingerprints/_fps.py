"""Reads FPS files."""

import codecs
import gzip
import io
import os
import zlib
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from foldnorm import _binding

_BLOCK_CHARACTERS = 1 << 18
# Characters for each byte of the file. gzip shrinks real fingerprints of 16,384 bits up to about
# 110 times, and endless repetition up to 1,000 times.
_MAX_EXPANSION = 200
_ANY_EXPANSION = 16 << 20  # characters, which are read in a second or two at worst
_OTHER_FORMATS = {
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
    b"FPB1": "FPB",
}


class FpsError(ValueError):
    """A damaged FPS file. The message has the file, the line and the cause."""


@dataclass(frozen=True, eq=False)
class Fps:
    """The records of an FPS file, in its order."""

    packed: Tensor = field(repr=False)  # uint8 (n, ceil(num_bits / 8))
    ids: list[str] = field(repr=False)  # a record without one has its index
    num_bits: int  # 0 if there is neither a record nor a header that gives it
    metadata: dict[str, str]  # the values of a repeated key are on lines of their own

    def __len__(self) -> int:
        return len(self.ids)


class _CountedFile(io.BufferedReader):
    """Counts the bytes that `read` gives, which `tell` cannot on a pipe."""

    bytes_read = 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.bytes_read += len(data)
        return data


def read_fps(path: str | os.PathLike[str]) -> Fps:
    """Reads a plain or gzip FPS file, within the limits that docs/fingerprints.md states."""
    parser = _binding.load().FpsParser()
    with _CountedFile(io.FileIO(path)) as file:
        try:
            text = _as_text(file)
            characters = 0
            while block := text.read(_BLOCK_CHARACTERS):
                parser.feed(block.encode(errors="surrogateescape"))
                characters += len(block)
                is_packed = text.buffer is not file
                if is_packed and characters > _ANY_EXPANSION + _MAX_EXPANSION * file.bytes_read:
                    raise ValueError(
                        f"the gzip expands over {_MAX_EXPANSION} times, which is the limit; "
                        "if that is intended, decompress it first"
                    )
            packed, ids, num_bits, headers = parser.finish()
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise FpsError(
                f"{os.fsdecode(path)}, line {parser.line} or later: the file is cut short or "
                f"damaged: {error}"
            ) from None
        except ValueError as error:
            raise FpsError(f"{os.fsdecode(path)}, line {parser.line}: {error}") from None
    values: dict[str, list[str]] = {}
    for key, value in headers:
        values.setdefault(key, []).append(value)
    return Fps(packed, ids, num_bits, {key: "\n".join(each) for key, each in values.items()})


def _as_text(file: Any) -> io.TextIOWrapper:
    """It ends lines at LF, CRLF and CR."""
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    start = file.peek(8)
    for magic, name in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise ValueError(f"this is a {name} file, and only plain or gzip FPS can be read")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(file, "utf-16")
    return io.TextIOWrapper(file, "utf-8", "surrogateescape")
