"""Forces the image and channel norms' kernels. `make sanitize` runs these tests."""

import pytest
import torch

import foldnorm

from common.forcing import assert_all_followed, assert_followed, needs_clusters
from common.oracle import shifted
from image_norm.neighbours import EVERYTHING, check_neighbours
from image_norm.oracle import check_image, check_module, make_image, make_module

pytestmark = pytest.mark.cuda

# (an image's height and width, channels-last, the grain that it gets)
GRAINS = {
    "along": ((20, 22), False, "grain=1x4"),
    "across": ((19, 23), True, "grain=4x1"),
    "single planes": ((19, 23), False, "grain=1x1"),
    "single rows": ((19, 23), True, "grain=1x1 scalar=1"),
}
CUTS = {
    "block": "register_tile=0 split=0 channels=12 pieces=1 tiles=1",
    "streaming block": "register_tile=0 split=0 channels=24 pieces=1 tiles=5 stages=2",
    "cluster": "register_tile=0 split=0 channels=12 pieces=3 tiles=1",
    "streaming cluster": "register_tile=0 split=0 channels=12 pieces=2 tiles=4 stages=3",
    "split": "register_tile=0 register_map=0 split=1 channels=12",
    "split stream": "register_tile=0 register_map=0 split=1 channels=4 stages=1",
}
REGISTER_CUTS = {
    "block": "register_tile=1 split=0 channels=12 pieces=1",
    "cluster": "register_tile=1 split=0 channels=24 pieces=3",
    "split": "register_tile=1 register_map=1 split=1 channels=12",
}
DTYPES = {
    "gn silu": torch.float16,
    "gn leaky_relu": torch.float16,
    "S0": torch.bfloat16,
    "B0 eval": torch.float32,
}


@pytest.mark.parametrize("formula", DTYPES)
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("grain", GRAINS)
def test_image_cuts(grain, cut, formula):
    if "cluster" in cut:
        needs_clusters()
    size, last, words = GRAINS[grain]
    expected, *forced = words.split()
    with foldnorm.plans.watch(
        *[" ".join([CUTS[cut], "threads=64 tile_kib=1", *forced])] * 2
    ) as plans:
        check_image(
            formula,
            (2, 24, *size),
            2 if cut == "split stream" else 4,
            DTYPES[formula],
            "cuda",
            last,
        )
    assert len(plans) == 2
    assert_all_followed(plans, "image", expected, *CUTS[cut].split())


@pytest.mark.parametrize("formula", DTYPES)
@pytest.mark.parametrize("cut", REGISTER_CUTS)
@pytest.mark.parametrize("grain", ["along", "across"])
def test_register_tiles(grain, cut, formula, dtype):
    if "cluster" in cut:
        needs_clusters()
    size, last, expected = GRAINS[grain]
    grains = {"block": 8, "cluster": 3, "split": 5}[cut]
    with foldnorm.plans.watch(*[f"{REGISTER_CUTS[cut]} grains={grains} threads=64"] * 2) as plans:
        check_image(formula, (2, 24, *size), 4, dtype, "cuda", last)
    assert_all_followed(plans, expected, *REGISTER_CUTS[cut].split())


@pytest.mark.parametrize("formula", ["gn", "gn silu", "gn leaky_relu", "S0", "S2", "S1 gelu"])
@pytest.mark.parametrize(("size", "pieces"), [((6, 8), 1), ((16, 25), 1), ((24, 37), 3)])
def test_groups_as_rows(size, pieces, formula, dtype):
    if pieces > 1:
        needs_clusters()
    x = make_image((2, 18, *size), dtype, "cuda")
    for parameters in {dtype, torch.float32}:
        module = make_module(formula, 18, 3, parameters, "cuda")
        frozen = ("x", "weight", "bias", "v") if pieces == 1 else ()
        with foldnorm.plans.watch(f"rows=1 pieces={pieces}") as plans:
            check_module(formula, module, x, frozen=frozen)
        assert_followed(plans[0], "rows=1", f"pieces={pieces}")


@pytest.mark.parametrize("hopper", [0, 1])
@pytest.mark.parametrize("grain", GRAINS)
def test_batch_statistics(grain, hopper):
    size, last, words = GRAINS[grain]
    expected, *forced = words.split()
    with foldnorm.plans.watch(
        *[" ".join([f"register_tile=0 tile_kib=1 hopper={hopper}", *forced])] * 2
    ) as plans:
        check_image("B0", (3, 8, *size), 1, torch.bfloat16, "cuda", last)
    assert_all_followed(plans, expected, "split=1")


@pytest.mark.parametrize("frozen", [["x"], ["weight", "bias", "v"]], ids=["input", "parameters"])
@pytest.mark.parametrize("cut", ["cluster", "split"])
@pytest.mark.parametrize("cuts", [CUTS, REGISTER_CUTS], ids=["shared", "register"])
def test_frozen_parts(cuts, cut, frozen):
    if "cluster" in cut:
        needs_clusters()
    with foldnorm.plans.watch(backward=cuts[cut]) as plans:
        check_image("S0", (2, 24, 20, 22), 4, torch.float32, "cuda", frozen=frozen)
    assert_followed(plans[1], *(word for word in cuts[cut].split() if "map" not in word))


