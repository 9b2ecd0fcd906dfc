"""A fused function."""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from foldnorm._fusing import capture
from foldnorm._fusing.capture import Capture
from foldnorm._patching.modes import Modes, current_modes

_ORIGINALS = weakref.WeakKeyDictionary[Callable[..., Any], Callable[..., Any]]()


def fuse_function(function: Callable[..., Any]) -> Callable[..., Any]:
    function, captures = original_of(function), dict[Modes, Capture]()

    def fused(*arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling() or capture.is_observed():
            return function(*arguments, **options)
        if (found := captures.get(modes := current_modes())) is None:
            found = captures[modes] = Capture(function)
        return found.call(arguments, options)

    fused.__code__ = fused.__code__.replace()  # torch.compile limits the graphs of a code object
    _ORIGINALS[fused] = function
    return functools.update_wrapper(fused, function)


def original_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return _ORIGINALS.get(function, function) if isinstance(function, FunctionType) else function
