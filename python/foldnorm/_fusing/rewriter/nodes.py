"""What can be told of a node in Dynamo's graph."""

import inspect
import operator
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from foldnorm._patching.formulas import DTYPES
from foldnorm._patching.layouts import Order
from foldnorm._patching.matcher import has_rule, is_operation

_OPERATORS: dict[Any, str] = {
    **{getattr(operator, name): name for name in ("add", "sub", "mul", "pow", "neg", "matmul")},
    **{getattr(operator, f"i{name}"): f"{name}_" for name in ("add", "sub", "mul", "pow")},
    operator.truediv: "div",
    operator.itruediv: "div_",
    operator.getitem: "__getitem__",
}
_PYTORCH = {"torch", "torch.functional", "torch.nn.functional"}
_PYTORCH |= {f"torch._C._{each}" for each in ("nn", "linalg", "special", "fft")}
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_SIZES = (int, torch.SymInt, torch.Size)


def example(node: Node) -> Any:
    """A fake tensor with the node's shape, strides and dtype, or a number."""
    return node.meta.get("example_value")


def is_tensor(node: object) -> bool:
    """Whether it is a node for a dense tensor, of no subclass, whose sizes Dynamo has seen."""
    found = example(node) if isinstance(node, Node) else None
    if type(found) is not torch._subclasses.FakeTensor or found.is_nested:
        return False
    return found.layout is torch.strided and None not in map(_hint, (*found.shape, *found.stride()))


def _hint(size: Any) -> int | None:
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def exact(size: Any) -> Any:
    """An int, or a SymPy expression. Unlike a `SymInt`, it can be compared without a guard."""
    found = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(found) if getattr(found, "is_Integer", False) else found


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(map(exact, example(node).shape))


def usual_shape(node: Node) -> list[int]:
    """That of the call which was traced."""
    return [_hint(size) or 0 for size in example(node).shape]


def order(node: Node) -> Order | None:
    """Of a tensor's dimensions in memory, from the outermost. None if it has gaps or repeats."""
    sizes, strides = usual_shape(node), [_hint(each) or 0 for each in example(node).stride()]
    dims = range(len(sizes))
    for candidate in (tuple(dims), tuple(sorted(dims, key=lambda d: (-strides[d], sizes[d] == 1)))):
        step = 1
        for dim in reversed(candidate):
            if sizes[dim] != 1 and strides[dim] != step:
                break
            step *= sizes[dim]
        else:
            return _with_batch_first(candidate) if sizes[:1] == [1] else candidate
    return None


def _with_batch_first(found: Order) -> Order:
    return (0, *(dim for dim in found if dim != 0))


def is_contiguous(node: Node) -> bool:
    return order(node) == tuple(range(example(node).dim()))


def name(node: Node) -> str:
    """Of a tensor's method or of PyTorch's own function, and "" for anything else."""
    target: Any = node.target
    if node.op == "call_method":
        return str(target) if isinstance(example(node.args[0]), Tensor) else ""  # type: ignore[arg-type]
    if node.op != "call_function":
        return ""
    if getattr(target, "__module__", None) in _PYTORCH:
        return str(target.__name__)
    return _OPERATORS.get(target, "")


def is_known(node: Node) -> bool:
    """Whether the matcher has a rule for it."""
    if node.op == "call_function" and node.target not in _OPERATORS:
        return is_operation(node.target)
    return has_rule(name(node))


def arguments(node: Node) -> dict[str, Any]:
    """Of a function that is written in Python, by name and with the defaults."""
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return dict(bound.arguments)


def operator_arguments(node: Node) -> dict[str, Any]:
    """Of an overload under `torch.ops`, by name and without the defaults."""
    names = [each.name for each in node.target._schema.arguments]  # type: ignore[union-attr]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def is_in_place(node: Node) -> bool:
    """Whether it writes to its first argument, and returns that."""
    own = name(node)
    if own and isinstance(node.target, FunctionType) and arguments(node).get("inplace"):
        return True
    return own.endswith("_") and not own.endswith("__")


def is_beside(node: Node, other: Node) -> bool:
    """Whether the kernels take its dtype, and it is on the device of `other`."""
    found = example(node)
    return is_tensor(node) and found.dtype in DTYPES and found.device == example(other).device


def is_cast(node: Node) -> bool:
    """Whether it only changes a tensor's dtype, among those of the kernels."""
    if name(node) not in _CASTS or "memory_format" in node.kwargs:
        return False
    return is_beside(node, node.all_input_nodes[0]) and is_beside(node.all_input_nodes[0], node)


def is_exact_enough_cast(node: Node, like: Node) -> bool:
    """One that rounds no more than to the dtype of `like`."""
    return is_cast(node) and example(node).dtype in (torch.float32, example(like).dtype)


def is_size(node: Node) -> bool:
    return isinstance(example(node), _SIZES) and name(node) != "item"


def value_users(node: Node) -> list[Node]:
    """Without those that only ask for a size."""
    return [user for user in node.users if not is_size(user)]


def asks_for_shape(node: Node) -> bool:
    is_attribute = node.target is getattr and node.args[1] in ("shape", "ndim")
    return is_attribute or name(node) in ("size", "dim", "numel")


def ask_sizes_of(earlier: Node, replaced: Node) -> None:
    """Lets an earlier tensor of the same shape answer for one that is to go."""
    for user in [each for each in replaced.users if asks_for_shape(each)]:
        user.replace_input_with(replaced, earlier)


def after(node: Node) -> Iterator[Node]:
    while (node := node.next).op != "root":
        yield node


def reached(start: Node, passes: Callable[[Node], bool]) -> set[Node]:
    """The users of `start`, and in turn of each of them that `passes`."""
    found: set[Node] = set()
    waiting = value_users(start)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += value_users(node) if passes(node) else []
    return found


def use_results_of_in_place(graph: Graph) -> None:
    """After `y.relu_()`, Dynamo goes on naming `y`. This makes the flow of values plain."""
    for node in graph.nodes:
        if is_known(node) and is_in_place(node) and is_tensor(node):
            target = node.all_input_nodes[0]
            if target.op != "placeholder":
                for user in [user for user in target.users if user > node]:
                    user.replace_input_with(target, node)


def module_around(node: Node) -> tuple[str, type | None]:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path, kind = stack[-1] if stack else ("", None)
    return path, kind if isinstance(kind, type) else None
