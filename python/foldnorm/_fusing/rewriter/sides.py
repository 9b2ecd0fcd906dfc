"""The neighbours that are tensors of their own: a bias before an image norm, a residual after it,
and a scale and a shift after any. Each function widens a fusion if its pattern is there."""

from collections.abc import Callable

from torch.fx import Node

from foldnorm._fusing.rewriter import effects, nodes
from foldnorm._fusing.rewriter.fusion import Fusion
from foldnorm._patching.formulas import GroupNorm, ImageNorm, RowNorm

CONVOLUTIONS = {f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)}
Fits = Callable[[Node], bool]


def take_input_bias(fusion: Fusion) -> None:
    """`norm(x + embedding)`, with one value for each channel, or for each of each sample."""
    total = fusion.input
    if not isinstance(fusion.formula, ImageNorm) or not is_only_normalized(fusion):
        return
    for x, side in operand_orders(total, "add"):
        # An addition in place would no longer be seen through another name of `x`.
        is_hidden = nodes.name(x) in CONVOLUTIONS and nodes.value_users(x) == [total]
        if nodes.is_in_place(total) and not (is_hidden and x is total.args[0]):
            continue
        is_alike = nodes.shape(x) == nodes.shape(total) and nodes.order(x) == nodes.order(total)
        fits = is_alike and nodes.is_beside(x, total) and _is_for_each_instance(side, total)
        if fits and stays(fusion, fusion.output, x, side) and fusion.joins(total):
            nodes.ask_sizes_of(x, total)
            fusion.input, fusion.sides["input_bias"] = x, side
            fusion.took.insert(0, "input's bias")
            return


def take_convolution_bias(fusion: Fusion) -> None:
    """PyTorch adds it in a pass of its own, and sums its gradient in another."""
    node = fusion.input
    if (
        isinstance(fusion.formula, ImageNorm)
        and convolution_bias(node)
        and is_only_normalized(fusion)
    ):
        fusion.convolution = node
        fusion.took.insert(0, "convolution's bias")


def convolution_bias(node: Node) -> Node | None:
    """If the node is a batch's convolution, and its bias may be added later."""
    weight, bias = (*node.args, None, None, None)[1:3]
    if nodes.name(node) not in CONVOLUTIONS or not isinstance(weight, Node):
        return None
    if not isinstance(bias, Node) or not nodes.is_beside(bias, node):
        return None
    has_batch = nodes.example(node).dim() == nodes.example(weight).dim()
    return bias if has_batch and not effects.is_written_later([bias], node) else None


def take_modulation(fusion: Fusion) -> None:
    """`y * (1 + scale) + shift`, or `y * factor + shift`, or one half of either."""
    formula, y = fusion.formula, fusion.output
    if not isinstance(formula, (GroupNorm, RowNorm)) or formula.gate is not None:
        return
    if isinstance(formula, RowNorm) and (formula.length or not nodes.is_contiguous(y)):
        return

    def fits(side: Node) -> bool:
        if isinstance(formula, RowNorm):
            return _is_for_rows(side, y, formula.count)
        return _is_for_each_instance(side, y)

    def is_small(side: Node) -> bool:
        return fits(side) and nodes.shape(side) != nodes.shape(y)

    if (found := next_step(fusion, "mul", fits)) is not None:
        product, factor = found
        scale = _one_less(factor)
        steps = (product,) if scale is None else (factor, product)
        # Taking its 1 off would cost a large factor more than the product does.
        pays = scale is not None or is_small(factor)
        if pays and stays(fusion, product, scale or factor) and fusion.extend_to(*steps):
            fusion.sides["factor" if scale is None else "scale"] = scale or factor
            fusion.took.append("scale")
    # A large shift alone is a residual, which the next norm is better at.
    if (found := next_step(fusion, "add", fits if fusion.sides else is_small)) is not None:
        total, shift = found
        if stays(fusion, total, shift) and fusion.extend_to(total):
            fusion.sides["shift"] = shift
            fusion.took.append("shift")


