"""Finds the binding for the installed PyTorch in the wheel, or compiles it once into a cache."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import torch

from foldnorm import _cache
from foldnorm._target import PREBUILT, Target

MODULE_NAME = "foldnorm_binding"
CORE_NAME = "libfoldnorm.so"
OLDEST_TORCH = "2.11"


class BuildError(RuntimeError):
    """The binding could not be compiled or loaded."""


def native_folder() -> Path:
    """The folder with the compiled core, its headers and the binding's source."""
    # An editable install has two package folders.
    for folder in sys.modules["foldnorm"].__path__:
        if (Path(folder) / "_native" / CORE_NAME).exists():
            return Path(folder) / "_native"
    raise BuildError(
        "foldnorm's compiled core is missing. Install the package (`pip install .`, or `make run`) "
        "instead of importing it from its source folder."
    )


def binding_path() -> Path:
    """Where the binding for this PyTorch, Python and source is, or will be."""
    prebuilt = Target.running().prebuilt(native_folder())
    if prebuilt.exists():
        return prebuilt
    with _explaining_cache_errors():
        return _cache.place_of(Path(f"{prebuilt.stem}-{platform.machine()}", f"{MODULE_NAME}.so"))


def is_ready(binding: Path) -> bool:
    # What was installed is trusted as the rest of the package is.
    return binding.parent == native_folder() / PREBUILT or _cache.holds(binding)


def build() -> Path:
    """Returns the binding's path, after compiling it unless the wheel or the cache has it."""
    target = binding_path()
    if not is_ready(target):
        with _explaining_cache_errors():
            _cache.make_folder_for(target)
            with _locked(target.parent / "lock"):
                if not _cache.holds(target):
                    _compile_into(target)
    return target


@contextmanager
def _explaining_cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(
            f"foldnorm cannot build its PyTorch binding: {error}. "
            "Set FOLDNORM_CACHE_DIR to a folder that only you can write to."
        ) from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # The kernel drops this lock when its process dies, so a killed build blocks nobody.
    lock = filelock.FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        _say("waiting for another process or thread to compile the PyTorch binding")
        held = lock.acquire()
    with held:
        yield


def _compiler() -> list[str]:
    if torch.__version__ < f"{OLDEST_TORCH}.dev0":  # compared as versions, not as text
        raise BuildError(
            f"foldnorm needs PyTorch {OLDEST_TORCH} or newer, and found {torch.__version__}."
        )
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    headers = Target.running().python_headers
    if (program := shutil.which(command[0])) is None:
        raise BuildError(
            f"foldnorm needs a C++20 compiler for its PyTorch binding, and found no "
            f"'{command[0]}'. Install g++ 11 or newer, or set CXX.{_what_is_prebuilt()}"
        )
    if not (headers / "Python.h").exists():
        raise BuildError(
            f"foldnorm needs Python.h for its PyTorch binding, and {headers} has none. Install "
            f"Python's development package, such as python3-dev.{_what_is_prebuilt()}"
        )
    return [os.path.abspath(program), *command[1:]]


def _what_is_prebuilt() -> str:
    names = [each.name.split("-") for each in (native_folder() / PREBUILT).glob("*.so")]
    if not names:
        return ""
    torches = " or ".join(sorted({name[1] for name in names}))
    pythons = ", ".join(sorted({f"3.{name[3][1:]}" for name in names}))
    return f" None is needed with PyTorch's own builds of {torches}, under Python {pythons}."


def _compile_into(target: Path) -> None:
    compiler = _compiler()
    if target.exists():
        _say(f"{target} is damaged")
    _say(f"compiling the binding for PyTorch {torch.__version__}, once; it takes about a minute")
    for abandoned in target.parent.glob("unfinished-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # Not a TemporaryDirectory, which a forked child would delete when it exits.
    folder = Path(tempfile.mkdtemp(prefix="unfinished-", dir=target.parent))
    try:
        built = folder / target.name
        arguments = Target.running().arguments(native_folder(), built)
        _run_compiler([*compiler, *arguments], folder / "log")
        _cache.store(built, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _run_compiler(command: list[str], log: Path) -> None:
    # A child that another thread forks would keep a pipe open, and we would wait for its end. With
    # a file, a full path and close_fds=False, subprocess uses posix_spawn, and no pipe at all.
    with log.open("wb") as file:
        status = subprocess.call(command, stdout=file, stderr=file, close_fds=False)
    if status != 0:
        raise BuildError(
            f"foldnorm could not compile its PyTorch binding (exit status {status}).\n"
            f"{shlex.join(command)}\n{log.read_text(errors='replace')[:6000]}"
        )


def _say(message: str) -> None:
    print(f"foldnorm: {message}", file=sys.stderr, flush=True)
