"""Fused Tanimoto similarity and losses, LayerNorm and RMSNorm for PyTorch."""

from foldnorm import _binding, nn, plans
from foldnorm.functional import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    layer_norm_,
    pairwise_tanimoto,
    rms_norm,
    tanimoto,
    tanimoto_sums,
)
from foldnorm.losses import dice_loss, tanimoto_loss

__version__ = "0.1.0"
__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "dice_loss",
    "layer_norm",
    "layer_norm_",
    "nn",
    "pairwise_tanimoto",
    "plans",
    "rms_norm",
    "tanimoto",
    "tanimoto_loss",
    "tanimoto_sums",
]

_binding.load_if_cached()
