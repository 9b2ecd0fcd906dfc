"""Writes the call that takes the place of a proved `forward`, as source to follow its guards."""

import math
from dataclasses import dataclass

import torch

from foldnorm import _binding
from foldnorm._patching import formulas, layouts
from foldnorm._patching.formulas import Formula
from foldnorm._patching.guards import INPUT
from foldnorm._patching.layouts import Order
from foldnorm._patching.matcher.sizes import GROUP
from foldnorm._patching.stand_in import Run


class _Source(str):
    """An argument that is code, and not a constant."""

    def permute(self, order: Order) -> "_Source":
        return _Source(f"{self}.permute({order})")

    def transpose(self, first: int, second: int) -> "_Source":
        return _Source(f"{self}.transpose({first}, {second})")

    def contiguous(self) -> "_Source":
        return _Source(f"{self}.contiguous()")


@dataclass(frozen=True)
class Call:
    formula: Formula
    run: Run
    order: Order  # of the original's result

    def source(self, is_traced: bool) -> str:
        """Gives the result in a tuple, or `()` for input that the proof does not cover."""
        given = layouts.order_of(self.run.trace.layout)
        result: str = layouts.as_the_original(
            self.formula, lambda x: self._result(x, is_traced), _Source(INPUT), given, self.order
        )
        if counter := getattr(self.formula, "counter", None):
            result = f"({self.run.sources[counter]}.add_(1), {result})[1]"
        for name in self.run.tail:
            result = f"{self.run.sources[name]}({result})"
        return f"({result},) if {' and '.join(self._assumptions()) or True} else ()"

    def beats_inductor(self) -> bool:
        width = math.prod(size or 0 for size in self._features())
        return formulas.beats_inductor(self.formula, width)

    def _features(self) -> tuple[int | None, ...]:
        known = self.run.trace.sizes.known
        return tuple(known.get(dim) for dim in self.formula.features(len(self.order)))

    def _result(self, x: str, is_traced: bool) -> _Source:
        formula, constant = self.formula, self.run.guards.constant
        given = self.run.trace.input.sample.dtype
        converts = isinstance(formula, formulas.EvoNorm) and formula.dtype != given
        if converts:
            x = f"{x}.to({constant(torch.promote_types(given, formula.dtype))})"
        name, *arguments = formula.operator(_Source(x), *map(_Source, self._operands()))
        listed = ", ".join(a if isinstance(a, _Source) else self._literal(a) for a in arguments)
        result = f"{constant(_binding.call)}({name!r}, {listed})"
        if not is_traced:  # what `call` does, without its 0.4 µs
            direct = f"{constant(getattr(_binding.load(), name))}(*(given := ({listed})))"
            indirect = f"{constant(_binding.call_operator)}({name!r}, *given)"
            result = f"(result if (result := {direct}) is not None else {indirect})"
        result += "[0]" if isinstance(formula, formulas.RowNorm) else ""
        return _Source(f"{result}.to({constant(formula.dtype)})" if converts else result)

    def _literal(self, value: object) -> str:
        return self.run.guards.constant(value) if isinstance(value, torch.dtype) else repr(value)

    def _operands(self) -> list[str]:
        run, shape = self.run, self._features()

        def operand(name: str | None) -> str:
            if name is None:
                return "None"
            if name not in run.shapes:  # a child
                return f"{run.sources[name]}({INPUT})"
            # A view can only lose or gain dimensions of size 1 here.
            return run.sources[name] + ("" if run.shapes[name] == shape else f".view({shape})")

        found = [operand(name) for name in self.formula.operands()]
        if isinstance(self.formula, formulas.RowNorm):
            count = self.formula.count
            found.append(f"{INPUT}.shape[{-count}:]" if None in shape else str(shape[-count:]))
        return found

    def _assumptions(self) -> list[str]:
        """What the proof took for granted of the input."""
        trace, sources = self.run.trace, self.run.sources
        sizes = dict(trace.sizes.known)
        groups = sizes.pop(GROUP, 1)
        found = [f"{INPUT}.shape[{dim}] == {size}" for dim, size in sizes.items()]
        if groups != 1:
            found.append(f"{sizes.get(1, f'{INPUT}.shape[1]')} % {groups} == 0")
        for memory_format, answer in trace.contiguity.items():
            named = self.run.guards.constant(memory_format)
            found.append(f"{INPUT}.is_contiguous(memory_format={named}) == {answer}")
        if trace.assumes_one_device:
            found += [f"{sources[name]}.device == {INPUT}.device" for name in trace.operands]
        return found
