"""Compiles the PyTorch binding against the installed PyTorch, once, into a cache."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import torch

from foldnorm import _cache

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
    native = native_folder()
    digest = hashlib.sha256(repr((torch.version.git_version, compiler_flags())).encode())
    for source in sorted([*native.glob("binding/**/*.*"), *native.glob("include/foldnorm/*.h")]):
        digest.update(source.relative_to(native).as_posix().encode() + source.read_bytes())
    python = f"{sys.implementation.cache_tag}{sys.abiflags}"
    name = f"torch-{torch.__version__}-{python}-{platform.machine()}-{digest.hexdigest()[:16]}"
    with _explaining_cache_errors():
        return _cache.place_of(Path(name, f"{MODULE_NAME}.so"))


def build() -> Path:
    """Returns the binding's path, after compiling it unless the cache has it whole."""
    target = binding_path()
    if not _cache.holds(target):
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


def compiler_flags() -> list[str]:
    flags = ["-std=c++20", "-O2", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-DNDEBUG"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    if torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        flags.append("-fopenmp")  # at::parallel_for is a template, and serial without it
    if torch.version.cuda:
        flags.append("-DUSE_CUDA")
    return flags


def include_flags() -> list[str]:
    torch_headers = Path(torch.__file__).parent / "include"
    theirs = [
        torch_headers,
        torch_headers / "torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    ours = [native_folder() / "include", native_folder() / "binding"]
    return [*(f"-I{folder}" for folder in ours), *(f"-isystem{folder}" for folder in theirs)]


def _link_flags() -> list[str]:
    libraries = ["foldnorm", "c10", "torch_cpu", "torch_python"]
    if torch.version.cuda:
        libraries.append("torch_cuda")
    folders = [native_folder(), Path(torch.__file__).parent / "lib"]
    return ["-shared", *(f"-L{folder}" for folder in folders), *(f"-l{name}" for name in libraries)]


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
    if (program := shutil.which(command[0])) is None:
        raise BuildError(
            f"foldnorm needs a C++20 compiler for its PyTorch binding, and found no "
            f"'{command[0]}'. Install g++ 11 or newer, or set CXX."
        )
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise BuildError(
            f"foldnorm needs Python.h for its PyTorch binding, and {sysconfig.get_path('include')} "
            "has none. Install Python's development package, such as python3-dev."
        )
    return [os.path.abspath(program), *command[1:]]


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
        # One translation unit, since PyTorch's headers are most of the work.
        sources = sorted(native_folder().glob("binding/**/*.cpp"))
        whole, built = folder / "binding.cpp", folder / target.name
        whole.write_text("".join(f'#include "{source}"\n' for source in sources))
        command = [*compiler, *compiler_flags(), *include_flags(), str(whole), "-o", str(built)]
        _run_compiler([*command, *_link_flags()], folder / "log")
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
