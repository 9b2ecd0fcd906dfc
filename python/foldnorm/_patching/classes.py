"""A patched module's class: a subclass of its own class, of the same name, with our `forward`."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from foldnorm._attributes import tensor_named
from foldnorm._patching import recognition
from foldnorm._patching.recognition import Match, NoMatchError
from foldnorm._patching.stand_in import kind_of, stand_in, unobserved

_ORIGINAL = "_foldnorm_original_class"
_NORM_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

_class_or_reason: dict[Hashable, type[Module] | str] = {}  # by kind of module


def patch_module(module: Module) -> None:
    recognition.check_can_be_patched(module)
    home = str(getattr(type(module).forward, "__module__", ""))
    if hasattr(type(module), _ORIGINAL) or home.startswith("foldnorm."):
        raise NoMatchError("it already runs on foldnorm")
    kind = kind_of(module)
    found = _class_or_reason.get(kind)
    if found is None:
        try:
            found = _patched_class(module, recognition.recognize(module))
        except NoMatchError as reason:
            found = str(reason)
        if kind is not None:
            _class_or_reason[kind] = found
    if isinstance(found, str):
        raise NoMatchError(found)
    module.__class__ = found


def unpatch_module(module: Module) -> bool:
    if not hasattr(type(module), _ORIGINAL):
        return False
    module.__class__ = _without_patch(type(module))
    return True


def _without_patch(cls: type[Any]) -> type[Any]:
    if _ORIGINAL in vars(cls):
        original: type[Any] = vars(cls)[_ORIGINAL]
        return original
    if not hasattr(cls, _ORIGINAL):
        return cls
    # FSDP or a parametrization has put a class of its own on top of ours.
    return type(cls.__name__, tuple(map(_without_patch, cls.__bases__)), dict(vars(cls)))


def _subclass(original: type[Module], members: dict[str, Any]) -> type[Module]:
    # Initializers and torch.fx go by a class's name and module.
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original.__name__, (original,), names | members)


def _patched_class(module: Module, match: Match) -> type[Module]:
    original = type(module)

    def extra_repr(self: Module) -> str:
        return ", ".join(filter(None, [original.extra_repr(self), "patched by foldnorm"]))

    def reduce(self: Module, _protocol: int) -> tuple[Any, ...]:
        return awaiting_state, (original,), self.__getstate__()  # type: ignore[no-untyped-call]

    members = {
        _ORIGINAL: original,
        "forward": _forward(module, match),
        "extra_repr": extra_repr,
        "__reduce_ex__": reduce,
    }
    try:
        return _subclass(original, members)
    except TypeError as error:
        raise NoMatchError(f"its class cannot be subclassed: {error}") from None


# Stored pickles call this function by its module and name.
def awaiting_state(original: type[Module]) -> Module:
    """A module that is patched anew once it has its state, since its class may have changed."""

    def set_state(self: Module, state: dict[str, Any]) -> None:
        self.__class__ = original
        self.__setstate__(state)  # type: ignore[no-untyped-call]
        try:
            patch_module(self)
        except NoMatchError as reason:
            warnings.warn(
                f"foldnorm: a {original.__name__} was saved patched, and is loaded unpatched: "
                f"{reason}",
                stacklevel=2,
            )

    return object.__new__(_subclass(original, {"__setstate__": set_state}))


def _forward(module: Module, match: Match) -> Callable[[Module, Tensor], Tensor]:
    formula, original = match.formula, type(module)
    weight_name = formula.weight
    output_dtype = _output_dtypes(module, match.input_shape)

    def _run_patched(self: Module, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and not x.is_nested and formula.takes(self, x):
            weight = tensor_named(self, weight_name) if weight_name else None
            device = "cuda" if x.is_cuda else "cpu"
            dtype = output_dtype(
                x.device,
                x.dtype,
                x.dtype if weight is None else weight.dtype,
                torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
            )
            if dtype is not None:
                return formula(self, x, weight, dtype)
        output: Tensor = original.forward(self, x)
        return output

    def forward(self: Module, x: Tensor) -> Tensor:
        return _run_patched(self, x)

    # Callers may pass the input by the original's keyword.
    names = ("self", recognition.input_name(module))
    forward.__code__ = forward.__code__.replace(co_varnames=names)
    return forward


def _output_dtypes(module: Module, shape: tuple[int, ...]) -> Callable[..., torch.dtype | None]:
    """Asks the original, once for each case: modules cast in too many ways for a list of rules.

    None leaves the case to the original, which cannot run it or has no counterpart in foldnorm.
    """
    with unobserved():
        template = stand_in(
            module, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta")
        )

    @functools.cache
    def ask(
        device: torch.device, given: torch.dtype, held: torch.dtype, autocast: torch.dtype | None
    ) -> torch.dtype | None:
        if device.type not in ("cpu", "cuda") or not {given, held}.issubset(_NORM_DTYPES):
            return None

        def ones(like: Tensor) -> Tensor:
            dtype = held if like.is_floating_point() else like.dtype
            return torch.ones(like.shape, dtype=dtype, device=device)

        enabled = autocast is not None
        with unobserved(), torch.no_grad(), torch.autocast(device.type, autocast, enabled):
            try:
                twin = stand_in(template, ones).eval()
                found: torch.dtype = twin.forward(
                    torch.ones(shape, dtype=given, device=device)
                ).dtype
            except torch.OutOfMemoryError:  # not an answer to remember
                raise
            except Exception:
                return None
        return found if found in _NORM_DTYPES else None

    def output_dtype(*case: Any) -> torch.dtype | None:
        return ask(*case)

    output_dtype._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return output_dtype
