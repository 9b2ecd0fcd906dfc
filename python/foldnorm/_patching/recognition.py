"""Decides whether a module is patched: only if it is proved in the usual cases.

Safety does not rest on this, since each call needs a proof of its own case. It is what lets the
report say at once that a module will not run on the kernels, and why.
"""

import inspect
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from foldnorm._patching.cases import Case
from foldnorm._patching.guards import Check, Guards
from foldnorm._patching.layouts import CONTIGUOUS
from foldnorm._patching.matcher import Unproven
from foldnorm._patching.proofs import FailsError, derive, in_new_thread
from foldnorm._patching.stand_in import Supposed

ALREADY_OURS = "it already runs on foldnorm"
SYNCHRONIZED = "a SyncBatchNorm takes its statistics across ranks, and is left to PyTorch"
_TORCH_NORMS = (
    torch.nn.LayerNorm,
    torch.nn.RMSNorm,
    torch.nn.GroupNorm,
    torch.nn.modules.batchnorm._NormBase,
)
_WEIGHT_NAMES = ("weight", "gamma", "scale")
_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_RANKS = (4, 3, 2, 5, 6)  # nearly every norm takes the first

# Each gives the reason against the modules that pass it, or "". A model has a few dozen kinds.
_verdicts: deque[Check] = deque(maxlen=256)


class NoMatchError(Exception):
    """The reason why a module is left as it is."""


def looks_like_norm(module: Module) -> bool:
    """Whether a module is worth a proof, and a line in the report."""
    if isinstance(module, _TORCH_NORMS):
        return True
    named_so = "norm" in type(module).__name__.lower()
    if not _has(module, _EPS_NAMES, int, float, type(None)):
        return named_so and not module._modules
    return named_so or (not module._modules and _has(module, _WEIGHT_NAMES, Tensor))


def norms_inside(module: Module) -> list[str]:
    return [name for name, each in module.named_modules() if name and looks_like_norm(each)]


def _has(module: Module, names: tuple[str, ...], *kinds: type) -> bool:
    return any(isinstance(getattr(module, name, ""), kinds) for name in names)


def input_name(kind: type[Module]) -> str:
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    if len(parameters) != 1 or parameters[0].kind >= inspect.Parameter.VAR_POSITIONAL:
        listed = ", ".join(each.name for each in parameters)
        raise NoMatchError(f"its forward takes ({listed}), and not just one tensor")
    return parameters[0].name


def is_wrapped_by_accelerate(module: Module) -> bool:
    """To offload a module, Accelerate wraps its `forward` and keeps that as `_old_forward`."""
    kept = vars(module).get("_old_forward")
    if not inspect.ismethod(kept) or kept.__self__ is not module:
        return False
    return inspect.unwrap(kept.__func__) is inspect.unwrap(type(module).forward)


def check_can_be_patched(module: Module) -> None:
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):  # PyTorch is removing it
        raise NoMatchError("it is compiled by TorchScript")
    if str(getattr(type(module).forward, "__module__", "")).startswith("foldnorm."):
        raise NoMatchError(ALREADY_OURS)
    if isinstance(module, torch.nn.SyncBatchNorm):
        raise NoMatchError(SYNCHRONIZED)
    if "forward" in vars(module) and not is_wrapped_by_accelerate(module):
        raise NoMatchError("its forward has been replaced on the instance; patch before that")
    if is_parametrized(module):
        raise NoMatchError("it has parametrizations")
    if any(is_lazy(parameter) for parameter in module.parameters()):
        raise NoMatchError("its parameters wait for a first input; patch after that")
    if inner := norms_inside(module):
        raise NoMatchError(f"it holds norms of its own: {', '.join(inner)}")
    input_name(type(module))
    if reason := _verdict(module):
        raise NoMatchError(reason)


def _verdict(module: Module) -> str:
    for check in tuple(_verdicts):
        if (known := check(module, None)) is not None:
            return str(known)
    guards = Guards()
    reason = in_new_thread(lambda: _reason_against(module, guards))
    _verdicts.appendleft(guards.check(repr(reason)))
    return reason


def _reason_against(module: Module, guards: Guards) -> str:
    """Empty if at one rank, every usual case is proved or is refused by the module itself."""
    reasons, errors = [], []
    for rank in _RANKS:
        is_proved = False
        for words, case, supposed in _usual_cases(rank):
            try:
                derive(module, type(module), case, guards, supposed)
                is_proved = True
            except FailsError as error:
                errors.append(error.__cause__)
            except Unproven as reason:
                if is_proved:
                    return f"{words}, {reason}"
                reasons.append(str(reason))
                break
        else:
            if is_proved:
                return ""
    return reasons[0] if reasons else f"it fails on input of every rank, first with {errors[0]!r}"


def _usual_cases(rank: int) -> Iterator[tuple[str, Case, Supposed]]:
    single, bfloat16 = torch.float32, torch.bfloat16
    plain = Case(Tensor, torch.device("cpu"), single, CONTIGUOUS[rank], (True, None, None))
    evaluating = Supposed(single, training=False)
    yield "in evaluation", plain, evaluating
    yield "in training", plain, Supposed(single, training=True)
    yield "without gradients", plain._replace(modes=(False, None, None)), evaluating
    for dtype in (bfloat16, torch.float16):
        yield f"in {dtype}", plain._replace(dtype=dtype), Supposed(dtype, training=False)
    yield "under autocast", plain._replace(dtype=bfloat16, modes=(True, bfloat16, None)), evaluating
    yield "on a GPU", plain._replace(device=torch.device("cuda", 0)), evaluating
