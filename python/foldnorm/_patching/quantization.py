"""Static quantization goes by a module's exact class, so it must be told of our subclasses."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


def quantize_like(
    original: type, subclass: type, check: Callable[[Any], None] | None = None
) -> None:
    """`check` raises for a module that the original's quantized class cannot stand in for."""
    # `import torch` loads these, in the versions that still have them.
    fusers = sys.modules.get("torch.ao.quantization.fuser_method_mappings")
    methods = getattr(fusers, "_DEFAULT_OP_LIST_TO_FUSER_METHOD", {}) if check is None else {}
    for kinds, method in [each for each in methods.items() if original in each[0]]:
        methods[tuple(subclass if kind is original else kind for kind in kinds)] = method
    mappings = sys.modules.get("torch.ao.quantization.quantization_mappings")
    classes = getattr(mappings, "DEFAULT_STATIC_QUANT_MODULE_MAPPINGS", {})
    if original not in classes:
        return
    classes[subclass] = quantized = classes[original]
    if check is not None:

        def from_float(module: Any) -> Any:
            check(module)
            return quantized.from_float(module)

        classes[subclass] = SimpleNamespace(from_float=from_float)
