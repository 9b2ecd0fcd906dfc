"""Runs clang-tidy on all C++: the core and its tests, the CUDA kernels, and the PyTorch binding.

python tools/tidy.py build
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from foldnorm import _build
from foldnorm._target import Target

ROOT = Path(__file__).absolute().parent.parent
Job = tuple[Path, list[str]]


def core_jobs(build: Path) -> list[Job]:
    jobs = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        words = shlex.split(entry["command"])
        if (
            source.suffix == ".cpp"
            and source.is_relative_to(ROOT)
            and not source.is_relative_to(build)
        ):
            flags = [word for word in words[1 : words.index("-o")] if not word.startswith("-W")]
            if "-mavx512f" not in flags:  # of the CPU kernels' builds, AVX2 has the most code
                jobs[source] = flags
    jobs.setdefault(
        ROOT / "src/common/cuda/absent.cpp", ["-std=c++20", f"-I{ROOT}/include", f"-I{ROOT}/src"]
    )
    jobs[ROOT / "examples/cpp/main.cpp"] = ["-std=c++20", f"-I{ROOT}/include"]
    return list(jobs.items())


def cuda_jobs() -> list[Job]:
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    if nvcc is None:
        print("clang-tidy: skipping the CUDA kernels, since nvcc was not found")
        return []
    flags = [
        "-std=c++20",
        "-xcuda",
        "--cuda-host-only",
        "--cuda-gpu-arch=sm_90",
        "-Wno-unknown-cuda-version",
    ]
    flags += [
        f"--cuda-path={Path(nvcc).resolve().parent.parent}",
        f"-I{ROOT}/include",
        f"-I{ROOT}/src",
    ]
    sources = [*sorted(ROOT.glob("src/**/*.cu")), ROOT / "include/foldnorm/similarity.cuh"]
    return [(source, [*flags, "-Wno-pragma-once-outside-header"]) for source in sources]


def binding_job(scratch: Path) -> Job:
    whole = scratch / "binding.cpp"
    sources = [*sorted(ROOT.glob("torch/**/*.cpp")), *ROOT.glob("torch/include/foldnorm/*.h")]
    whole.write_text("".join(f'#include "{source}"  // NOLINT\n' for source in sources))
    flags = [flag for flag in Target.running().flags() if flag != "-fopenmp"]
    return whole, [
        *flags,
        f"-I{ROOT}/include",
        f"-I{ROOT}/torch",
        *Target.running().include_flags(_build.native_folder()),
    ]


def passes(job: Job) -> bool:
    source, flags = job
    command = [
        "clang-tidy",
        "--quiet",
        f"--config-file={ROOT}/.clang-tidy",
        str(source),
        "--",
        *flags,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(
        f"clang-tidy {source}",
        result.stdout + result.stderr if result.returncode else "",
        flush=True,
    )
    return result.returncode == 0


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [binding_job(Path(scratch)), *cuda_jobs(), *core_jobs(Path(sys.argv[1]).absolute())]
        return 0 if all(list(pool.map(passes, jobs))) else 1


if __name__ == "__main__":
    sys.exit(main())
