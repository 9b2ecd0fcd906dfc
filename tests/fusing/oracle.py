"""Holds fused code to the original."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import foldnorm


class Block(nn.Module):
    """A pre-norm block of a transformer."""

    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mix, self.mlp = nn.Linear(width, width), nn.Linear(width, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x, scale=None):
        x = x + self.drop(self.mix(self.norm1(x)))
        x = x + self.mlp(self.norm2(x))
        return x if scale is None else x * scale


def stack(device="cpu", depth=3, **options):
    blocks = [Block(**options) for _ in range(depth)]
    return perturbed(nn.Sequential(*blocks, nn.LayerNorm(16))).to(device)


def perturbed(model):
    """Fresh norms have weights of 1 and biases of 0, which hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.squeeze().dim() == 1 or not parameter.any():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def fused_twin(model):
    return foldnorm.fuse(copy.deepcopy(model))


def step(call, *inputs, parameters=None):
    """The outputs, and the gradients of the inputs and parameters."""
    torch.manual_seed(1)  # the same dropout
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), inputs
    )
    outputs = [each for each in tree_leaves(call(*inputs)) if isinstance(each, torch.Tensor)]
    if parameters is None:
        parameters = call.parameters() if isinstance(call, nn.Module) else ()
    leaves = [
        each for each in (*tree_leaves(inputs), *parameters) if getattr(each, "requires_grad", 0)
    ]
    loss = sum(each.double().sin().sum() for each in outputs)
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
    return [each.detach() for each in (*outputs, *gradients) if each is not None]


def assert_same(found, expected, roundings=100):
    """Each tensor is within so many roundings of the narrowest dtype among them, or of 16 bits'."""
    narrowest = max(torch.finfo(each.dtype).eps for each in expected if each.is_floating_point())
    allowed = min(roundings * narrowest, 0.03)
    for own, theirs in zip(found, expected, strict=True):
        assert (own.dtype, own.shape) == (theirs.dtype, theirs.shape)
        assert (own.double() - theirs.double()).norm() <= allowed * theirs.double().norm()


def kernel_calls(call, *inputs):
    with foldnorm.plans.watch() as plans:
        call(*inputs)
    return len(plans)


def operators_in(call, *inputs):
    """The names of the operators that a call runs, once it is warm."""
    call(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(*inputs)
    return [each.name for each in profile.events() if "::" in each.name]


def summary(report):
    return [" ".join([each.operator, *each.took]) for each in report.fused]


def check_found(function, shapes, expected, device):
    """That it becomes the one kernel which `expected` summarizes, with the original's results."""
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    assert summary(foldnorm.explain(function, *inputs)) == [expected]
    fused = foldnorm.fuse(function)
    found, right = step(fused, *inputs), step(function, *inputs)
    assert_same(found, right)
    assert found[0].stride() == right[0].stride()
    assert kernel_calls(fused, *inputs) == 1
