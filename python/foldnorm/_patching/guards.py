"""Conditions on a module, written as one flat function: a loop over them would cost microseconds
in every call."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

Check = Callable[[Any, Any], Any]
MODULE, INPUT = "module", "x"  # the names of a check's parameters
NO_INPUT = ...


class Guards:
    """Takes Python source. Names come from `constant` and `fetch`."""

    def __init__(self) -> None:
        self._constants: dict[int, tuple[str, Any]] = {}
        self._members: dict[int, Any] = {}  # `vars` gives a new view each time
        self._fetched: dict[str, str] = {}
        self._lines: dict[str, bool] = {}  # and whether torch.compile traces it

    def constant(self, value: Any) -> str:
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def mentions(self, value: Any) -> bool:
        return id(value) in self._constants

    def fetch(self, source: str, traced: bool = True) -> str:
        name = self._fetched.setdefault(source, f"v{len(self._fetched)}")
        self._add(f"{name} = {source}", traced)
        return name

    def require(self, condition: str, traced: bool = True) -> None:
        """What is not `traced` is checked only once for a compiled graph, when it is made."""
        self._add(f"if not ({condition}): return None", traced)

    def require_no_new_member(self, kind: type) -> None:
        """One could hide an attribute. A count covers all names, in the time of a test for one."""
        members = self._members.setdefault(id(kind), vars(kind))
        self.require(f"len({self.constant(members)}) == {len(members)}", traced=False)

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

    def check(self, result: str, case: str = "True", only_traced: bool = False) -> Check:
        """A function that gives `result` while all conditions hold, and else None.

        `case` is a condition on the input. Given `NO_INPUT`, it checks only the module, for `()`.
        """
        lines = [line for line, traced in self._lines.items() if traced or not only_traced]
        source = "\n".join(
            [
                f"def check({MODULE}, {INPUT}):",
                f" if not ({case}) and {INPUT} is not NO_INPUT: return None",
                " try:",
                *(f"  {line}" for line in lines or ["pass"]),
                " except (AttributeError, KeyError): return None",
                f" if {INPUT} is NO_INPUT: return ()",
                f" return {result}",
            ]
        )
        namespace: dict[str, Any] = dict(self._constants.values(), NO_INPUT=NO_INPUT)
        exec(compile(source, "<foldnorm guards>", "exec"), namespace)
        check: Check = namespace.pop("check")
        return check
