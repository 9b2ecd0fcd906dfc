"""What decides which graphs a block may share, and notices when that changes.

Dynamo does not guard a method that is replaced on a class, nor a name that hides a parameter.
"""

from collections.abc import Hashable, Iterator
from itertools import chain
from operator import is_

from torch.nn import Module

from foldnorm._patching.observers import PLAIN_TENSORS


class Structure:
    """It does not refer to the block's own module, whose memory a cycle would keep."""

    def __init__(self, module: Module) -> None:
        _, *self._inside = modules = list(module.modules())
        classes = dict.fromkeys(kind for each in modules for kind in _classes_of(each))
        self._views = [vars(kind).values() for kind in classes]
        members = [each for view in self._views for each in view]
        methods = tuple(each for each in members if hasattr(type(each), "__get__"))
        self._views += [each._modules.values() for each in modules]
        self._attributes = [vars(each) for each in self._inside]
        self._seen, self._state = self._parts(), self._state_of(module)
        self.key: Hashable = (methods, *map(_form, modules))

    def _parts(self) -> list[object]:
        return [*chain.from_iterable(self._views), *map(type, self._inside)]

    def _state_of(self, module: Module) -> tuple[bool, int]:
        return module.training, len(vars(module)) + sum(map(len, self._attributes))

    def holds(self, module: Module) -> bool:
        parts = self._parts()
        is_same = len(parts) == len(self._seen) and all(map(is_, parts, self._seen))
        return is_same and self._state_of(module) == self._state


def _classes_of(module: Module) -> Iterator[type]:
    """With those of helpers such as an attention's processor."""
    helpers = [
        each for each in vars(module).values() if callable(each) and not isinstance(each, type)
    ]
    for each in (module, *helpers):
        for kind in type(each).__mro__:
            if kind is not Module and kind.__module__ != "builtins":
                yield kind


def _form(module: Module) -> Hashable:
    """Dynamo makes a graph for each size of a parameter, and for each rate of a dropout."""
    own, held = vars(module), module._parameters
    rates = tuple(each for each in own.values() if module.training and type(each) is float)
    shapes = tuple(
        each.shape for each in held.values() if each is not None and type(each) in PLAIN_TENSORS
    )
    hidden = frozenset(own.keys() & {*held, *module._buffers, *module._modules})
    kind: object = type(module)
    return kind, rates, shapes, hidden
