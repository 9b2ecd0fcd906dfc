"""The end of a branch that starts with a norm, as diffusion models write it:
`(convolution(x) + shortcut) / 1.0`. Eager PyTorch takes a pass for each bias and for each step.
"""

import math

import torch
from torch.fx import Graph, Node

from foldnorm import _binding
from foldnorm._fusing.rewriter import effects, nodes, sides
from foldnorm._patching import layouts
from foldnorm._patching.formulas import BatchNorm, Running

_FEWEST_ELEMENTS = 1 << 20  # below, the passes take a card less time than one more launch


def drop_factors_of_one(graph: Graph) -> None:
    """Inductor keeps them too, as a pass of their own before an operator."""
    for scaled in [node for node in graph.nodes if nodes.name(node) in ("div", "mul")]:
        x = scaled.args[0]
        if scaled.args[1:] != (1,) or scaled.kwargs or not nodes.is_tensor(x):
            continue
        is_alike = nodes.is_tensor(scaled) and nodes.is_beside(x, scaled)
        if is_alike and _is_scratch(x) and effects.is_undisturbed({x, scaled}):
            x.meta["example_value"] = nodes.example(scaled)  # which later writes are known by
            scaled.replace_all_uses_with(x)
            graph.erase_node(scaled)


def _is_scratch(node: Node) -> bool:
    """Whether its only user alone can see its memory, and no backward pass will."""
    if len(node.users) != 1:
        return False
    if node.target is torch.nn.functional.dropout:
        return _is_scratch(node.all_input_nodes[0])
    return nodes.name(node) in ("add", "linear") and "out" not in node.kwargs


def take_biases(graph: Graph) -> None:
    for total in [node for node in graph.nodes if sides.operand_orders(node, "add")]:
        if nodes.is_tensor(total) and not nodes.is_in_place(total):
            _take_biases(total)


def _take_biases(total: Node) -> None:
    """By a frozen BatchNorm that only shifts. In training it would save its input."""
    result, order = nodes.example(total), nodes.order(total)
    terms = sorted(total.all_input_nodes, key=lambda term: _bias_of(term, total) is None)
    is_alike = len(terms) == 2 and all(
        nodes.is_beside(each, total)
        and (nodes.example(each).dtype, nodes.shape(each)) == (result.dtype, nodes.shape(total))
        and nodes.order(each) == order
        for each in terms
    )
    if not is_alike or result.requires_grad or (bias := _bias_of(terms[0], total)) is None:
        return
    has_layout = nodes.is_contiguous(total) or layouts.is_channels_last(order)
    if not has_layout or math.prod(nodes.usual_shape(total)) < _FEWEST_ELEMENTS:
        return
    other_bias = _bias_of(terms[1], total)
    for term in terms if other_bias else terms[:1]:
        term.update_arg(2, None)
    with total.graph.inserting_before(total):
        zeros = total.graph.call_function(torch.zeros_like, (bias,))
        # With a variance of 0 and an eps of 1, it divides by 1.
        shift = BatchNorm(None, None, 1.0, result.dtype, Running(measures=False))
        arguments = (*shift.operator(terms[0], zeros, zeros, None, bias), other_bias, terms[1])
        new = total.graph.call_function(_binding.call, arguments)
    new.meta = total.meta | {effects.WRITTEN: []}
    total.replace_all_uses_with(new)
    total.graph.erase_node(total)


def _bias_of(term: Node, total: Node) -> Node | None:
    return sides.convolution_bias(term) if nodes.value_users(term) == [total] else None
