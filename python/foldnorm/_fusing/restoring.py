"""Undoes what a call of a model does to it and to the random state."""

import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy


@contextmanager
def restoring(models: Iterable[Module]) -> Iterator[None]:
    """Within it, each buffer is a copy. Parameters are not, which would double the memory."""
    modules = list(dict.fromkeys(each for model in models for each in model.modules()))
    if any(is_lazy(each) for module in modules for each in module.parameters(recurse=False)):
        raise ValueError(
            "foldnorm: the model's parameters wait for a first input; explain it after that"
        )
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    copies: dict[int, Tensor] = {}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        for module in modules:
            stack.callback(object.__setattr__, module, "__class__", type(module))
            for held in (vars(module), *vars(module).values()):
                if type(held) in (dict, OrderedDict, list, set):
                    stack.callback(_refill, held, held.copy())
            for name, buffer in module._buffers.items():
                if buffer is not None and not is_lazy(buffer):
                    module._buffers[name] = copies.setdefault(id(buffer), buffer.detach().clone())
        yield


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
