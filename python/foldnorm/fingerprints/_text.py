"""The text of a file, however it was compressed, encoded and broken into lines."""

import io
import os
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, BinaryIO

from foldnorm.fingerprints._progress import progress_bar

Source = str | os.PathLike[str] | BinaryIO

_BLOCK_BYTES = 1 << 18
# Characters for each byte of the file. gzip shrinks real fingerprints of 16,384 bits up to about
# 110 times, and endless repetition up to 1,000 times.
_MAX_EXPANSION = 200
_ANY_EXPANSION = 16 << 20  # characters, which are read in a second or two at worst


def name_of(source: Source) -> str:
    is_path = isinstance(source, str | bytes | os.PathLike)
    return os.fsdecode(source) if is_path else str(getattr(source, "name", "the stream"))  # type: ignore[arg-type]


class _Counted(io.RawIOBase):
    """Counts the bytes that were read, which `tell` cannot on a pipe."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self.count += count
        return count


class UnreadableError(Exception):
    """The text cannot go on. Its reader knows the line, and tells the user."""

    def at(self, name: str, line: int) -> str:
        return f"{name}, line {line} or later: {self}"


def text_blocks(source: Source, progress: bool = False) -> Generator[str, None, None]:
    """Lines end in LF, the last one too. Bytes that are not UTF-8 come as lone surrogates."""
    characters, newlines = 0, io.IncrementalNewlineDecoder(None, translate=True)
    opened: Any = nullcontext(source) if hasattr(source, "read") else open(source, "rb")  # noqa: SIM115
    with opened as file, progress_bar(f"reading {name_of(source)}", None, progress, "B") as bar:
        counted = _Counted(file)
        for block in _decoded(counted):
            characters += len(block)
            if characters > _ANY_EXPANSION + _MAX_EXPANSION * counted.count:
                raise UnreadableError(
                    f"the file expands over {_MAX_EXPANSION} times, which is the limit; "
                    "if that is intended, decompress it first"
                )
            yield newlines.decode(block)
            bar.update(len(block))
    yield "\n"


def _decoded(file: io.RawIOBase) -> Iterator[str]:
    import webencodings
    from xopen import xopen

    try:
        with xopen(io.BufferedReader(file), "rb", threads=0) as plain:
            blocks = iter(partial(plain.read, _BLOCK_BYTES), b"")
            yield from webencodings.iter_decode(blocks, "utf-8", "surrogateescape")[0]
    except Exception as error:  # each decompressor has its own kinds
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise UnreadableError(f"the file is cut short or damaged: {error}") from None
