"""`exact=True` gives the bits of the eager expression."""

import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foldnorm

from common.oracle import channels_last, shifted
from tanimoto.oracle import check_tanimoto, eager_tanimoto, related_pair


def served_by(x, y, dim, eps=1e-6):
    """Checks the bits, and returns the plan."""
    with foldnorm.plans.watch() as plans:
        found = foldnorm.tanimoto(x, y, dim, eps, exact=True)
    wide = torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32
    expected = eager_tanimoto(x.to(wide), y.to(wide), dim, eps)
    torch.testing.assert_close(
        found, expected, rtol=0, atol=0, equal_nan=True, msg=f"{x.shape} {plans}"
    )
    (plan,) = plans
    return plan


def assert_fused(shape, dim=1, place=lambda tensor: tensor, dtype=torch.float32):
    x, y = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(2))
    assert served_by(place(x), y, dim).startswith("exact ")


@pytest.mark.cuda
def test_random_shapes_are_fused(dtype):
    choose = random.Random(0)
    for _ in range(600):
        width = int(2 ** choose.uniform(0, 24))
        rows = int(2 ** choose.uniform(0, min(17, 27 - width.bit_length())))
        place = shifted if choose.random() < 0.2 else lambda x: x
        assert_fused((rows, width), place=place, dtype=dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [1, 2, 3, 7, 8, 15, 16, 17, 529, 600])
def test_both_sides_of_each_threshold(rows):
    for width in [
        *range(1, 140),
        *(
            w + i
            for w in (256, 2048, 7680, 8160, 16320, 32640, 65280, 130560)
            for i in range(-1, 4)
        ),
    ]:
        assert_fused((rows, width))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((32, 64, 56, 56), (1, 2, 3)),
        ((5, 7, 33, 31), (3, 2)),
        ((1, 1, 999, 1), (1, 2, 3)),
        ((100_003,), 0),
        ((4, 50, 51), (0, 1, 2)),
        ((1, 70_000_001), 1),
    ],
)
def test_trailing_dimensions_are_fused(shape, dim):
    assert_fused(shape, dim)


@pytest.mark.parametrize("width", [5, 1001, 200_000])
@pytest.mark.parametrize(("scale", "eps"), [(1e-21, 0.0), (1e-3, 0.1), (1e19, 1e-6), (0.0, 0.0)])
def test_denormals_overflow_and_eps(width, scale, eps, device):
    x, y = (scale * t for t in related_pair((20, width), torch.float32, device))
    x[3, 2] = torch.nan
    assert served_by(x, y, 1, eps).startswith("exact " if device == "cuda" else "eager ")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32, torch.bool])
def test_other_dtypes_are_converted_first(dtype, device):
    x, y = (3 * t for t in related_pair((9, 3000), torch.float32, device))
    assert served_by(x.to(dtype), y.to(dtype), 1).startswith(
        "exact " if device == "cuda" else "eager "
    )


def test_everything_else_is_the_eager_expression(device):
    x, y = related_pair((6, 8, 30, 30), torch.float32, device)
    for operands, dim, reason in [
        ((x, y), 1, "not the last"),
        ((channels_last(x), channels_last(y)), (1, 2, 3), "not contiguous"),
        ((x, y[:1]), (1, 2, 3), "broadcast"),
        ((x[0, 0, 0], y), -1, "broadcast"),
        ((x.double(), y), -1, "float64"),
        ((x[:0], y[:0]), -1, "empty"),
    ]:
        plan = served_by(*operands, dim)
        assert plan.startswith("eager expression")
        assert (reason if device == "cuda" else "not on a CUDA device") in plan


@pytest.mark.parametrize(("shape", "dim"), [((5, 4099), None), ((3, 40, 7), 1)])
def test_gradients(shape, dim, dtype, device):
    check_tanimoto(*related_pair(shape, dtype, device), dim, keepdim=True, exact=True)


def test_the_module(device):
    x, y = related_pair((4, 9000), torch.float32, device)
    module = pickle.loads(pickle.dumps(foldnorm.nn.Tanimoto(exact=True)))
    assert torch.equal(module(x, y), eager_tanimoto(x, y, 1))


FIRST_CALL_IN_A_GRAPH = """
import torch, foldnorm
from tanimoto.oracle import eager_tanimoto
x, y = torch.randn(2, 20, 50_000, device="cuda")
graph = torch.cuda.CUDAGraph()
with foldnorm.plans.watch() as plans:
    with torch.cuda.graph(graph):
        captured = foldnorm.tanimoto(x, y, exact=True)
    state = torch.cuda.get_rng_state()
    later = foldnorm.tanimoto(x, y, exact=True)
assert torch.equal(state, torch.cuda.get_rng_state())
graph.replay()
assert torch.equal(captured, later) and torch.equal(later, eager_tanimoto(x, y, 1))
assert "captured" in plans[0] and plans[1].startswith("exact "), plans
"""


@pytest.mark.cuda
@pytest.mark.slow
def test_the_order_is_checked_only_outside_graph_capture():
    command = [sys.executable, "-c", FIRST_CALL_IN_A_GRAPH]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.cuda
@pytest.mark.slow
def test_a_process_may_start_with_16_bits():
    script = (
        "import torch, foldnorm; x = torch.ones(2, 9, device='cuda').bfloat16()\n"
        "with foldnorm.plans.watch() as plans: foldnorm.tanimoto(x, x, exact=True)\n"
        "assert plans[0].startswith('exact '), plans"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
