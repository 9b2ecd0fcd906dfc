"""Which cards are built for, and what the others are told."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from foldnorm import _build

ROOT = Path(__file__).parents[2]


def python_output(program, **variables):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("8.0", "[80-real]"),
        ("7.5 8.6;9.0a 12.0+PTX", "[75-real;86-real;90-real;120]"),
        ("5.2 7.0 8.0 8.0+PTX 8.0", "[80]"),
        ("Volta;Ampere", "[80-real;86]"),
        ("7.0", "7.5 or newer"),
        ("sm_80", "'sm_80' in TORCH_CUDA_ARCH_LIST is no compute capability"),
    ],
)
def test_pytorchs_list_of_architectures(listed, expected, tmp_path):
    if (cmake := shutil.which("cmake")) is None:
        pytest.skip("needs CMake")
    (script := tmp_path / "script.cmake").write_text(
        "cmake_minimum_required(VERSION 3.25)\n"
        f'include("{ROOT}/cmake/TorchArchitectures.cmake")\n'
        f'architectures_from_torch(found "{listed}")\n'
        'message("[${found}]")\n'
    )
    done = subprocess.run([cmake, "-P", script], capture_output=True, text=True)
    assert expected in " ".join(done.stderr.split())
    assert (done.returncode == 0) == expected.startswith("[")


def test_rocm_is_told_once():
    """Its binding is stood in for by this PyTorch's."""
    program = f"""
import pathlib, torch
torch.version.hip = "7.0"
import foldnorm
foldnorm._build.build = lambda: pathlib.Path({str(_build.build())!r})
for _ in range(2):
    foldnorm.layer_norm(torch.ones(8), 8)
"""
    assert python_output(program).count("foldnorm has no kernels for ROCm") == 1


@pytest.mark.cuda
def test_a_card_without_kernels_is_named():
    """The driver is told to take only PTX, and then not to compile it."""
    said = python_output(
        "import torch, foldnorm; foldnorm.layer_norm(torch.empty(2, 8, device='cuda'), 8)",
        CUDA_FORCE_PTX_JIT="1",
        CUDA_DISABLE_PTX_JIT="1",
    )
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    assert f"no kernels for {torch.cuda.get_device_name()}" in said
    assert f"TORCH_CUDA_ARCH_LIST={capability}" in said


CONTEXTS = "print([torch._C._cuda_hasPrimaryContext(i) for i in range(torch.cuda.device_count())])"
MODEL = """
import torch, foldnorm
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.ReLU())
foldnorm.fuse(model.to(device))(torch.ones(2, 8, device=device)).sum().backward()
bits = foldnorm.fingerprints.pack(torch.rand(9, 64) < 0.3)
foldnorm.fingerprints.top_k(bits.to(device), bits, 2)
"""


@pytest.mark.cuda
def test_work_on_the_cpu_makes_no_context():
    assert str([False] * torch.cuda.device_count()) in python_output(
        f"device = 'cpu'{MODEL}{CONTEXTS}"
    )


@pytest.mark.cuda
def test_work_on_the_second_card_makes_no_context_on_the_first():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert "[False, True" in python_output(f"device = 'cuda:1'{MODEL}{CONTEXTS}")
