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


def read_fps(path: str | os.PathLike[str]) -> Fps:
    """Reads a plain or gzip FPS file. A line may have up to 1 MiB."""
    parser = _binding.load().FpsParser()
    with open(path, "rb") as file:
        try:
            text = _as_text(file)
            while block := text.read(_BLOCK_CHARACTERS):
                parser.feed(block.encode(errors="surrogateescape"))
            packed, ids, num_bits, headers = parser.finish()
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise FpsError(
                f"{os.fsdecode(path)}, line {parser.line} or later: the file is cut short or "
                f"damaged: {error}"
            ) from None
        except ValueError as error:
            raise FpsError(f"{os.fsdecode(path)}, line {parser.line}: {error}") from None
    values: dict[str, dict[str, None]] = {}
    for key, value in headers:
        values.setdefault(key, {})[value] = None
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
