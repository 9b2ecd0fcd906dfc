"""The environment that `make` sets up, from a folder of made-up packages."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def write_wheel(folder, name, version, needs=None):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        "METADATA": metadata + (f"Requires-Dist: {needs}\n" if needs else ""),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", text)


@pytest.mark.slow
def test_an_optional_package_never_replaces_pytorch(tmp_path):
    write_wheel(tmp_path, "torch", "99")
    write_wheel(tmp_path, "peer", "2", needs="torch==99")
    write_wheel(tmp_path, "peer", "1", needs=f"torch=={torch.__version__.split('+')[0]}")
    (tmp_path / "optional.txt").write_text("absent\npeer\n")
    offline = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    settings = [f"PYTHON={sys.executable}", f"VENV={tmp_path}/venv"]
    command = ["make", "test-packages", *settings, f"OPTIONAL={tmp_path}/optional.txt"]
    said = subprocess.check_output(command, cwd=ROOT, env=offline, text=True)
    assert "Going on without absent" in said
    installed = {each.name for each in (tmp_path / "venv").rglob("*.dist-info")}
    assert "peer-1.dist-info" in installed
    assert "torch-99.dist-info" not in installed
