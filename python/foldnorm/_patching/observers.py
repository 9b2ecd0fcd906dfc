"""Whether a hook, a mode or a tensor subclass expects to see PyTorch's own calls."""

import torch
from torch import Tensor
from torch._C import _get_tracing_state
from torch.nn import Module, Parameter
from torch.overrides import has_torch_function_variadic

from foldnorm._leaving import leaves_pytorch

PLAIN_TENSORS = (Parameter, Tensor)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in HOOKS)  # of `torch.nn.modules.module`
# Fake, functional and distributed tensors know every registered operator.
_GENERIC_TENSORS = ("torch._subclasses.", "torch.distributed.")


def only_runs_forward(module: Module) -> bool:
    """Whether a call of the module is just a call of its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def can_reach_kernels(kind: type) -> bool:
    """False for a subclass that gives PyTorch's functions a meaning of its own."""
    for base in kind.__mro__:
        if base in PLAIN_TENSORS or base.__module__.startswith(_GENERIC_TENSORS):
            break
        if vars(base).keys() & {"__torch_function__", "__torch_dispatch__"}:
            return False
    return True


can_reach_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


def need_pytorch(weight: Tensor | None, bias: Tensor | None = None) -> bool:
    """Whether parameters work only in PyTorch's functions, as those for per-sample gradients do, or
    the call is recorded for a runtime that knows those functions."""
    if has_torch_function_variadic(weight, bias):
        return leaves_pytorch() or not all(can_reach_kernels(type(p)) for p in (weight, bias))
    return _get_tracing_state() is not None


def is_under_foreign_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than PyTorch's for devices and tracing."""
    for mode in torch.overrides._get_current_function_mode_stack():  # type: ignore[no-untyped-call]
        if not type(mode).__module__.startswith("torch."):
            return True
    return False
