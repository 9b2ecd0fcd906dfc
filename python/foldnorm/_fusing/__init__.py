"""Takes each norm of a model, with its neighbours, onto foldnorm's kernels."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.nn import Module

from foldnorm._fusing.blocks import fuse_model
from foldnorm._fusing.explanation import Explanation, explain
from foldnorm._fusing.functions import fuse_function
from foldnorm._patching import Choice, models_in

__all__ = ["Explanation", "explain", "fuse", "fuse_in_compile"]

_Target = TypeVar("_Target", bound=Callable[..., Any])


def fuse(target: _Target, *, include: Choice = None, exclude: Choice = None) -> _Target:
    """Replaces each norm and the neighbours that a kernel can take in, and each Tanimoto formula,
    with one operator. The rest runs as it did.

    A module, or each module of a diffusers pipeline, is changed in place and returned, and
    `unpatch` undoes that. `include` and `exclude` are as for `patch`. A function gets a wrapper, so
    this serves as a decorator.
    """
    if models_in(target):
        fuse_model(target, include, exclude)
        return target
    if not callable(target) or (isinstance(target, type) and issubclass(target, Module)):
        got = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise TypeError(f"foldnorm: fuse takes a module, a pipeline or a function, got {got}")
    if include is not None or exclude is not None:
        raise TypeError("foldnorm: include and exclude choose modules, but fuse got a function")
    return cast(_Target, fuse_function(target))


def fuse_in_compile(enabled: bool = True) -> None:
    """Makes every later `torch.compile` with Inductor rewrite as `backend="foldnorm"` does."""
    from foldnorm._fusing import inductor  # it imports Inductor, which takes seconds

    if not isinstance(enabled, bool):
        raise TypeError(f"foldnorm: enabled must be True or False, got {type(enabled).__name__}")
    inductor.set_pass(enabled)