def take_residual_gate(fusion: Fusion) -> None:
    """`norm(residual + gate * x)`, once the addition is taken."""
    formula, total = fusion.formula, fusion.total
    if not isinstance(formula, RowNorm) or formula.length or total is None:
        return
    for product, residual in operand_orders(total, "add"):
        is_hidden = list(product.users) == [total] and not nodes.is_in_place(product)
        if not is_hidden or nodes.example(residual).dtype != nodes.example(total).dtype:
            continue
        for x, gate in operand_orders(product, "mul"):
            is_branch = nodes.shape(x) == nodes.shape(total) and nodes.is_beside(x, total)
            fits = nodes.is_beside(gate, total) and _is_for_rows(gate, total, formula.count)
            if (
                is_branch
                and fits
                and stays(fusion, fusion.output, x, gate)
                and fusion.joins(product)
            ):
                fusion.input, fusion.second, fusion.sides["gate"] = x, residual, gate
                fusion.took.insert(0, "gate")
                return


def take_image_residual(fusion: Fusion) -> None:
    """`norm(x) + residual`, as at the end of a ResNet's block."""
    formula, output = fusion.formula, fusion.output
    if not isinstance(formula, ImageNorm) or formula.gate is not None:
        return
    found = next_step(fusion, "add", lambda other: nodes.shape(other) == nodes.shape(output))
    if found is not None and stays(fusion, *found) and fusion.extend_to(found[0]):
        fusion.sides["residual"] = found[1]
        fusion.took.append("residual")


def next_step(fusion: Fusion, operation: str, fits: Fits) -> tuple[Node, Node] | None:
    """The output's only user if it is that operation with a tensor that fits, and that tensor."""
    y, users = fusion.output, nodes.value_users(fusion.output)
    if len(users) != 1 or not nodes.is_tensor(users[0]) or nodes.shape(users[0]) != nodes.shape(y):
        return None
    (node,) = users
    for own, other in operand_orders(node, operation):
        writes_other = nodes.is_in_place(node) and other is node.args[0]
        is_beside = own is y and other is not y and nodes.is_beside(other, y)
        if is_beside and not writes_other and nodes.is_beside(node, y) and fits(other):
            return node, other
    return None


def operand_orders(node: Node, operation: str) -> list[tuple[Node, Node]]:
    """Both, if it is that operation on two tensors."""
    tensors = [each for each in node.args if isinstance(each, Node) and nodes.is_tensor(each)]
    is_plain = len(node.args) == len(tensors) == 2 and not node.kwargs
    if nodes.name(node).removesuffix("_") != operation or not is_plain:
        return []
    return [(tensors[0], tensors[1]), (tensors[1], tensors[0])]


def _one_less(factor: Node) -> Node | None:
    """The `scale` of `1 + scale`."""
    if nodes.name(factor) != "add" or factor.kwargs or len(factor.all_input_nodes) != 1:
        return None
    (scale,) = factor.all_input_nodes
    numbers = [each for each in factor.args if each is not scale]
    return scale if numbers == [1] and nodes.is_beside(scale, factor) else None


def _is_for_rows(side: Node, x: Node, count: int) -> bool:
    """For a side that is known to broadcast against `x`."""
    return nodes.shape(side)[-count:] == nodes.shape(x)[-count:]


def _is_for_each_instance(side: Node, x: Node) -> bool:
    (samples, channels, *_), own = nodes.shape(x), nodes.shape(side)
    padded = (1,) * (nodes.example(x).dim() - len(own)) + own
    is_flat = all(size == 1 for size in padded[2:]) and len(padded) == nodes.example(x).dim()
    return bool(own) and is_flat and padded[0] in (1, samples) and padded[1] == channels


def is_only_normalized(fusion: Fusion) -> bool:
    """Whether the input's values go nowhere but into the output."""
    inner = {fusion.input, *fusion.inner_steps()}
    return all(fusion.replaced.issuperset(nodes.value_users(node)) for node in inner)


def stays(fusion: Fusion, last: Node, *sides: Node) -> bool:
    """Whether nothing after `last` changes what the operator would save for its backward pass."""
    return not effects.is_written_later([fusion.input, *sides], last)
