"""Puts an operator in the place of a fusion."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from foldnorm import _binding
from foldnorm._fusing.rewriter import effects, nodes
from foldnorm._fusing.rewriter.fusion import Fusion
from foldnorm._patching import formulas, layouts
from foldnorm._patching.formulas import Formula, RmsNormWith, RowNorm, Similarity

_MAY_BE_VIEWS = ("view", "view_as", "reshape", "reshape_as", "flatten", "contiguous")
_READ_STRIDES = ("as_strided", "view_as_complex", "stride", "is_contiguous")


def replace(fusion: Fusion, is_for_inductor: bool) -> None:
    _binding.load()
    output, graph = fusion.output, fusion.output.graph
    writer = _Writer(fusion, is_for_inductor)
    with graph.inserting_before(output):
        if isinstance(fusion.formula, Similarity):
            result = writer.similarity(fusion.formula)
        else:
            result = writer.norm(fusion.formula)
    _hand_over(output, result, list(output.users))
    _answer_sizes(fusion)
    erase(fusion.replaced)


def _hand_over(old: Node, new: Proxy, users: list[Node]) -> None:
    new.node.meta = old.meta | new.node.meta
    for user in users:
        user.replace_input_with(old, new.node)


def _answer_sizes(fusion: Fusion) -> None:
    """A step would stay in the graph, and be computed, only to be asked for its shape."""
    for node in filter(nodes.is_tensor, sorted(fusion.inner_steps())):
        if nodes.shape(node) == nodes.shape(fusion.input):
            nodes.ask_sizes_of(fusion.input, node)
        elif fusion.moves and nodes.shape(node) == nodes.shape(fusion.moves[-1]):
            nodes.ask_sizes_of(fusion.moves[-1], node)


def erase(replaced: set[Node]) -> None:
    waiting = set(replaced)
    while waiting:
        waiting.remove(node := max(waiting))
        if not node.users:
            sizes = [each for each in node.all_input_nodes if not nodes.is_tensor(each)]
            waiting.update(each for each in sizes if _is_plain_number(each))
            node.graph.erase_node(node)


def _is_plain_number(node: Node) -> bool:
    is_number = nodes.is_size(node) or isinstance(nodes.example(node), torch.SymFloat)
    return is_number and node.op != "placeholder" and not effects.has_effects(node)


class _Tracer(GraphAppendingTracer):
    def create_node(self, *arguments: Any, **options: Any) -> Node:
        node = super().create_node(*arguments, **options)
        node.meta[effects.ADDED] = True
        return node


def proxy_of(node: Node) -> Any:
    """Operations on it add nodes to its graph."""
    return Proxy(node, _Tracer(node.graph))


class _Writer:
    def __init__(self, fusion: Fusion, is_for_inductor: bool) -> None:
        self._fusion, self._is_for_inductor = fusion, is_for_inductor
        self._tracer = _Tracer(fusion.output.graph)
        self._order = nodes.order(fusion.output) or ()

    def _proxy(self, node: Node | None) -> Any:
        return None if node is None else Proxy(node, self._tracer)

    def _call(self, name: str, *arguments: Any) -> Any:
        """Inductor can cache and export an overload. The binding's own entry is 4 µs quicker."""
        target: Callable[..., Any] = _binding.call
        if self._is_for_inductor:
            target = getattr(torch.ops.foldnorm, name).default
        else:
            arguments = (name, *arguments)
        result = self._tracer.create_proxy("call_function", target, arguments, {})
        formula, operands = self._fusion.formula, self._fusion.operands
        updated = formula.updated() if isinstance(formula, Formula) else ()
        result.node.meta[effects.WRITTEN] = [operands[name] for name in updated]
        return result

    def similarity(self, formula: Similarity) -> Any:
        pair = (self._proxy(self._fusion.input), self._proxy(self._fusion.second), formula.dims)
        if formula.above == formula.below:
            result = self._call("tanimoto", *pair, formula.above, formula.keepdim, False)
        else:
            sums = self._call("tanimoto_sums", *pair, formula.keepdim)
            xy, xx, yy = sums[0], sums[1], sums[2]
            result = (xy + formula.above) / (xx + yy - xy + formula.below)
        return layouts.laid_out(result.to(formula.dtype), self._order)

    def norm(self, formula: Formula) -> Any:
        fusion = self._fusion
        x, operands = self._proxy(fusion.input), self._operands(formula)
        if isinstance(formula, RmsNormWith):
            if fusion.moves:
                fusion.moves[0].update_arg(0, fusion.input)
                x = self._proxy(fusion.moves[-1])
            sides = map(self._proxy, fusion.sides.values())
            return self._in_order(self._call(*formula.operator(x, *operands, *sides)))
        if isinstance(formula, RowNorm) and fusion.sides and not fusion.total:
            # The operator would copy it in each pass, and a compiler can make it so at no cost.
            order = nodes.order(fusion.input)
            x = x.contiguous() if order and order[-1] != len(order) - 1 else x
            return self._in_order(self._call(*formula.operator(x, *operands), *self._sides())[0])
        if isinstance(formula, RowNorm) and (fusion.total or fusion.stream):
            return self._norm_with_sum(formula, x, operands)
        given, dtype = nodes.order(fusion.input), nodes.example(fusion.input).dtype

        def apply(x: Any) -> Any:
            if isinstance(formula, formulas.EvoNorm) and formula.dtype != dtype:
                widened = x.to(torch.promote_types(dtype, formula.dtype))
                return self._call(*formula.operator(widened, *operands)).to(formula.dtype)
            result = self._call(*formula.operator(x, *operands), *self._sides())
            return result[0] if isinstance(formula, RowNorm) else result

        if layouts.keeps_channels_last(formula, given) and given != self._order:
            given = given if _allow_other_layout(fusion.output) else None
        return layouts.as_the_original(formula, apply, x, given, self._order)

    def _in_order(self, result: Any) -> Any:
        """It nearly always is, and asking again would take three calls."""
        fusion = self._fusion
        own = tuple(range(len(self._order)))
        if isinstance(fusion.formula, formulas.RotaryNorm):
            own = nodes.order((fusion.moves or [fusion.input])[-1]) or ()
            is_usual = nodes.order(fusion.input) is not None and own[-1:] == (len(own) - 1,)
            own = own if is_usual and not fusion.formula.norm.leading else ()
        return result if own == self._order else layouts.laid_out(result, self._order)

    def _sides(self) -> list[Any]:
        fusion = self._fusion
        found = {name: self._proxy(node) for name, node in fusion.sides.items()}
        if "factor" in found:
            found["scale"] = found.pop("factor").float() - 1
        if (convolution := fusion.convolution) is not None:
            bias = self._proxy(convolution.args[2])  # type: ignore[arg-type]
            convolution.update_arg(2, None)
            if "input_bias" in found:
                ones = [1] * (nodes.example(convolution).dim() - 2)
                bias = found["input_bias"] + bias.view(-1, *ones)
            found["input_bias"] = bias
        listed = [found.get(name) for name in getattr(fusion.formula, "SIDES", ())]
        while listed and listed[-1] is None:
            listed.pop()
        return listed

    def _norm_with_sum(self, formula: RowNorm, x: Any, operands: list[Any]) -> Any:
        fusion = self._fusion
        if fusion.total is None:
            results = self._call(*formula.operator_of_stream(x, *operands))
            _hand_over(fusion.input, results[1], fusion.stream)
            return results[0]
        residual = self._proxy(fusion.second)
        results = self._call(*formula.operator(x, *operands, residual=residual), *self._sides())
        for user in [each for each in fusion.total.users if nodes.is_size(each)]:
            user.replace_input_with(fusion.total, fusion.input)
        users = [each for each in fusion.total.users if each not in fusion.replaced]
        _hand_over(fusion.total, results[1], users)
        return results[0]

    def _operands(self, formula: Formula) -> list[Any]:
        x, sizes = self._proxy(self._fusion.input), nodes.shape(self._fusion.input)
        dims = formula.features(len(sizes))
        shape = [sizes[dim] if isinstance(sizes[dim], int) else x.size(dim) for dim in dims]

        def operand(name: str | None) -> Any:
            if name is None:
                return None
            node = self._fusion.operands[name]
            fits = nodes.shape(node) == sizes[dims.start : dims.stop]
            return self._proxy(node) if fits else self._proxy(node).reshape(shape)

        found = [operand(name) for name in formula.operands()]
        rows = formula.norm if isinstance(formula, RmsNormWith) else formula
        return [*found, shape[-rows.count :]] if isinstance(rows, RowNorm) else found


def _allow_other_layout(output: Node) -> bool:
    """Makes each later `view` a `reshape`, unless something could tell that copy from a view."""
    later = nodes.reached(output, lambda _: True)
    views = [node for node in later if nodes.name(node) in _MAY_BE_VIEWS]
    if any(nodes.name(node) in _READ_STRIDES for node in later):
        return False
    for view in views:
        if not nodes.is_tensor(view) or any(isinstance(each, torch.dtype) for each in view.args):
            return False
        if view.kwargs.keys() - {"memory_format", "start_dim", "end_dim"}:
            return False
        if effects.is_written_later([view], view):
            return False
    for view in views:
        if view.op == "call_method":
            view.target = str(view.target).replace("view", "reshape")
    return True
