"""Installs into a fresh environment that borrows only the dependencies, and runs the examples."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
WHEELS = sorted(ROOT.glob("dist/**/*.whl"))
EXAMPLES = ["tanimoto.py", "layer_norm.py", "evo_norm.py"]
IMPORT_TIME = (
    "import time, torch; start = time.perf_counter(); import foldnorm;"
    "foldnorm.layer_norm(torch.ones(8), 8); print(time.perf_counter() - start)"
)

pytestmark = pytest.mark.slow


class Environment:
    def __init__(self, folder, **variables):
        self.folder, self.python = folder, folder / "venv/bin/python"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        (site,) = folder.glob("venv/lib/*/site-packages")
        # Plain lines, so that the checkout's editable install stays unseen.
        borrowed = [path for path in sys.path if path.endswith("-packages")]
        (site / "borrowed.pth").write_text("\n".join(borrowed))
        self.variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "CXX")}
        self.variables |= {"FOLDNORM_CACHE_DIR": str(folder / "cache"), **variables}

    def run(self, *arguments, **variables):
        command, variables = [self.python, *arguments], self.variables | variables
        return subprocess.check_output(command, cwd=self.folder, env=variables, text=True)

    def install(self, what, *options):
        pip = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
        self.run(*pip, what, *options)

    def assert_runs_examples(self, devices):
        where = self.run("-c", "import foldnorm; print(foldnorm.__file__)")
        assert where.startswith(str(self.folder))
        files = [shutil.copy(ROOT / "examples" / name, self.folder) for name in EXAMPLES]
        for device in devices:
            said = self.run("-m", "foldnorm", "compare", "--device", device, *files)
            assert said.count(": match") == len(files)


def devices(has_cuda=True):
    return ["cpu", "cuda"] if has_cuda and torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("wheel", WHEELS, ids=lambda wheel: wheel.parent.name)
def test_a_wheel_needs_no_compiler(wheel, tmp_path):
    """Skipped until `make wheel` has run."""
    environment = Environment(tmp_path, PATH=str(tmp_path / "venv/bin"))
    environment.install(wheel)
    environment.assert_runs_examples(devices(wheel.parent.name != "cpu"))
    assert min(float(environment.run("-c", IMPORT_TIME)) for _ in range(3)) < 1
    assert not (tmp_path / "cache").exists()
    with zipfile.ZipFile(wheel) as files:
        assert not [name for name in files.namelist() if os.fsencode(ROOT) in files.read(name)]


def test_a_git_url_installs(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a checkout")
    environment = Environment(tmp_path)
    settings = ["FOLDNORM_CUDA=IF_GPU", "FOLDNORM_CPU_KERNELS=NATIVE"]  # which are quicker
    environment.variables.pop("CUDAARCHS", None)
    environment.install(f"git+{ROOT.as_uri()}", *(f"-Ccmake.define.{each}" for each in settings))
    environment.assert_runs_examples(devices())


def test_the_source_package_has_all_that_a_checkout_builds_from(tmp_path, monkeypatch):
    backend = pytest.importorskip("scikit_build_core.build")
    monkeypatch.chdir(ROOT)
    with tarfile.open(tmp_path / backend.build_sdist(str(tmp_path))) as package:
        packed = {name.partition("/")[2] for name in package.getnames()}
    tracked = subprocess.check_output(["git", "ls-files"], text=True).splitlines()
    assert packed >= {name for name in tracked if (ROOT / name).exists()}
    assert not [name for name in packed if name.startswith(("build/", "dist/", ".venv/"))]
