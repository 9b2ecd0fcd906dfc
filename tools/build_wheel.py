"""Builds a manylinux wheel that holds the kernels and PyTorch's bindings, into dist/."""

import argparse
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

ROOT = Path(__file__).resolve().parent.parent
if TYPE_CHECKING:
    from foldnorm._target import Target
else:  # by its path, since the package need not be installed
    Target = runpy.run_path(str(ROOT / "python/foldnorm/_target.py"))["Target"]

PLATFORM = "manylinux_2_28_x86_64"  # PyTorch's own
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
TORCHES = ["2.11.0", "2.16.0"]  # the oldest that is supported, and the newest that is tested
# A card runs the machine code of an earlier one of its major version, and later ones the PTX.
CARDS = "7.5 8.0 9.0 10.0 12.0+PTX"
# From GCC 13 on, <iostream> needs a newer libstdc++ than the platform has.
COMPILER = ["gxx_linux-64=12", "sysroot_linux-64=2.28"]
# The first that has Blackwell. Its machine code runs on drivers from 525, and CUDA 13's from 580.
CUDA = ["cuda-nvcc=12.8", "cuda-cudart-static=12.8", "cuda-version=12.8"]
PLATFORM_LIBSTDCXX = ["--no-deps", "libstdcxx-ng=7.5"]
# Loaded before the binding, by PyTorch or by foldnorm.
ALREADY_LOADED = ["libtorch*.so", "libc10.so", "libgomp.so.1", "libfoldnorm.so"]


def run(*command: str | Path, **variables: str) -> None:
    subprocess.run([str(word) for word in command], check=True, env=os.environ | variables)


def fetched(folder: Path, *command: str) -> Path:
    """Runs a command that fills the folder, which is its last argument, unless it has before."""
    done = folder / "fetched-by"
    if not (done.exists() and done.read_text() == repr(command)):
        print(f"Fetching {folder.name}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        run(*command, folder)
        done.write_text(repr(command))
    return folder


def from_conda(folder: Path, packages: list[str]) -> Path:
    options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    return fetched(folder, "micromamba", "create", *options, *packages, "--prefix")


def linker_flags(work: Path, compiler: Path) -> list[str]:
    """Takes from the compiler's libstdc++ only what the platform's lacks, as Red Hat's do."""
    shared = from_conda(work / "libstdc++", PLATFORM_LIBSTDCXX) / "lib/libstdc++.so.6"
    (archive,) = compiler.parent.parent.glob("lib/gcc/*/*/libstdc++.a")
    (work / "link").mkdir(exist_ok=True)
    (work / "link/libstdc++.so").write_text(f'GROUP("{shared}" "{archive}")\n')
    # GCC's own rules, since conda's would make each library look for others in its folder.
    (work / "link/specs").write_bytes(subprocess.check_output([compiler, "-dumpspecs"]))
    return [f"-specs={work / 'link/specs'}", f"-L{work / 'link'}", "-Wl,--exclude-libs,ALL", "-s"]


def unpacked_core(work: Path, compiler: Path, linking: list[str], has_cuda: bool) -> Path:
    flavour = work / ("cuda" if has_cuda else "cpu")
    for folder in ("raw", "unpacked"):
        shutil.rmtree(flavour / folder, ignore_errors=True)
    run(
        *(sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps", "--no-build-isolation"),
        *(ROOT, "--wheel-dir", flavour / "raw", f"--config-settings=build-dir={flavour / 'core'}"),
        f"--config-settings=cmake.define.FOLDNORM_CUDA={'ON' if has_cuda else 'OFF'}",
        f"--config-settings=cmake.define.CMAKE_SHARED_LINKER_FLAGS={shlex.join(linking)}",
        CXX=str(compiler),
        CUDACXX=str(compiler.with_name("nvcc")),
        CUDAHOSTCXX=str(compiler),
        TORCH_CUDA_ARCH_LIST=os.environ.get("TORCH_CUDA_ARCH_LIST") or CARDS,
    )
    (raw,) = (flavour / "raw").iterdir()
    run("wheel", "unpack", raw, "--dest", flavour / "unpacked")
    (tree,) = (flavour / "unpacked").iterdir()
    return tree


def target_for(work: Path, torch: str, python: str) -> Target:
    """PyTorch's headers and symbols are the same for every Python, so one download serves all."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    folder = fetched(work / f"torch-{torch}", *install, f"torch=={torch}", "--target") / "torch"
    commit = runpy.run_path(str(folder / "version.py"))["git_version"]
    prefix = from_conda(work / f"python-{python}", ["--no-deps", f"python={python}"])
    tag = f"cpython-{python.replace('.', '')}"
    return Target(folder, torch, commit, tag, prefix / f"include/python{python}")


def add_binding(target: Target, native: Path, kept: Path, compiler: list[str]) -> None:
    prebuilt = target.prebuilt(native)
    finished, library = kept / prebuilt.name, kept / f"unfinished-{prebuilt.name}"
    if not finished.exists():
        print(f"Compiling {prebuilt.name}", flush=True)
        run(*compiler, f"-ffile-prefix-map={native}=foldnorm", *target.arguments(native, library))
        library.replace(finished)
    shutil.copy(finished, prebuilt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="keeps the tools and objects for the next time")
    parser.add_argument("--cpu", action="store_true", help="leave out the CUDA kernels")
    parser.add_argument("--python", nargs="+", default=PYTHONS, help="versions to bind")
    parser.add_argument("--torch", nargs="+", default=TORCHES, help="versions to bind")
    options = parser.parse_args()
    if shutil.which("micromamba") is None:
        parser.error("install micromamba, which fetches a compiler for older systems than this")

    work = options.work.resolve()
    tools = from_conda(work / "tools", COMPILER + CUDA)
    compiler = tools / "bin/x86_64-conda-linux-gnu-g++"
    linking = linker_flags(work, compiler)
    targets = [target_for(work, t, python) for t in options.torch for python in options.python]
    tree = unpacked_core(work, compiler, linking, not options.cpu)

    native, kept = tree / "foldnorm/_native", work / "bindings"
    for folder in (kept, targets[0].prebuilt(native).parent):
        folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        command = [str(compiler), *linking, f"-ffile-prefix-map={work}=."]
        list(pool.map(lambda target: add_binding(target, native, kept, command), targets))

    run("wheel", "pack", tree, "--dest-dir", tree.parent)
    (packed,) = tree.parent.glob("*.whl")
    run(
        *("auditwheel", "repair", packed, "--plat", PLATFORM, "--only-plat"),
        *(f"--exclude={name}" for name in ALREADY_LOADED),
        *("--wheel-dir", ROOT / "dist" / ("cpu" if options.cpu else "")),
    )


if __name__ == "__main__":
    main()
