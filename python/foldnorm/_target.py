"""The PyTorch and Python that a binding is for, its name, and how it is compiled."""

import hashlib
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

PREBUILT = "prebuilt"


@dataclass(frozen=True)
class Target:
    """PyTorch's builds of one commit share a binding, for any CUDA version or none."""

    torch_folder: Path
    torch_version: str
    torch_commit: str
    python_tag: str
    python_headers: Path
    is_rocm: bool = False
    has_cxx11_abi: bool = True
    has_openmp: bool = True

    @classmethod
    def running(cls) -> "Target":
        return cls(
            Path(torch.__file__).parent,
            str(torch.__version__),
            torch.version.git_version,
            f"{sys.implementation.cache_tag}{sys.abiflags}",
            Path(sysconfig.get_path("include")),
            torch.version.hip is not None,
            torch.compiled_with_cxx11_abi(),
            torch.backends.openmp.is_available(),  # type: ignore[no-untyped-call]
        )

    def name(self, native: Path) -> str:
        """It changes with all that the binding depends on, the source in `native` included."""
        digest = hashlib.sha256(repr((self.torch_commit, self.is_rocm, self.flags())).encode())
        for source in sorted([*native.glob("binding/**/*.*"), *native.glob("include/*/*.h")]):
            digest.update(source.relative_to(native).as_posix().encode() + source.read_bytes())
        release = self.torch_version.partition("+")[0]
        return f"torch-{release}-{self.python_tag}-{digest.hexdigest()[:16]}"

    def prebuilt(self, native: Path) -> Path:
        """Where a wheel holds the binding, if it does."""
        return native / PREBUILT / f"{self.name(native)}.so"

    def flags(self) -> list[str]:
        flags = ["-std=c++20", "-O2", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-DNDEBUG"]
        flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(self.has_cxx11_abi)}")
        if self.has_openmp:
            flags.append("-fopenmp")  # at::parallel_for is a template, and serial without it
        return flags

    def include_flags(self, native: Path) -> list[str]:
        headers = self.torch_folder / "include"
        theirs = [headers, headers / "torch/csrc/api/include", self.python_headers]
        ours = [native / "include", native / "binding"]
        return [*(f"-I{folder}" for folder in ours), *(f"-isystem{folder}" for folder in theirs)]

    def arguments(self, native: Path, library: Path) -> list[str]:
        """The compiler's, for `library`. Its one source file is written beside it."""
        # One translation unit, since PyTorch's headers are most of the work.
        whole = library.with_suffix(".cpp")
        sources = sorted(native.glob("binding/**/*.cpp"))
        whole.write_text("".join(f'#include "{source}"\n' for source in sources))
        compiling = [*self.flags(), *self.include_flags(native), str(whole), "-o", str(library)]
        folders = [f"-L{native}", f"-L{self.torch_folder / 'lib'}"]
        libraries = ["-lfoldnorm", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        return [*compiling, "-shared", *folders, *libraries]
