"""The commands' output: all of it is written, or the command fails and no file is harmed."""

import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from foldnorm._files import replacing
from foldnorm.cli.errors import OutputLost, UsageError


class _CheckedStream(io.RawIOBase):
    """Raises OutputLost at the first write that fails, and drops what follows."""

    def __init__(self, label: str, stream: TextIO) -> None:
        self._label = label
        # Beneath Python's buffer, which would try a failed write again at exit.
        self._raw: Any = getattr(stream.buffer, "raw", stream.buffer)
        self._has_failed = False

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return bool(self._raw.isatty())

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def write(self, data: Any) -> int:
        if self._has_failed:
            return len(data)
        try:
            while (written := self._raw.write(data)) is None:  # a full pipe that does not block
                select.select([], [self._raw], [])
        except OSError as error:
            self._has_failed = True
            raise OutputLost(f"cannot write to {self._label}: {error.strerror}") from error
        return int(written)


def _checked(label: str, stream: TextIO) -> TextIO:
    if not hasattr(stream, "buffer"):  # a caller's own, in memory
        return stream
    stream.flush()
    # BufferedWriter completes a short write, which `python -u` loses without a word.
    buffer = io.BufferedWriter(_CheckedStream(label, stream))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)


@contextmanager
def checked_stdout() -> Iterator[None]:
    if sys.stdout is None:
        raise OutputLost("cannot write to standard output: it is closed")
    with redirect_stdout(_checked("standard output", sys.stdout)) as stream:
        try:
            yield
        finally:
            stream.flush()


@contextmanager
def checked_stderr() -> Iterator[None]:
    """If it is closed, messages are dropped: `print` would send them to standard output."""
    with redirect_stderr(_checked("standard error", sys.stderr or io.StringIO())) as stream:
        try:
            yield
        finally:
            stream.flush()


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def check_file(path: Path, replace: bool) -> None:
    """Refuses now what `write_file` would refuse."""
    target = Path(os.path.realpath(path))
    has_folder = target.parent.is_dir() and os.access(target.parent, os.W_OK)
    if path.is_dir() or not (has_folder or _is_stream(path)):
        raise UsageError(
            f"cannot write {path}: it must name a file in a folder that you can write to"
        )
    if path.exists() and not replace:
        raise UsageError(f"{path} exists; choose another name, or add --force to replace it")
    if path.exists() and not os.access(path, os.W_OK):
        raise UsageError(f"cannot write {path}: it is read-only")


def write_file(path: Path, content: bytes, replace: bool) -> None:
    """Afterwards the file has all of `content`, or is as it was."""
    check_file(path, replace)
    try:
        if _is_stream(path):
            path.write_bytes(content)
        else:
            with replacing(path) as draft:
                draft.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
