"""Fused Tanimoto similarity, LayerNorm and RMSNorm for PyTorch."""

from foldnorm import _binding, nn, plans
from foldnorm.functional import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    layer_norm_,
    rms_norm,
    tanimoto,
)

__version__ = "0.1.0"
__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "layer_norm",
    "layer_norm_",
    "nn",
    "plans",
    "rms_norm",
    "tanimoto",
]

_binding.load_if_cached()
