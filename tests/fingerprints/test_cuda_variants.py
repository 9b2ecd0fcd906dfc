"""Forces the fingerprint kernels. `make sanitize` runs these tests."""

import re

import pytest
import torch

import foldnorm

from common.forcing import assert_all_followed
from fingerprints.oracle import check_all, check_pairwise, check_top_k, make_sets

pytestmark = pytest.mark.cuda


@pytest.fixture(
    params=["tanimoto", foldnorm.fingerprints.Tversky(0.9, 0.2)], ids=["tanimoto", "tversky"]
)
def metric(request):
    return request.param


def has_bit_mma():
    built_for = re.findall(r"\d+", foldnorm._binding.load().build_info()[1])
    return torch.cuda.get_device_capability()[0] in (8, 9) and max(map(int, built_for)) >= 80


@pytest.mark.parametrize("mma", [0, 1])
@pytest.mark.parametrize("ragged", [0, 3], ids=["aligned", "ragged"])
@pytest.mark.parametrize("size", [16, 128, 192, 256, 320, 512, 640, 1024, 1152, 2048])
def test_scans(size, ragged, mma, metric):
    if mma and not has_bit_mma():
        pytest.skip("needs a card with a quick 1-bit MMA, and kernels that are built for it")
    with foldnorm.plans.watch(f"mma={mma} groups=2 pieces=2 growth=4") as plans:
        check_all(*make_sets(41, 1203, 8 * (size - ragged), "cuda"), metric=metric)
    assert len(plans) == 3
    assert_all_followed(plans, f"mma={mma}", "groups=2", "pieces=2")


@pytest.mark.parametrize("hopper", [0, 1])
@pytest.mark.parametrize("targets", [1, 2, 5, 513, 1100, 1538, 1539])
def test_rows_of_scores_at_any_alignment(targets, hopper, metric):
    a, b = make_sets(70, targets, 100, "cuda")
    a[3] = b[-1] = 0
    with foldnorm.plans.watch(f"hopper={hopper} groups=3 pieces=2"):
        check_pairwise(a, b, 0.5, metric)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_tiny_rows_are_read_within_their_bounds(size):
    check_all(*make_sets(7, 99, 8 * size, "cuda", density=0.4))


@pytest.mark.parametrize("k", [1, 40, 700, 4200])
@pytest.mark.parametrize("words", ["growth=2", "growth=5 batch=16", "growth=64 crowded=1"])
def test_rounds(words, k, metric):
    with foldnorm.plans.watch(words) as plans:
        check_top_k(*make_sets(37, 25_000, 64, "cuda"), k, metric=metric)
    assert "samples=0" not in plans[0]


@pytest.mark.parametrize("words", ["growth=3 batch=50", "growth=200 crowded=1 batch=64"])
def test_batches_leave_out_each_querys_own_row(words):
    with foldnorm.plans.watch(words) as plans:
        check_top_k(make_sets(1500, 0, 64, "cuda")[0], None, 3)
    assert "batch=1500" not in plans[0]
