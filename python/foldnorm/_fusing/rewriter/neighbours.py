"""What a norm's kernel can take in. Each function widens a fusion if its pattern is there."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from foldnorm._fusing.rewriter import effects, gates, nodes, rotary, sides
from foldnorm._fusing.rewriter.fusion import Fusion
from foldnorm._patching import formulas
from foldnorm._patching.formulas import (
    BatchNorm,
    Gated,
    ImageNorm,
    RmsNormWith,
    RotaryNorm,
    RowNorm,
)

# Autocast converts each of their operands to the dtype of their result.
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"}
_PRODUCTS |= sides.CONVOLUTIONS
# Each element of their result is one of their first argument, or a zero.
_MOVES = {"view", "reshape", "permute", "transpose", "movedim", "contiguous", "flatten", "roll"}
_MOVES |= {"unflatten", "squeeze", "unsqueeze", "chunk", "split", "unbind", "__getitem__"}
_WIDEST_CPU_ROW_WITH_CURVE = 2048  # a wider one works SiLU or GELU out twice in its backward pass


def take_activation(fusion: Fusion) -> None:
    """`relu(norm(x))`, and the other activations of the kernels."""
    formula, users = fusion.formula, nodes.value_users(fusion.output)
    if not isinstance(formula, Gated) or formula.gate is not None or len(users) != 1:
        return
    (node,) = users
    gate, options = nodes.name(node).removesuffix("_"), [*node.args[1:], *node.kwargs.values()]
    if gate == "leaky_relu" and isinstance(formula, ImageNorm):
        slope = node.kwargs.get("negative_slope", (*node.args[1:], 0.01)[0])
        if not isinstance(slope, (int, float)):
            return
        formula = replace(formula, negative_slope=float(slope))
    elif gate not in ("relu", "silu", "gelu") or "tanh" in options or "out" in node.kwargs:
        return
    is_wide = isinstance(formula, RowNorm) and _width(fusion) > _WIDEST_CPU_ROW_WITH_CURVE
    if is_wide and gate != "relu" and nodes.example(node).device.type == "cpu":
        return
    is_saved = "residual" in fusion.sides and nodes.example(node).requires_grad
    if is_saved and effects.is_written_later([node], node):
        return
    if nodes.example(node).dtype == formula.dtype and fusion.extend_to(node):
        fusion.formula = replace(formula, gate=gate)
        fusion.took.append(gate)


def take_cast(fusion: Fusion) -> None:
    """One that follows a side. The matcher has taken any that follows the norm itself."""
    users = nodes.value_users(fusion.output)
    if not fusion.sides or len(users) != 1 or not nodes.is_cast(users[0]):
        return
    is_exact_enough = fusion.formula.dtype in (torch.float32, nodes.example(users[0]).dtype)
    is_saved = "residual" in fusion.sides  # the result, which may then be changed in place
    if users[0].all_input_nodes[0] is fusion.output and is_exact_enough and not is_saved:
        fusion.extend_to(users[0])


def take_autocast(fusion: Fusion) -> None:
    """The cast that autocast makes for the products after a float32 norm. It is not a node."""
    formula = fusion.formula
    if not isinstance(formula, (Gated, RmsNormWith)) or formula.dtype != torch.float32:
        return
    dtypes = {nodes.example(each).dtype for each in _products_after(fusion.output)}
    if len(dtypes) == 1 and (dtype := dtypes.pop()) in (torch.float16, torch.bfloat16):
        fusion.formula = replace(formula, dtype=dtype)
        fusion.took.append("cast")


def take_residual(fusion: Fusion) -> None:
    """`norm(x + residual)`. The operator gives the sum too, for whatever uses it afterwards."""
    total = fusion.input
    if not _has_contiguous_rows(fusion) or not _is_addition(total):
        return
    example = nodes.example(total)
    x, residual = total.args
    assert isinstance(x, Node)
    assert isinstance(residual, Node)
    if nodes.example(residual).dtype != example.dtype:
        x, residual = residual, x
    fits = all(
        nodes.is_contiguous(each) and nodes.example(each).dtype in formulas.DTYPES
        for each in (x, residual)
    )
    others = set(total.users) - fusion.replaced
    if not fits or nodes.example(residual).dtype != example.dtype:
        return
    if any(user < fusion.output and not nodes.is_size(user) for user in others):
        return
    inner = filter(nodes.value_users, fusion.inner_steps())
    if any(not fusion.replaced.issuperset(node.users) for node in inner):
        return  # a step that stays would need the sum before it is made
    if example.requires_grad != nodes.example(fusion.output).requires_grad:
        return  # the operator's results have a gradient together, or neither has
    if fusion.joins(total):
        fusion.input, fusion.second, fusion.total = x, residual, total
        fusion.took.insert(0, "add")


def take_stream(fusion: Fusion) -> None:
    """`x + f(norm(x))`: the norm's backward pass adds the two gradients of `x`."""
    x = fusion.input
    if not _has_contiguous_rows(fusion) or fusion.total:
        return
    if fusion.sides or any(getattr(fusion.formula, n) for n in ("gate", "length", "leading")):
        return
    if nodes.example(x).requires_grad and nodes.example(fusion.output).requires_grad:
        fusion.stream = [user for user in x.users if user > fusion.output and _is_addition(user)]
        fusion.took += ["residual's gradient"] if fusion.stream else []


