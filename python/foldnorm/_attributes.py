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


def weight_and_bias(module: Module) -> tuple[Tensor | None, Tensor | None]:
    held = module._parameters
    if "weight" in held and "bias" in held:  # spares two calls
        return held["weight"], held["bias"]
    return tensor_named(module, "weight"), tensor_named(module, "bias")
