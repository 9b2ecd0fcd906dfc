"""What only the CPU path has: instruction sets, threads and its own 16-bit conversions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foldnorm

from row_norm.oracle import make_parameters


def run_with(instruction_set, *arguments):
    environment = os.environ | {"FOLDNORM_CPU": instruction_set}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )


def same_or_both_nan(a, b):
    return ((a == b) | (a.isnan() & b.isnan())).all()


@pytest.mark.parametrize("width", [1, 256])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_conversions_match_pytorchs(half, width):
    def converted(values, dtype):
        values = values.view(-1, width)
        return foldnorm.add_rms_norm(values, torch.zeros_like(values, dtype=dtype), width)[
            1
        ].flatten()

    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)
    assert same_or_both_nan(converted(every, torch.float32), every.float())
    # Each value, the ties between neighbours, what lies just beside those, and NaNs of any payload.
    ties = ((every[:-1].double() + every[1:].double()) / 2).float().view(torch.int32)
    bits = [
        every.float().view(torch.int32),
        ties - 1,
        ties,
        ties + 1,
        torch.tensor([-1, 2**31 - 1, 0x477FF000], dtype=torch.int32),
    ]
    floats = torch.cat([*bits, torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32)]).view(
        torch.float32
    )
    assert same_or_both_nan(converted(floats, half), floats.to(half))


@pytest.mark.parametrize(("rows", "width"), [(5000, 96), (3, 300_000)])
def test_the_number_of_threads_changes_no_bit(rows, width):
    x, y = torch.randn(2, rows, width)
    leaves = [t.requires_grad_() for t in (x, *make_parameters("layer", width, x.dtype, "cpu"))]
    results = []
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            output = foldnorm.layer_norm(leaves[0], width, *leaves[1:])
            results.append(
                [
                    output,
                    foldnorm.tanimoto(x, y),
                    foldnorm.tanimoto(x, y, 0),
                    foldnorm.dice_loss(
                        x.view(1, 3, -1), y.view(1, 3, -1) > 0, activation="softmax"
                    ),
                    *torch.autograd.grad(output, leaves, y),
                ]
            )
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", ["baseline", "avx2", "avx512"])
def test_instruction_set(instruction_set):
    info = run_with(instruction_set, "-m", "foldnorm", "info")
    if "this processor runs" in info.stderr:
        pytest.skip(f"this processor has no {instruction_set}")
    assert f"{instruction_set} kernels" in info.stdout
    chosen = "not cuda and (conversions or every_small_width or random_problems"
    chosen += " or constant_rows or extreme_logits or one_element or every_formula"
    chosen += " or any_length or empty_fingerprints or thresholds_are_exact)"
    tests = run_with(
        instruction_set, "-m", "pytest", "-q", "-x", "-k", chosen, str(Path(__file__).parents[1])
    )
    assert tests.returncode == 0, tests.stdout[-3000:]


@pytest.mark.slow
def test_an_unknown_instruction_set_is_named():
    result = run_with("mmx", "-m", "foldnorm", "info")
    assert result.returncode == 2
    assert "FOLDNORM_CPU is 'mmx'" in result.stderr
