"""Rules of the CUDA sources that no run can show."""

import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"
KERNELS = sorted(SOURCES.glob("cuda/*.cu*"))


def included_by(source):
    found, waiting = set(), [source]
    while waiting:
        names = set(re.findall(r'#include "(.*)"', waiting.pop().read_text())) - found
        found |= names
        waiting += [SOURCES / name for name in names if (SOURCES / name).exists()]
    return found


def test_a_new_choice_to_force_rebuilds_no_kernel():
    assert "plan/forced.h" in included_by(SOURCES / "api/entry_points.cpp")
    assert [each.name for each in KERNELS if "plan/forced.h" in included_by(each)] == []


def test_no_load_or_store_in_assembly_can_move_past_a_barrier():
    text = "".join(each.read_text() for each in KERNELS)
    statements = re.findall(r"\basm\b.*?\);$", text, re.DOTALL | re.MULTILINE)
    accesses = [each for each in statements if re.search(r"\b(ld|st|cp)\.", each)]
    assert accesses
    assert [each for each in accesses if "volatile" not in each or '"memory"' not in each] == []
