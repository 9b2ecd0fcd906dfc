"""Rules of the sources that no run can show."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "src"
KERNELS = sorted(SOURCES.glob("*/cuda/**/*.cu*"))


def includes_of(source):
    return set(re.findall(r'#include "(.*)"', source.read_text()))


def included_by(source):
    found, waiting = set(), [source]
    while waiting:
        names = includes_of(waiting.pop()) - found
        found |= names
        waiting += [SOURCES / name for name in names if (SOURCES / name).exists()]
    return found


@pytest.mark.parametrize(
    ("tree", "crossings"),
    [
        ("src", {("image_norm/cuda/group_rows.cu", "row_norm/cuda/register_rows.cuh")}),
        ("torch", set()),
    ],
)
def test_a_family_includes_only_itself_and_what_is_common(tree, crossings):
    sources = [each.relative_to(ROOT / tree) for each in (ROOT / tree).glob("*/**/*.*")]
    assert sources
    assert crossings == {
        (source.as_posix(), name)
        for source in sources
        for name in includes_of(ROOT / tree / source)
        if "/" in name
        and name.split("/")[0] not in (source.parts[0], "common", "foldnorm", "include")
    }


def test_a_new_choice_to_force_rebuilds_no_kernel():
    def has_table(source):
        return any(name.endswith("/forced.h") for name in included_by(source))

    assert has_table(SOURCES / "row_norm/operators.cpp")
    assert KERNELS
    assert [each.name for each in KERNELS if has_table(each)] == []


def test_no_load_or_store_in_assembly_can_move_past_a_barrier():
    text = "".join(each.read_text() for each in KERNELS)
    statements = re.findall(r"\basm\b.*?\);$", text, re.DOTALL | re.MULTILINE)
    accesses = [each for each in statements if re.search(r"\b(ld|st|cp)\.", each)]
    assert accesses
    assert [each for each in accesses if "volatile" not in each or '"memory"' not in each] == []
