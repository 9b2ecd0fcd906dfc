"""Reads the calls of foldnorm's operators that a graph has already, to give them neighbours."""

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
    return name(node) in ("row_norm", "channel_norm", "group_norm", "instance_norm", "batch_norm")


def fusion_of(call: Node) -> Fusion:
    given = nodes.operator_arguments(call)
    x, output, eps = given["input"], call, given["eps"]
    if name(call) == "row_norm" and len(call.users) == 1:
        (output,) = call.users
    extras = [given.get(key) for key in (*formulas.ImageNorm.SIDES, *formulas.RowNorm.SIDES)]
    tensors = [given.get(key) for key in ("weight", "bias", "running_mean", "running_var")]
    operands = {each.name: each for each in tensors if each is not None}
    is_plain = all(map(nodes.is_tensor, (x, output, *operands.values()))) and not any(extras)
    settings = [value for key, value in given.items() if key != "normalized_shape"]
    is_constant = all(nodes.is_tensor(each) for each in settings if isinstance(each, Node))
    if not is_plain or not is_constant or nodes.example(x).dtype not in formulas.DTYPES:
        raise Unproven("it takes no more neighbours")

    count = len(given["normalized_shape"]) if name(call) == "row_norm" else 1
    if any(nodes.example(each).dim() != count for each in operands.values()):
        raise Unproven("it takes no more neighbours")

    weight, bias, mean, variance = (each and each.name for each in tensors)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    common, gate = (weight, bias, eps, nodes.example(output).dtype), given.get("activation")
    slope = given.get("negative_slope")
    length = given.get("length")
    formula: formulas.Formula
    if name(call) == "row_norm":
        rows = (given["centered"], given["weight_offset"], count)
        formula = formulas.RowNorm(*common, *rows, gate=gate, length=length)
    elif name(call) == "channel_norm":
        formula = formulas.ChannelNorm(*common, given["centered"], gate=gate, length=length)
    elif name(call) == "group_norm":
        formula = formulas.GroupNorm(*common, given["num_groups"], gate=gate, negative_slope=slope)
    else:
        kind = formulas.BatchNorm if name(call) == "batch_norm" else formulas.InstanceNorm
        measures = given.get("training", given.get("use_input_stats"))
        running = formulas.Running(mean, variance, bool(measures), given["momentum"])
        formula = kind(*common, running, gate=gate, negative_slope=slope)
    return Fusion(formula, x, output, operands, {call, output}, was_ours=True)