# From the norm to the output, and then back from the norm to the input.
FOR_INDUCTOR = (
    *(rotary.take_rotation, gates.take_gate_after, sides.take_modulation),
    *(sides.take_image_residual, take_cast, take_activation, take_autocast),
    *(sides.take_input_bias, sides.take_convolution_bias, gates.take_gate_before),
    *(take_residual, sides.take_residual_gate),
)
FOR_EAGER = (*FOR_INDUCTOR, take_stream)


def beats_inductor(fusion: Fusion) -> bool:
    """Inductor fuses nothing into an operator. So a row norm pays only if it has taken in all that
    lies between two products, and then only in its backward pass."""
    if fusion.was_ours or formulas.beats_inductor(fusion.formula, _width(fusion)):
        return True
    if isinstance(fusion.formula, BatchNorm):
        is_stored = "residual" in fusion.sides or all(
            map(_is_wall, nodes.value_users(fusion.output))
        )
        return fusion.formula.running.measures and is_stored
    if isinstance(fusion.formula, RotaryNorm):
        return rotary.beats_inductor(fusion.formula.interleaved, fusion.output)
    if isinstance(fusion.formula, RowNorm) and fusion.sides:  # its gradients are summed in one pass
        return bool(nodes.example(fusion.output).requires_grad and _products_after(fusion.output))
    if fusion.second is None or not nodes.example(fusion.output).requires_grad:
        return False
    is_walled = all(map(_is_stored_anyway, (fusion.input, fusion.second)))
    return is_walled and bool(_products_after(fusion.output))


def _width(fusion: Fusion) -> int:
    return math.prod(nodes.usual_shape(fusion.input)[-getattr(fusion.formula, "count", 1) :])


def _has_contiguous_rows(fusion: Fusion) -> bool:
    is_contiguous = nodes.is_contiguous(fusion.input) and nodes.is_contiguous(fusion.output)
    return isinstance(fusion.formula, RowNorm) and is_contiguous


def _is_addition(node: Node) -> bool:
    """Of two tensors, without broadcasting."""
    if nodes.name(node) != "add" or node.kwargs or len(node.args) != 2 or not nodes.is_tensor(node):
        return False
    terms: tuple[Any, ...] = node.args
    return all(nodes.is_tensor(each) and nodes.shape(each) == nodes.shape(node) for each in terms)


def _only_moves(node: Node) -> bool:
    if nodes.name(node) == "pad":
        return all(
            each in ("constant", None, 0) for each in (*node.args[2:], *node.kwargs.values())
        )
    if node.target is torch.nn.functional.dropout:
        return not (nodes.arguments(node)["training"] and nodes.arguments(node)["p"])
    is_reinterpreted = any(
        isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values())
    )
    return nodes.name(node) in _MOVES and not is_reinterpreted


def _products_after(node: Node) -> set[Node]:
    """Empty unless they are all that ever gets its elements."""
    ends = {each for each in nodes.reached(node, _only_moves) if not _only_moves(each)}
    is_product = all(nodes.name(each) in _PRODUCTS and nodes.is_tensor(each) for each in ends)
    return ends if is_product else set()


def _is_wall(node: Node) -> bool:
    return nodes.name(node) in _PRODUCTS or effects.WRITTEN in node.meta


def _is_stored_anyway(node: Node) -> bool:
    while _only_moves(node) and len(node.users) == 1:
        node = node.all_input_nodes[0]
    is_product = nodes.name(node) in _PRODUCTS
    return is_product or node.op == "placeholder" or len(node.users) > 1
