"""Finds the widths at which the plan changes, and checks both sides of each."""

import re
from functools import cache
from itertools import pairwise

import pytest
import torch

import foldnorm

from row_norm.oracle import check_rows

ROWS = 3


@pytest.mark.parametrize("ragged", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_both_sides_of_each_threshold(ragged, dtype, device):
    def width_of(packs):
        return packs * 16 // dtype.itemsize + ragged

    @cache
    def kind_of_plan(packs):
        width = width_of(packs)
        x = torch.ones(ROWS, width, dtype=dtype, device=device, requires_grad=True)
        with foldnorm.plans.watch() as plans:
            foldnorm.layer_norm(x, width, x[0], x[1]).backward(x.detach())
        text = " ".join(plans).replace("full", "register")  # which alternate from width to width
        return re.findall(r"register|unaligned|pipelined|column|pieces=1\b|packs=\d+|split=1", text)

    def thresholds(low, high):
        if kind_of_plan(low) == kind_of_plan(high):
            return []
        if high - low == 1:
            return [low, high]
        middle = (low + high) // 2
        return thresholds(low, middle) or thresholds(middle, high)

    grid = sorted({int(1.2**power) for power in range(64)})
    found = [packs for pair in pairwise(grid) for packs in thresholds(*pair)]
    assert found
    for packs in found:
        check_rows("layer", ROWS, width_of(packs), dtype, device)
