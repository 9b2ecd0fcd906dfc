"""Conditions on a module, written as one flat function: a loop over them would cost microseconds
in every call."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

Check = Callable[[Any, Any], Any]
MODULE, INPUT = "module", "x"  # the names of a check's parameters


class Guards:
    """Takes Python source. Names come from `constant` and `fetch`."""

    def __init__(self) -> None:
        self._constants: dict[int, tuple[str, Any]] = {}
        self._members: dict[int, tuple[type, Any]] = {}  # `vars` gives a new view each time
        self._fetched: dict[str, str] = {}
        self._lines: dict[str, bool] = {}  # and whether torch.compile traces it

    def constant(self, value: Any) -> str:
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def fetch(self, source: str, traced: bool = True) -> str:
        name = self._fetched.setdefault(source, f"v{len(self._fetched)}")
        self._add(f"{name} = {source}", traced)
        return name

    def require(self, condition: str, traced: bool = True) -> None:
        """What is not `traced` is checked only once for a compiled graph, when it is made."""
        self._add(f"if not ({condition}): return None", traced)

    def require_absent(self, name: str, kind: type) -> None:
        """That the class itself does not define the name. A `hasattr` that fails is slow."""
        members = self._members.setdefault(id(kind), (kind, vars(kind)))[1]
        self.require(f"{name!r} not in {self.constant(members)}", traced=False)

    def require_same(self, source: str, value: Any, traced: bool = True) -> None:
        expected = self.constant(value)
        if type(value) is bool or not isinstance(value, (Real, str, tuple, list, torch.device)):
            self.require(f"{source} is {expected}", traced)
            return
        found, kind = self.fetch(source, traced), self.constant(type(value))
        is_equal = f"{found} == {expected}" if value == value else f"{found} != {found}"  # NaN
        self.require(f"type({found}) is {kind} and {is_equal}", traced)

    def _add(self, line: str, traced: bool) -> None:
        self._lines[line] = traced or self._lines.get(line, False)

    def check(self, result: str, only_traced: bool = False) -> Check:
        """A function that gives `result` while all conditions hold, and else None."""
        lines = [line for line, traced in self._lines.items() if traced or not only_traced]
        constants = dict(self._constants.values())
        source = "\n".join(
            [
                f"def bind({', '.join(constants)}):",
                f" def check({MODULE}, {INPUT}):",
                "  try:",
                *(f"   {line}" for line in lines or ["pass"]),
                "  except (AttributeError, KeyError): return None",
                f"  return {result}",
                " return check",
            ]
        )
        defined: dict[str, Any] = {}
        exec(compile(source, "<foldnorm guards>", "exec"), globals(), defined)
        check: Check = defined["bind"](**constants)
        return check
