"""A patched module's class: a subclass of its own class, of the same name, with our `forward`."""

import functools
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.nn import Module

from foldnorm import _binding
from foldnorm._patching import recognition
from foldnorm._patching.quantization import quantize_like
from foldnorm._patching.recognition import NoMatchError
from foldnorm._patching.routing import Proofs, router

_ORIGINAL, _PATCHED = "_foldnorm_original_class", "_foldnorm_is_patched"
BLOCK = "_foldnorm_block"  # an attribute of a module that `fuse` captures


def is_changed(module: Module) -> bool:
    """By `patch` or by `fuse`."""
    return hasattr(type(module), _ORIGINAL)


def is_patched(kind: type | None) -> bool:
    return hasattr(kind, _PATCHED)


def change_class(module: Module, kind: type[Module]) -> None:
    is_wrapped = recognition.is_wrapped_by_accelerate(module)
    module.__class__ = kind
    if is_wrapped:
        vars(module)["_old_forward"] = MethodType(kind.forward, module)


def patch_module(module: Module) -> None:
    if is_changed(module):
        raise NoMatchError(recognition.ALREADY_OURS)
    recognition.check_can_be_patched(module)
    _binding.load()  # now, so that a build does not delay or fail the first call
    original: Any = type(module)
    patched, proofs = _patched_class(original, original.forward)
    change_class(module, patched)
    proofs.modules[id(module)] = module


def unpatch_module(module: Module) -> bool:
    if not is_changed(module):
        return False
    change_class(module, _without_patch(type(module)))
    vars(module).pop(BLOCK, None)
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


def with_forward(
    original: type[Module], own_forward: Callable[..., Any], forward: Any, members: dict[str, Any]
) -> type[Module]:
    """A subclass that `unpatch` undoes. Its `forward` shows the signature of the original's."""
    # torch.compile limits the number of graphs for each code object.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, own_forward, updated=())
    try:
        return _subclass(original, {_ORIGINAL: original, "forward": forward, **members})
    except TypeError as error:
        raise NoMatchError(f"its class cannot be subclassed: {error}") from None


@functools.cache
def _patched_class(original: Any, own_forward: Callable[..., Any]) -> tuple[type[Module], Proofs]:
    proofs = Proofs(original)
    route, name = router(original, proofs), recognition.input_name(original)

    # It takes any arguments, since the original's `forward` may be replaced by one that does.
    def forward(self: Module, /, *arguments: Any, **options: Any) -> Any:
        if not options and len(arguments) == 1:
            return route(self, arguments[0])
        if not arguments and list(options) == [name] and original.forward is own_forward:
            return route(self, options[name])
        return original.forward(self, *arguments, **options)

    def extra_repr(self: Module) -> str:
        return ", ".join(filter(None, [original.extra_repr(self), "patched by foldnorm"]))

    def reduce(self: Module, _protocol: int) -> tuple[Any, ...]:
        return awaiting_state, (original,), self.__getstate__()  # type: ignore[no-untyped-call]

    members = {_PATCHED: True, "extra_repr": extra_repr, "__reduce_ex__": reduce}
    patched = with_forward(original, own_forward, forward, members)
    quantize_like(original, patched)
    return patched, proofs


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
