"""The text of a file, however it was compressed, encoded and broken into lines."""

import io
import os
from collections.abc import Generator
from contextlib import ExitStack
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


def text_blocks(
    source: Source, refusal: type[ValueError], progress: bool = False
) -> Generator[str, None, None]:
    """Lines end in LF, the last one too. Bytes that are not UTF-8 come as lone surrogates."""
    import webencodings
    from xopen import xopen

    name, line, characters = name_of(source), 1, 0
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with ExitStack() as stack:
        file = source if hasattr(source, "read") else stack.enter_context(open(source, "rb"))
        counted = _Counted(file)
        bar = stack.enter_context(progress_bar(f"reading {name}", None, progress, "B"))
        try:
            plain = stack.enter_context(xopen(io.BufferedReader(counted), "rb", threads=0))
            blocks = iter(partial(plain.read, _BLOCK_BYTES), b"")
            for block in webencodings.iter_decode(blocks, "utf-8", "surrogateescape")[0]:
                characters += len(block)
                if characters > _ANY_EXPANSION + _MAX_EXPANSION * counted.count:
                    break
                yield (block := newlines.decode(block))
                line += block.count("\n")
                bar.update(len(block))
            else:
                yield "\n"
                return
        except Exception as error:  # each decompressor has its own kinds
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            cause = f"the file is cut short or damaged: {error}"
            raise refusal(f"{name}, line {line} or later: {cause}") from None
    raise refusal(
        f"{name}, line {line}: the file expands over {_MAX_EXPANSION} times, which is the limit; "
        "if that is intended, decompress it first"
    )
