"""Where compiled code is kept, and whether what lies there may be loaded."""

import hashlib
import os
import stat
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_MODE = 0o755  # whatever the umask allows, since code is loaded from there


def place_of(file: Path) -> Path:
    """Where `file`, a folder's name and then its own, is or will be kept."""
    try:
        chosen = os.environ.get("FOLDNORM_CACHE_DIR")
        usual = (Path(chosen).expanduser() if chosen else _user_cache()).absolute() / file
    except RuntimeError:  # there is no home folder
        return _temporary_place_of(file)
    # A chosen folder that cannot be written is a mistake, which the build reports.
    is_usable = chosen or _can_make(usual.parent) or holds(usual)
    return usual if is_usable and _is_guarded(usual) else _temporary_place_of(file)


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "foldnorm"


def _can_make(folder: Path) -> bool:
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _temporary_place_of(file: Path) -> Path:
    shared = Path(tempfile.gettempdir())
    mode = shared.stat().st_mode
    if mode & _OTHERS_WRITE and not mode & stat.S_ISVTX:
        raise PermissionError(f"another user could replace a folder in {shared}")
    return shared / f"foldnorm-{os.geteuid()}-{file}"


def _is_guarded(file: Path) -> bool:
    """Whether only this user and root can write the file and its folder, as far as they exist."""
    found = (each.lstat() for each in (file.parent, file) if os.path.lexists(each))
    return all(e.st_uid in (os.geteuid(), 0) and not e.st_mode & _OTHERS_WRITE for e in found)


def make_folder_for(file: Path) -> None:
    file.parent.mkdir(_MODE, parents=True, exist_ok=True)
    if not _is_guarded(file):
        raise PermissionError(f"another user could write to {file.parent}")


def store(finished: Path, file: Path) -> None:
    """Moves a library into place, with its digest at its end, where the loader does not look."""
    digest = hashlib.sha256(finished.read_bytes()).digest()
    with finished.open("ab") as library:
        library.write(digest)
        library.flush()
        os.fsync(library.fileno())
    finished.chmod(_MODE)
    finished.replace(file)  # the only step that other processes can see


def holds(file: Path) -> bool:
    """Whether the file is as it was stored. Loading a damaged library would kill the process."""
    try:
        content = memoryview(file.read_bytes())
    except OSError:
        return False
    is_whole = hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]
    return is_whole and _is_guarded(file)
