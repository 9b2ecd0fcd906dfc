"""Finds the formula that a module computes. Attributes suggest formulas, and trials decide."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from foldnorm import _binding
from foldnorm._patching import formulas, trials
from foldnorm._patching.formulas import Activation, Formula
from foldnorm._patching.stand_in import stand_in, unobserved

_TORCH_NORMS = (torch.nn.LayerNorm, torch.nn.RMSNorm, torch.nn.GroupNorm)
_WEIGHT_NAMES = ("weight", "gamma", "scale")
_BIAS_NAMES = ("bias", "beta", "shift")
_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_CHILD_NAMES = {"act", "drop"}
_ANY_WIDTH = 24  # for a module that has neither a weight nor a shape
_GATES: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: torch.clone,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
}


class NoMatchError(Exception):
    """The reason why a module is left as it is."""


@dataclass(frozen=True)
class Match:
    formula: Formula
    input_shape: tuple[int, ...]  # one that the module accepts


def looks_like_norm(module: Module) -> bool:
    """Whether a module is worth a trial, and a line in the report."""
    if isinstance(module, _TORCH_NORMS):
        return True
    if isinstance(module, torch.nn.modules.batchnorm._NormBase):
        return False
    named_so = "norm" in type(module).__name__.lower()
    if _first_attribute(module, _EPS_NAMES) is None:
        return named_so and not module._modules
    return named_so or (not module._modules and _first_tensor(module, _WEIGHT_NAMES) is not None)


def check_can_be_patched(module: Module) -> None:
    """The reasons that lie in one module, and not in its kind."""
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):  # PyTorch is removing it
        raise NoMatchError("it is compiled by TorchScript")
    if "forward" in vars(module):
        raise NoMatchError("its forward has been replaced on the instance; patch before that")
    if is_parametrized(module):
        raise NoMatchError("it has parametrizations; patch before registering them")
    if any(is_lazy(parameter) for parameter in module.parameters()):
        raise NoMatchError("its parameters wait for a first input; patch after that")


def input_name(module: Module) -> str:
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    if len(parameters) != 1 or parameters[0].kind >= inspect.Parameter.VAR_POSITIONAL:
        listed = ", ".join(each.name for each in parameters)
        raise NoMatchError(f"its forward takes ({listed}), and not just one tensor")
    return parameters[0].name


def recognize(module: Module) -> Match:
    input_name(module)
    if others := sorted(module._modules.keys() - _CHILD_NAMES):
        raise NoMatchError(f"it has modules of its own: {', '.join(others)}")
    eps = _first_attribute(module, _EPS_NAMES)
    if eps is None:
        raise NoMatchError(f"it keeps no number as {' or '.join(_EPS_NAMES)}")
    _binding.load()  # first, so that a failed build is not taken for a mismatch
    with (
        unobserved(),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        try:
            outcomes = trials.observe(module, _features(module), getattr(module, eps))
        except trials.StatefulError:
            raise NoMatchError(
                "its forward changes its input, its attributes or Python's random state"
            ) from None
        except Exception as error:
            raise NoMatchError(
                f"it fails on every trial input on the CPU, first with {error!r}"
            ) from None
        for formula in _candidates(module, eps):
            if trials.agrees(formula, module, outcomes):
                return _match(formula, module, outcomes)
    raise NoMatchError("its values or gradients differ from those of each of foldnorm's formulas")


def _match(formula: Formula, module: Module, outcomes: dict[trials.Trial, trials.Outcome]) -> Match:
    seen = next(each for each in outcomes.values() if formula.takes(module, each.input))
    if isinstance(formula, formulas.ChannelNorm):
        formula = replace(formula, permutes=not seen.output.is_contiguous())
    return Match(formula, tuple(seen.input.shape))


def _first_attribute(module: Module, names: tuple[str, ...]) -> str | None:
    numbers = (int, float, type(None))
    return next((name for name in names if isinstance(getattr(module, name, ""), numbers)), None)


def _first_tensor(module: Module, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if isinstance(getattr(module, name, None), Tensor)), None)


def _declared_shape(module: Module) -> tuple[int, ...] | None:
    shape = getattr(module, "normalized_shape", getattr(module, "num_channels", None))
    if isinstance(shape, int):
        return (shape,)
    return tuple(shape) if isinstance(shape, (tuple, list)) else None


def _features(module: Module) -> tuple[int, ...]:
    weight = _first_tensor(module, _WEIGHT_NAMES)
    shape = tuple(getattr(module, weight).shape) if weight else _declared_shape(module)
    return shape or (_ANY_WIDTH,)


def _activation(module: Module) -> Activation | None:
    act = module._modules.get("act")
    if act is None:
        return None
    unfused = Activation("drop" in module._modules, type(act), fusable=False, gate=None)
    if act.state_dict() or act._modules:
        return unfused
    x = torch.linspace(-10, 10, 201, dtype=torch.float64, device="cpu").sinh()
    try:
        seen = [stand_in(act, torch.clone).train(mode)(x.clone()) for mode in (True, False)]
    except Exception:  # it needs an image
        return unfused
    for name, gate in _GATES.items():
        if all(torch.allclose(each, gate(x), rtol=1e-9, atol=1e-12) for each in seen):
            return replace(unfused, fusable=True, gate=name)
    return unfused


def _candidates(module: Module, eps: str) -> Iterator[Formula]:
    common: dict[str, Any] = {
        "weight": _first_tensor(module, _WEIGHT_NAMES),
        "bias": _first_tensor(module, _BIAS_NAMES),
        "eps": eps,
        "activation": _activation(module),
    }
    if hasattr(module, "num_groups"):
        yield formulas.GroupNorm(**common)
    if hasattr(module, "running_var"):
        for variant in ("B0", "B1", "B2"):
            yield formulas.BatchEvoNorm(**common, variant=variant)
    if hasattr(module, "apply_act"):
        has_v = _first_tensor(module, ("v",)) is not None
        for spread in ("std", "rms", None):
            yield formulas.SampleEvoNorm(**common, spread=spread, has_v=has_v)
    for centered, offset in product((True, False), (0.0, 1.0)):
        yield formulas.RowNorm(
            **common, centered=centered, weight_offset=offset, shape=_declared_shape(module)
        )
    for centered in (True, False):
        yield formulas.ChannelNorm(**common, centered=centered, permutes=False)
