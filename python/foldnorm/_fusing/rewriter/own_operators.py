"""Reads the calls of foldnorm's operators that a graph has already, to give them neighbours."""

from typing import Any

import torch
from torch.fx import Node

from foldnorm._fusing.rewriter import nodes
from foldnorm._fusing.rewriter.fusion import Fusion
from foldnorm._patching import formulas
from foldnorm._patching.matcher import Unproven


def name(node: Node) -> str:
    target = node.target
    is_ours = isinstance(target, torch._ops.OpOverload) and target.namespace == "foldnorm"
    return target._opname if is_ours else ""  # type: ignore[union-attr]


def is_norm(node: Node) -> bool:
    return name(node) in ("row_norm", "group_norm", "instance_norm")


def fusion_of(call: Node) -> Fusion:
    names = [each.name for each in call.target._schema.arguments]  # type: ignore[union-attr]
    given: dict[str, Any] = dict(zip(names, call.args, strict=False)) | dict(call.kwargs)
    x, output, eps = given["input"], call, given["eps"]
    if name(call) == "row_norm" and len(call.users) == 1:
        (output,) = call.users
    extras = [given.get(key) for key in ("residual", "running_mean", "running_var")]
    operands = {each.name: each for each in (given["weight"], given["bias"]) if each is not None}
    is_plain = all(map(nodes.is_tensor, (x, output, *operands.values()))) and not any(extras)
    settings = [value for key, value in given.items() if key != "normalized_shape"]
    is_constant = all(nodes.is_tensor(each) for each in settings if isinstance(each, Node))
    if not is_plain or not is_constant or nodes.example(x).dtype not in formulas.DTYPES:
        raise Unproven("it takes no more neighbours")

    weight, bias = (given[key] and given[key].name for key in ("weight", "bias"))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    common, gate = (weight, bias, eps, nodes.example(output).dtype), given.get("activation")
    slope = given.get("negative_slope")
    formula: formulas.Formula
    if name(call) == "row_norm":
        count = len(given["normalized_shape"])
        formula = formulas.RowNorm(
            *common, given["centered"], given["weight_offset"], count, gate=gate
        )
    elif name(call) == "group_norm":
        formula = formulas.GroupNorm(*common, given["num_groups"], gate=gate, negative_slope=slope)
    else:
        formula = formulas.InstanceNorm(*common, gate=gate, negative_slope=slope)
    return Fusion(formula, x, output, operands, {call, output}, was_ours=True)
