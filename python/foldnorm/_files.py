"""Replaces a file only with one that is wholly written."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` if the block finishes."""
    target = Path(os.path.realpath(path))  # a link stays one
    draft = target.with_name(f".foldnorm-{secrets.token_hex(8)}")
    try:
        draft.touch(exist_ok=False)  # not by tempfile, whose files ignore the umask
        mode = (target if target.exists() else draft).stat().st_mode
        draft.chmod(0o600)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
