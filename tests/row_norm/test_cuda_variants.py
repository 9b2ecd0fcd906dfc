"""Forces every compiled kernel of the norms and of streamed Tanimoto, and every way to run it.

`make sanitize` runs these tests.
"""

import itertools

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
from common.oracle import assert_accurate, padded, shifted
from row_norm.oracle import check_norm, check_rows, exact_norm, make_parameters, our_norm
from row_norm.sides import FORMS, check_sides, random_operands, usual_operands
from tanimoto.oracle import check_tanimoto, related_pair

pytestmark = pytest.mark.cuda


def pack_of(dtype):
    return 16 // dtype.itemsize


GRID_TEAMS = {"grid": (64, 5, "grid_reduction=1"), "long_grid": (32, 37, "grid_reduction=1")}
REGULAR_TEAMS = {  # a power of two of warps
    "two_warps": (64, 1, IN_CLUSTER),
    "eight_warps": (256, 1, IN_CLUSTER),
    "regular_cluster": (128, 8, IN_CLUSTER),
}
ALL_TEAMS = TEAMS | SPLIT_TEAMS | GRID_TEAMS | REGULAR_TEAMS


def few_rows(team):
    """Enough for several warps and blocks, and no more: racecheck is slow."""
    threads, pieces, _ = ALL_TEAMS[team]
    return 37 if threads < 32 else 5 if pieces == 1 else 2


