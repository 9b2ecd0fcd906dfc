"""Forces the streamed, tiled, column and exact kernels. `make sanitize` runs these tests."""

import pytest
import torch

import foldnorm

from common.forcing import (
    IN_CLUSTER,
    SPLIT_TEAMS,
    TEAMS,
    assert_all_followed,
    assert_followed,
    needs_clusters,
)
from common.oracle import padded, shifted
from tanimoto.oracle import check_pairwise, check_sums, check_tanimoto, eager_tanimoto, related_pair

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("threads", "teams", "width"),
    [(1, 64, 9), (4, 16, 48), (4, 16, 63), (32, 2, 301), (64, 2, 1000), (128, 1, 2051)],
)
def test_tiled_rows(threads, teams, width, dtype):
    words = f"threads={threads} teams={teams}"
    x, y = (t.abs() for t in related_pair((3 * teams + 1, width), dtype, "cuda"))
    with foldnorm.plans.watch(f"{words} tiled=1", f"{words} tiled=1") as plans:
        check_tanimoto(x, y)
        check_sums(shifted(x, 3), padded(y, 5, 1), frozen=["y"])
        check_tanimoto(shifted(x[:1]), y, frozen=["x"])
    assert_all_followed(plans, "tiled", *words.split())


@pytest.mark.parametrize(
    ("lanes", "depth", "pieces"), [(64, 1, 1), (3, 21, 1), (32, 4, 3), (7, 9, 2)]
)
@pytest.mark.parametrize("run", [1, 4])
def test_columns(lanes, depth, pieces, run, dtype):
    words = f"lanes={lanes} depth={depth} pieces={pieces}"
    x, y = (t.abs() for t in related_pair((2, 107, 20), dtype, "cuda"))
    with foldnorm.plans.watch(*[f"{words} scalar={int(run == 1)}"] * 2) as plans:
        check_tanimoto(x, y, 1)
        check_sums(x[..., :1], y, 1, frozen=["x"])
    assert_all_followed(plans, "columns", f"run={run}", *words.split())
    with foldnorm.plans.watch(f"scalar={int(run == 1)}") as plans:
        check_sums(x[:, :1], y, -1, frozen=["y"])  # a float32 slope beside each row
    assert_followed(plans[-1], "columns", f"run={run}")


@pytest.mark.parametrize(
    "shape", [(9, 5), (3, 100), (20, 301), (3, 1001), (17, 8163), (1, 131_075)]
)
@pytest.mark.parametrize("packs", [1, 2, 4])
def test_exact(shape, packs, dtype):
    x, y = related_pair(shape, dtype, "cuda")
    expected = eager_tanimoto(x.float(), y.float(), 1)
    with foldnorm.plans.watch(f"packs={packs} block_threads={64 * packs}") as plans:
        for first in (x, shifted(x)):
            assert torch.equal(foldnorm.tanimoto(first, y, exact=True), expected)
    assert_followed(plans[0], "exact", f"packs={packs}")


@pytest.mark.parametrize(("width", "together"), [(3, 4), (14, 2), (49, 4)])
def test_narrow_columns_take_rows_together(width, together, dtype):
    for pieces in (1, 3):
        with foldnorm.plans.watch(*[f"pieces={pieces}"] * 2) as plans:
            check_tanimoto(*related_pair((3, 260, width), dtype, "cuda"), 1)
        assert_all_followed(plans, "columns", "run=4", f"together={together}")


@pytest.mark.parametrize("words", ["pieces=1 depth=3", "pieces=1 depth=1", "pieces=2 lanes=8"])
@pytest.mark.parametrize(("width", "run"), [(200, 4), (37, 1)])
def test_a_querys_gradient_takes_one_pass(width, run, words, dtype):
    x, y = related_pair((3, 41, width), dtype, "cuda")
    with foldnorm.plans.watch(backward=words) as plans:
        check_tanimoto(x[0, 0], y, -1)
        check_tanimoto(y[0], x[0, :1], -1, frozen=["x"])
        check_sums(y, x[0, 0], -1)
    assert len(plans) == 6
    assert_all_followed(plans[1::2], "columns", f"run={run}", *words.split())


@pytest.mark.parametrize("width", [3, 8])
def test_a_querys_rows_are_cut_to_the_room_for_their_slopes(width, dtype):
    x, y = related_pair((5000, width), dtype, "cuda")
    with foldnorm.plans.watch(backward="pieces=1") as plans:
        check_tanimoto(x[0], y, -1)
    assert_followed(plans[1], "columns", "pieces=3")


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("width", [36, 37])
def test_short_columns(length, width, dtype):
    x, y = related_pair((5, length, width), dtype, "cuda")
    check_sums(x, y, 1)
    check_tanimoto(x, y.roll(1, 0), 1)


def test_pairwise():
    for left, right in [((5, 8), (8, 8)), ((2, 3, 8), (2, 7, 8)), ((3, 8), (1, 8))]:
        check_pairwise(torch.rand(left, device="cuda"), 2 + torch.rand(right, device="cuda"))


@pytest.mark.parametrize("team", TEAMS | SPLIT_TEAMS)
def test_streamed_rows(team, dtype):
    threads, pieces, join = (TEAMS | SPLIT_TEAMS)[team]
    if pieces > 1 and join == IN_CLUSTER:
        needs_clusters()
    x, y = related_pair((7, pieces * max(threads, 8) * 64 - 5), dtype, "cuda")
    for packs in (1, 2, 4):
        words = [f"packs={packs}", f"threads={threads}", f"pieces={pieces}"]
        with foldnorm.plans.watch(
            " ".join([*words, join, "tiled=0"]), " ".join([*words, f"reversed={packs % 2} tiled=0"])
        ) as plans:
            check_tanimoto(x, y)
            check_tanimoto(x, shifted(y))
        assert_all_followed(plans, *words)
