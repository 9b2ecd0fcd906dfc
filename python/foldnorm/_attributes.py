"""Quick access to a module's tensors."""

from torch import Tensor
from torch.nn import Module


def tensor_named(module: Module, name: str) -> Tensor | None:
    """`getattr`, without the failed lookup that precedes `Module.__getattr__` and takes longest."""
    parameters = module._parameters
    if name in parameters:
        return parameters[name]
    buffers = module._buffers
    return buffers[name] if name in buffers else getattr(module, name)
