"""What each line of a function takes from outside it, and what it changes there."""

import dis
import functools
from dataclasses import dataclass, field
from types import CodeType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_FILLERS = ("EXTENDED_ARG", "NOP")
_EFFECTS = {
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), "changes the attribute"),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "changes the global"),
    "IMPORT_NAME": "imports",
}


@dataclass
class Line:
    # Each is a variable's name, and the attributes that are read from it at once: `F.relu`.
    globals: list[list[str]] = field(default_factory=list)
    cells: list[list[str]] = field(default_factory=list)
    changed_cells: list[str] = field(default_factory=list)
    inherited: list[str] = field(default_factory=list)  # attributes of `super()`
    effect: str | None = None


@functools.lru_cache(maxsize=1024)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines: dict[int | None, Line] = {}
    path: list[str] | None = None
    awaits_attribute: Line | None = None  # the line that named `super`
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        line = lines.setdefault(instruction.positions and instruction.positions.lineno, Line())
        if instruction.is_jump_target:
            path = None
        if kind in _FILLERS:
            continue
        if kind in _ATTRIBUTE_LOADS and path is not None and kind != "LOAD_SUPER_ATTR":
            path.append(name)
            continue
        path = None
        if kind in ("LOAD_GLOBAL", "LOAD_NAME"):
            line.globals.append(path := [name])
            awaits_attribute = line if name == "super" else awaits_attribute
        elif kind == "LOAD_DEREF":
            line.cells.append(path := [name])
        elif kind in ("STORE_DEREF", "DELETE_DEREF"):
            line.changed_cells.append(name)
        elif kind in _EFFECTS:
            line.effect = f"{_EFFECTS[kind]} {name}"
        elif kind in _ATTRIBUTE_LOADS and name.startswith("__"):  # a way around the stand-in
            line.effect = f"reads {name}"
        elif kind in _ATTRIBUTE_LOADS and awaits_attribute is not None:
            awaits_attribute.inherited.append(name)
            awaits_attribute = None
    return lines
