"""Compiles an operator of your own on foldnorm's kernels."""

import ctypes
import shlex
from typing import Any

from foldnorm import _build


def options() -> dict[str, Any]:
    """Keyword arguments for `torch.utils.cpp_extension.load_inline`, with foldnorm's headers."""
    native = _build.native_folder()
    core = native / _build.CORE_NAME
    ctypes.CDLL(str(core))  # by its path, so that the extension finds it wherever it lies
    folders = (native / "include", native / "binding" / "include", native / "skeletons")
    # Or else two builds in one process share the static variables of templates with equal names.
    hidden = "-fvisibility=hidden"
    return {
        "extra_include_paths": [str(folder) for folder in folders],
        "extra_cflags": ["-std=c++20", "-O2", "-DUSE_CUDA", hidden],
        "extra_cuda_cflags": ["-std=c++20", "-O3", f"-Xcompiler={hidden}"],
        "extra_ldflags": [shlex.quote(str(core))],
        "no_implicit_headers": True,  # PyTorch's would take nvcc longer than the kernels do
        "is_python_module": False,
    }