@pytest.mark.parametrize("last", [False, True])
def test_turns(last):
    with foldnorm.plans.watch(backward="turns=3") as plans:
        check_image("gn gelu", (7, 24, 3, 3), 4, torch.float32, "cuda", last)
    assert_followed(plans[1], "turns=3")


@pytest.mark.parametrize(
    ("size", "offset", "result"),
    [
        ((7, 7), 0, "in-place"),
        ((7, 7), 1, "staged"),
        ((6, 6), 4, "staged"),
        ((64, 64), 0, "direct"),
    ],
)
def test_where_results_go(size, offset, result):
    x = shifted(make_image((2, 16, *size), torch.float16, "cuda"), offset)
    with foldnorm.plans.watch("register_tile=0", "register_tile=0") as plans:
        check_module("S2", make_module("S2", 16, 8, x.dtype, "cuda"), x)
    assert_all_followed(plans, f"result={result}")


@pytest.mark.parametrize("formula", ["layer", "rms"])
@pytest.mark.parametrize(
    ("size", "run", "words"),
    [
        ((14, 14), 4, "tile_kib=4 turns=1"),
        ((14, 14), 4, "tile_kib=4 block_threads=64 turns=3"),
        ((6, 6), 4, "tile_kib=64 turns=1"),
        ((7, 7), 1, "tile_kib=64 turns=3"),
        ((9, 11), 1, "tile_kib=2 block_threads=96 turns=1"),
    ],
)
def test_channel_tiles(size, run, words, formula, dtype):
    with foldnorm.plans.watch(words, words) as plans:
        check_image(formula, (3, 37, *size), 1, dtype, "cuda")
    assert_followed(plans[0], "channels", f"run={run}")
    assert_followed(plans[1], "channels", f"run={run}", words.split()[-1])


@pytest.mark.parametrize("formula", ["gn gelu", "S0", "S2", "B0", "B1", "B2", "B0 eval"])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "shape", [(2, 8, 4, 4), (1, 4, 1, 9), (37, 12, 3, 1), (3, 20, 19, 23), (100, 36, 1, 2)]
)
def test_small_images_take_one_launch(shape, last, formula, dtype):
    with foldnorm.plans.watch("small=1", "small=1") as plans:
        check_image(formula, shape, 4, dtype, "cuda", last)
    assert_followed(plans[1], "small=1")
    assert ("small=1" in plans[0]) == (formula in ("B0", "B1", "B2"))


@pytest.mark.parametrize("kind", ["group", "instance"])
@pytest.mark.parametrize("cut", [*CUTS.values(), *REGISTER_CUTS.values()])
@pytest.mark.parametrize("grain", ["along", "across"])
def test_sides_in_every_cut(grain, cut, kind):
    if "split=0" in cut and "pieces=1" not in cut:
        needs_clusters()
    size, last, expected = GRAINS[grain]
    options = {"gate": "silu", "groups": 2 if "channels=12" in cut else 6}
    with foldnorm.plans.watch(*[f"{cut} threads=64 tile_kib=1"] * 2) as plans:
        for sides in ("INPUT_BIAS SCALE shift", "input_bias scale SHIFT"):
            check_neighbours(kind, (2, 24, *size), sides, torch.float16, "cuda", last, **options)
    assert_all_followed(plans, expected, *cut.split())


@pytest.mark.parametrize("kind", ["batch", "frozen"])
@pytest.mark.parametrize("words", ["register_tile=0 register_map=0 split=1", "hopper=0"])
@pytest.mark.parametrize("grain", GRAINS)
def test_batch_norm(grain, words, kind):
    size, last, expected = GRAINS[grain]
    expected, *forced = expected.split()
    with foldnorm.plans.watch(*[" ".join([words, "tile_kib=1", *forced])] * 2) as plans:
        check_neighbours(kind, (3, 8, *size), "", torch.bfloat16, "cuda", last, gate="relu")
    assert_all_followed(plans, expected)


@pytest.mark.parametrize("gate", ["relu", "silu"])
@pytest.mark.parametrize("neighbours", ["residual", EVERYTHING])
@pytest.mark.parametrize(("threads", "grains"), [(32, 1), (64, 7), (512, 64)])
@pytest.mark.parametrize("grain", GRAINS)
def test_streamed_residuals(grain, threads, grains, neighbours, gate, dtype):
    size, last, expected = GRAINS[grain]
    expected, *forced = expected.split()
    words = " ".join([f"streamed_threads={threads} streamed_grains={grains}", *forced])
    with foldnorm.plans.watch(words, words) as plans:
        check_neighbours("batch", (3, 24, *size), neighbours, dtype, "cuda", last, gate=gate)
    assert_all_followed(plans, expected, "residual")