def forced_cut(team, packs, pack):
    """The words that force a cut, and a width that leaves its last threads partly empty."""
    threads, pieces, join = ALL_TEAMS[team]
    if pieces > 1 and join == IN_CLUSTER:
        needs_clusters()
    width = (threads * pieces * packs - threads // 3) * pack
    return f"packs={packs} threads={threads} {join}", width, f"pieces={pieces}"


@pytest.mark.parametrize("team", TEAMS)
def test_register_forward(norm, team, dtype):
    for packs, preloads in [(1, 1), (2, 1), (3, 1), (4, 1), (3, 0), (4, 0)]:
        cut, width, pieces = forced_cut(team, packs, pack_of(dtype))
        x = torch.randn(few_rows(team), width, dtype=dtype, device="cuda")
        for parameters, options in itertools.product(
            {dtype, torch.float32}, [{}, {"residual": x.flip(0), "weight_offset": 1.0}]
        ):
            with foldnorm.plans.watch(f"{cut} preloads={preloads} full=0") as plans:
                check_norm(
                    norm, x, (width,), *make_parameters(norm, width, parameters, "cuda"), **options
                )
            assert_followed(plans[0], "register", pieces, f"preloads={preloads}", *cut.split())


@pytest.mark.parametrize("team", TEAMS | REGULAR_TEAMS)
def test_full_forward(norm, team, dtype):
    threads, pieces, _ = ALL_TEAMS[team]
    preloading = [4] if pieces > 1 else [3, 4] if threads > 32 else [2, 3, 4]
    variants = [*((packs, 1) for packs in preloading), (3, 0), (4, 0), (8, 0)]
    for (packs, preloads), parameters in itertools.product(variants, {dtype, torch.float32}):
        cut = forced_cut(team, packs, pack_of(dtype))[0] + f" preloads={preloads}"
        width = threads * pieces * packs * pack_of(dtype)
        x = padded(torch.randn(few_rows(team), width, dtype=dtype, device="cuda"), 8)
        operands = (norm, x, (width,), *make_parameters(norm, width, parameters, "cuda"))
        with foldnorm.plans.watch(cut) as plans:
            output = check_norm(*operands)[0]
        assert_followed(plans[0], "full", f"pieces={pieces}", *cut.split())
        if packs <= 4:
            with foldnorm.plans.watch(f"{cut} full=0"):
                assert torch.equal(our_norm(*operands)[0], output)


@pytest.mark.parametrize("team", TEAMS)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def test_widening_forward(norm, team, half):
    for packs, parameters in [(2, half), (4, torch.float32)]:
        cut, width, pieces = forced_cut(team, packs, 4)
        width -= width % 8
        x, residual = torch.randn(2, few_rows(team), width, device="cuda")
        weight, bias = make_parameters(norm, width, parameters, "cuda")
        frozen = ("x", "residual", "weight", "bias")  # the backward pass has other kernels
        with foldnorm.plans.watch(cut) as plans:
            check_norm(
                norm,
                padded(x.to(half), 8),
                (width,),
                weight,
                bias,
                residual=residual,
                weight_offset=packs / 4 % 1,
                frozen=frozen,
            )
        assert_followed(plans[0], "widening", pieces, *cut.split())


def test_a_cut_that_no_full_kernel_has_goes_to_the_register_one(norm):
    with foldnorm.plans.watch("packs=2 preloads=0") as plans:
        check_rows(norm, 5, 512, torch.bfloat16, "cuda")
    assert_followed(plans[0], "register", "packs=2")


@pytest.mark.parametrize("team", [team for team in TEAMS if team != "lane"])
def test_unaligned_forward(norm, team, dtype):
    for packs, parameters in itertools.product((3, 4, 8), {dtype, torch.float32}):
        cut, width, pieces = forced_cut(team, packs, pack_of(dtype))
        width += 2 * packs - 1
        x = torch.randn(few_rows(team), width, dtype=dtype, device="cuda")
        weight, bias = make_parameters(norm, width, parameters, "cuda")
        frozen = ("x", "weight", "bias")  # the backward pass has other kernels
        teams = " teams=32" if team == "lanes" else ""
        with foldnorm.plans.watch(f"{cut} unaligned=1{teams}") as plans:
            output = check_norm(norm, x, (width,), weight, bias, frozen=frozen)[0]
            moved = [None if each is None else shifted(each) for each in (weight, bias)]
            assert torch.equal(our_norm(norm, x, (width,), *moved)[0], output)
            if packs <= 4:
                assert torch.equal(our_norm(norm, shifted(x, 3), (width,), weight, bias)[0], output)
                check_norm(
                    norm,
                    padded(x, 6, 1),
                    (width,),
                    shifted(weight),
                    weight_offset=1.0,
                    frozen=frozen,
                )
                check_norm(norm, x, (width,), None, bias, frozen=frozen)
            if norm == "layer":
                assert torch.equal(foldnorm.layer_norm_(x, width, weight, bias), output)
        assert len(plans) >= (5 if packs <= 4 else 2)
        assert_all_followed(plans, "unaligned", pieces, *cut.split())


@pytest.mark.parametrize(("packs", "pieces"), [(1, 1), (1, 35), (5, 3), (16, 2)])
def test_cooperative_forward(norm, packs, pieces, dtype):
    frozen = ("x", "weight", "bias")  # the backward pass has other kernels
    width = (512 * pieces * packs - 171) * pack_of(dtype)
    x = padded(torch.randn(3, width, dtype=dtype, device="cuda"), 8)
    for parameters in {dtype, torch.float32}:
        weight, bias = make_parameters(norm, width, parameters, "cuda")
        with foldnorm.plans.watch(f"grid_reduction=1 packs={packs} row_blocks=2") as plans:
            output = check_norm(norm, x, (width,), weight, bias, frozen=frozen)[0]
            if packs == 5:
                check_norm(norm, x, (width,), weight, weight_offset=1.0, frozen=frozen)
                check_norm(norm, x, (width,), None, bias, frozen=frozen)
                if norm == "layer":
                    assert torch.equal(foldnorm.layer_norm_(x.clone(), width, weight, bias), output)
        assert_all_followed(plans, "cooperative", "row_blocks=2")


@pytest.mark.parametrize("team", TEAMS)
def test_register_backward(norm, team, dtype):
    for (packs, lanes), parameters in itertools.product(
        [(1, 1), (2, 8), (3, 32), (4, 64)], {dtype, torch.float32}
    ):
        cut, width, pieces = forced_cut(team, packs, pack_of(dtype))
        x = torch.randn(few_rows(team), width, dtype=dtype, device="cuda")
        with foldnorm.plans.watch(backward=f"{cut} columns=1 lanes={lanes}") as plans:
            check_norm(
                norm,
                x,
                (width,),
                *make_parameters(norm, width, parameters, "cuda"),
                residual=x.flip(0) if packs % 2 else None,
            )
        assert_followed(plans[1], "register", f"lanes={lanes}", pieces, *cut.split())


@pytest.mark.parametrize("width", [3, 61, 101, 250, 1003, 9001])
def test_scalar_kernels(norm, width, dtype):
    if width > 8192:
        needs_clusters()
    rows = 150 if width < 128 else 37 if width < 8192 else 3
    x = torch.randn(rows, width, dtype=dtype, device="cuda")
    for parameters, (down, options) in itertools.product(
        {dtype, torch.float32},
        [
            (1, {}),
            (3, {"residual": shifted(x.flip(0)), "weight_offset": 1.0}),
            (2, {"frozen": ["weight"]}),
        ],
    ):
        with foldnorm.plans.watch("scalar=1", f"scalar=1 row_blocks={down}") as plans:
            check_norm(
                norm,
                padded(x, 3, 1),
                (width,),
                *make_parameters(norm, width, parameters, "cuda"),
                **options,
            )
        assert_all_followed(plans, "register", "scalar=1")
        if norm == "layer" or "frozen" not in options:  # else no parameter has a gradient
            assert_followed(plans[1], f"down={down}")


@pytest.mark.parametrize(("rows", "packs"), [(5000, 1), (4200, 3), (4100, 33)])
@pytest.mark.parametrize("frozen", [(), ("weight",)])
def test_many_short_rows_are_shared_among_column_blocks(rows, packs, frozen, dtype):
    with foldnorm.plans.watch() as plans:
        check_rows("layer", rows, packs * pack_of(dtype), dtype, "cuda", frozen=frozen)
    assert_followed(plans[1], "register", "column")
    assert "down=1" not in plans[1].split()


@pytest.mark.parametrize("team", TEAMS | SPLIT_TEAMS | GRID_TEAMS)
@pytest.mark.parametrize("staging", ["pipelined", "pipelined-general", "pipelined-ragged"])
def test_pipelined(norm, team, staging, dtype):
    ragged = staging == "pipelined-ragged"
    pack = 1 if ragged else pack_of(dtype)
    held = (
        [(17, 9), (22, 14), (26, 18), (30, 22)]
        if ragged
        else [(8, 8), (16, 16), (24, 24), (32, 24)]
    )
    for stages, (forward, backward) in enumerate(held, 1):
        for direction, elements in enumerate([forward, backward]):
            if team in GRID_TEAMS and direction == 0:
                continue
            cut, width, pieces = forced_cut(team, elements // pack, pack)
            width -= ragged and width % 2 == 0
            forced = ["", ""]
            teams, row_blocks = max(1, 64 // ALL_TEAMS[team][0]), stages % 3 + 1
            forced[direction] = (
                f"{cut} pipelined=1 general={int(staging != 'pipelined')} columns=0 "
                f"stages={stages} teams={teams} row_blocks={row_blocks} reversed={stages % 2}"
            )
            rows = teams * row_blocks * stages + 1 + teams // 2  # a stage is used twice
            x = torch.randn(rows, width, dtype=dtype, device="cuda")
            with foldnorm.plans.watch(*forced) as plans:
                check_norm(
                    norm,
                    x,
                    (width,),
                    *make_parameters(norm, width, dtype, "cuda"),
                    residual=x.flip(0) if stages < 3 else None,
                )
            assert_followed(plans[direction], staging, pieces, *cut.split())


@pytest.mark.parametrize("team", TEAMS)
def test_fused_register_kernels(norm, team, dtype):
    cases = zip([1, 2, 4], ["relu", "gelu", "silu"], [(), ("weight",), ()], strict=True)
    for (packs, activation, frozen), parameters in itertools.product(cases, {dtype, torch.float32}):
        cut, width, pieces = forced_cut(team, packs, pack_of(dtype))
        x = torch.randn(few_rows(team), width, dtype=dtype, device="cuda")
        both = make_parameters(norm, width, parameters, "cuda")
        with foldnorm.plans.watch(cut, cut if packs <= 2 else "") as plans:
            check_norm(norm, x, (width,), *both, frozen=frozen, activation=activation)
        assert_all_followed(plans[: 2 if packs <= 2 else 1], "register", pieces, *cut.split())


@pytest.mark.parametrize("team", TEAMS | SPLIT_TEAMS | GRID_TEAMS)
@pytest.mark.parametrize("staging", ["pipelined", "pipelined-general", "pipelined-ragged"])
def test_fused_pipelined_kernels(norm, team, staging, dtype):
    ragged = staging == "pipelined-ragged"
    pack = 1 if ragged else pack_of(dtype)
    cases = [(0, 17, "relu"), (1, 22, "gelu")] if ragged else [(1, 16, "silu")]
    if staging == "pipelined-general":  # a fused forward pass has no aligned staging
        cases += [(0, 16, "gelu"), (0, 32, "relu")]
    for direction, elements, activation in cases:
        if team in GRID_TEAMS and direction == 0:
            continue
        cut, width, pieces = forced_cut(team, elements // pack, pack)
        width -= ragged and width % 2 == 0
        teams = max(1, 64 // ALL_TEAMS[team][0])
        forced = ["", ""]
        forced[direction] = (
            f"{cut} pipelined=1 general={int(staging != 'pipelined')} teams={teams} row_blocks=2"
        )
        with foldnorm.plans.watch(*forced) as plans:
            check_rows(norm, 4 * teams + 1, width, dtype, "cuda", activation=activation)
        assert_followed(plans[direction], staging, pieces, *cut.split())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def test_unaligned_forward_in_four_lanes(norm, half):
    for width in (119, 126, 149):
        with foldnorm.plans.watch("teams=64") as plans:
            check_rows(norm, 70, width, half, "cuda")
        assert_followed(plans[0], "unaligned", "threads=4")


@pytest.mark.parametrize(
    ("kernel", "width", "forced"),
    [
        ("unaligned", 9001, "packs=8 threads=64 unaligned=1"),
        ("cooperative", 21000, "packs=6 grid_reduction=1 row_blocks=2"),
    ],
)
def test_hard_values_in_kernels_for_wide_rows(kernel, width, forced):
    if kernel == "unaligned":
        needs_clusters()
    x = torch.randn(6, width, device="cuda")
    x[0], x[1] = 0.1, torch.finfo(x.dtype).max
    x[2] = 100 + 0.01 * x[2]
    x[3, 0], x[3, -1] = torch.nan, torch.inf
    x[5, 0] = 1e5
    weight, bias = make_parameters("layer", width, x.dtype, "cuda")
    with foldnorm.plans.watch(forced) as plans:
        output = foldnorm.layer_norm(x, width, weight, bias)
    assert_followed(plans[0], kernel, forced.split()[0])
    exact = exact_norm("layer", x, (width,), weight, bias)
    assert torch.equal(output[:2], bias.expand(2, -1))
    assert (output[2] - exact[2]).abs().max() < 5e-3
    assert not output[3].isfinite().any()
    assert_accurate(output[4:], exact[4:])


@pytest.mark.parametrize(("heads", "width"), [(43, 13), (43, 100), (3, 1003)])
def test_staging_of_awkward_operands(norm, heads, width, dtype):
    x, residual = torch.randn(2, 7 * heads, width, device="cuda")
    weight, bias = make_parameters(norm, width, dtype, "cuda")
    for place in (
        shifted,
        lambda t: padded(t, 3, 1),
        lambda t: padded(t.view(7, heads * width), 5).view(7, heads, width),
    ):
        placed = [place(x.to(dtype)), place(residual)]
        with foldnorm.plans.watch("pipelined=1 row_blocks=2", "row_blocks=2 columns=0") as plans:
            check_norm(
                norm,
                placed[0],
                (width,),
                shifted(weight),
                bias,
                residual=placed[1],
                incoming=placed,
            )
        assert [plan.startswith("pipelined-") for plan in plans] == [True, True]


@pytest.mark.parametrize("width", [13, 104, 1003])
@pytest.mark.parametrize("stages", [1, 3])
def test_staging_of_a_repeated_gradient(norm, width, stages, dtype):
    x = torch.randn(133, width, dtype=dtype, device="cuda")
    gradient = shifted(torch.randn_like(x[0])).expand_as(x)
    teams = 32 if width == 13 else 8 if width == 104 else 4
    with foldnorm.plans.watch(
        backward=f"general=1 row_blocks=1 teams={teams} stages={stages}"
    ) as plans:
        check_norm(
            norm, x, (width,), *make_parameters(norm, width, dtype, "cuda"), incoming=[gradient]
        )
    assert_followed(plans[1], f"teams={teams}", f"stages={stages}")


@pytest.mark.parametrize(("rows", "width"), [(5, 24), (700, 1001), (9000, 40)])
@pytest.mark.parametrize("frozen", [("x",), ("x", "weight"), ("x", "bias")])
def test_parameter_gradients_alone(norm, rows, width, frozen, dtype):
    check_rows(norm, rows, width, dtype, "cuda", frozen=frozen)


@pytest.mark.parametrize(("rows", "width"), [(9, 1001), (3, 16384), (40, 70_001), (3, 300_000)])
def test_as_on_a_card_without_clusters(norm, rows, width, dtype):
    with foldnorm.plans.watch("hopper=0", "hopper=0") as plans:
        check_rows(norm, rows, width, dtype, "cuda")
        check_tanimoto(*related_pair((rows, width), dtype, "cuda"))
    assert len(plans) == 4
    assert all({"pieces=1", "split=1", "grid_reduction=1"} & set(plan.split()) for plan in plans)


def test_a_frozen_parameter_costs_nothing(norm):
    with foldnorm.plans.watch() as plans:
        check_rows(norm, 8, 4096, torch.bfloat16, "cuda", frozen=("weight", "bias"))
    assert "column" not in plans[1]


@pytest.mark.parametrize("forced", ["threads=48", "packs=9", "speed=11", "packs", "mma=1"])
def test_an_impossible_plan_is_refused(forced):
    x = torch.ones(2, 64, dtype=torch.float16, device="cuda")
    with foldnorm.plans.watch(forced), pytest.raises(RuntimeError, match="plan"):
        foldnorm.layer_norm(x, 64, x[0], x[1])


@pytest.mark.parametrize(
    ("form", "width", "words"),
    [
        *itertools.product(
            FORMS, [256], ["scalar=1", "hopper=0 row_blocks=1", "stages=1 shared=64"]
        ),
        *itertools.product(
            FORMS, [64], ["packs=2 teams=32 row_blocks=2", "stages=3 teams=16 row_blocks=1"]
        ),
        *itertools.product(
            sorted(FORMS.keys() - {"rotary"}), [1160], ["threads=32 packs=2 teams=3"]
        ),
    ],
)
def test_rows_with_sides(form, width, words, dtype):
    with foldnorm.plans.watch(words, words) as plans:
        check_sides(form, usual_operands(form, (3, 70, width), "cuda", dtype))
    assert_all_followed(plans, "conditioned", *(["pack=1"] if "scalar" in words else []))


@pytest.mark.parametrize("words", ["", "hopper=0 teams=32", "scalar=1"])
@pytest.mark.parametrize(
    ("weight", "cos", "sin", "turns"),
    [
        ((), (35, 1), (35, 1), 6),  # along the heads
        ((12,), (35, 1), (35, 1), 3),  # the samples
        ((12,), (3, 1, 1), (3, 1, 1), 5),  # the tokens
        ((), (3, 35, 1), (35, 12), 1),
    ],
    ids=str,
)
@pytest.mark.parametrize(("width", "rotated"), [(128, 128), (96, 32), (12, 8), (512, 512)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rows_that_rotate_alike(interleaved, width, rotated, weight, cos, sin, turns, words):
    shapes = {"weight": (*weight, width), "cos": (*cos, rotated), "sin": (*sin, rotated)}
    operands = random_operands("cuda", torch.bfloat16, x=(3, 35, 12, width), **shapes)
    words = words.replace("32", "32" if width <= 128 else "3")
    with foldnorm.plans.watch(f"turns=6 {words}") as plans:
        found = check_sides("rotary", operands, interleaved=interleaved)[0]
    assert_followed(plans[0], f"turns={turns}")
    with foldnorm.plans.watch(f"turns=1 {words}"):
        assert torch.equal(found, FORMS["rotary"](**operands, interleaved=interleaved))
