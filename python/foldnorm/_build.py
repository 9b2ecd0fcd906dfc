"""Compiles the PyTorch binding against the installed PyTorch, once, into a cache."""

import fcntl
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

import torch

MODULE_NAME = "foldnorm_binding"
CORE_NAME = "libfoldnorm.so"
OLDEST_TORCH = "2.11"


class BuildError(RuntimeError):
    """The binding could not be compiled."""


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


def cache_folder() -> Path:
    if chosen := os.environ.get("FOLDNORM_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "foldnorm"


def binding_path() -> Path:
    """Where the binding for this PyTorch, Python and source is, or will be."""
    native = native_folder()
    digest = hashlib.sha256(repr((torch.version.git_version, compiler_flags())).encode())
    for source in sorted([*native.glob("binding/*.*"), *native.glob("include/foldnorm/*.h")]):
        digest.update(source.name.encode() + source.read_bytes())
    python = f"{sys.implementation.cache_tag}{sys.abiflags}"
    name = f"torch-{torch.__version__}-{python}-{platform.machine()}-{digest.hexdigest()[:16]}"
    return cache_folder() / name / f"{MODULE_NAME}.so"


def build() -> Path:
    """Returns the binding's path, after compiling it if no process has yet."""
    target = binding_path()
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target.parent / "lock"):
            if not target.exists():
                _compile_into(target)
    except OSError as error:
        raise BuildError(
            f"foldnorm cannot build its PyTorch binding in {target.parent}: {error}. "
            "Set FOLDNORM_CACHE_DIR to a folder that you can write to."
        ) from error
    return target


def compiler_flags() -> list[str]:
    flags = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]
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
    return [f"-I{native_folder() / 'include'}", *(f"-isystem{folder}" for folder in theirs)]


def _link_flags() -> list[str]:
    libraries = ["foldnorm", "c10", "torch_cpu", "torch_python"]
    if torch.version.cuda:
        libraries.append("torch_cuda")
    folders = [native_folder(), Path(torch.__file__).parent / "lib"]
    return ["-shared", *(f"-L{folder}" for folder in folders), *(f"-l{name}" for name in libraries)]


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # The kernel drops this lock when its process dies, so a killed build blocks nobody.
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another process to compile the PyTorch binding")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _compiler() -> list[str]:
    if torch.__version__ < f"{OLDEST_TORCH}.dev0":  # compared as versions, not as text
        raise BuildError(
            f"foldnorm needs PyTorch {OLDEST_TORCH} or newer, and found {torch.__version__}."
        )
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"foldnorm needs a C++20 compiler for its PyTorch binding, and found no "
            f"'{command[0]}'. Install g++ 11 or newer, or set CXX."
        )
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise BuildError(
            f"foldnorm needs Python.h for its PyTorch binding, and {sysconfig.get_path('include')} "
            "has none. Install Python's development package, such as python3-dev."
        )
    return command


def _compile_into(target: Path) -> None:
    compiler = _compiler()
    _say(f"compiling the binding for PyTorch {torch.__version__}, once; it takes about a minute")
    for abandoned in target.parent.glob("unfinished-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=target.parent) as folder:
        # One translation unit, since PyTorch's headers are most of the work.
        sources = sorted(native_folder().glob("binding/*.cpp"))
        whole = Path(folder) / "binding.cpp"
        whole.write_text("".join(f'#include "{source}"\n' for source in sources))
        built = Path(folder) / target.name
        command = [*compiler, *compiler_flags(), *include_flags(), str(whole), "-o", str(built)]
        command += _link_flags()
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if result.returncode != 0:
            raise BuildError(
                "foldnorm could not compile its PyTorch binding "
                f"(exit status {result.returncode}).\n{shlex.join(command)}\n{result.stderr[:6000]}"
            )
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(target)  # the only step that other processes can see


def _say(message: str) -> None:
    print(f"foldnorm: {message}", file=sys.stderr, flush=True)
