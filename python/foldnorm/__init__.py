"""Fused normalization layers, Tanimoto similarity and overlap losses for PyTorch."""

from foldnorm import _binding, extension, fingerprints, nn, plans
from foldnorm._fusing import Explanation, explain, fuse, fuse_in_compile
from foldnorm._patching import PatchReport, patch, unpatch
from foldnorm.functional import (
    add_layer_norm,
    add_rms_norm,
    gated_rms_norm,
    layer_norm,
    layer_norm_,
    pairwise_tanimoto,
    rms_norm,
    rotary_rms_norm,
    tanimoto,
    tanimoto_sums,
)
from foldnorm.image_norms import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm_2d,
    normalize,
    rms_norm_2d,
)
from foldnorm.losses import dice_ce_loss, dice_loss, overlap_sums, tanimoto_loss

__version__ = "0.2.0"
__all__ = [
    "Explanation",
    "PatchReport",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "dice_ce_loss",
    "dice_loss",
    "explain",
    "extension",
    "fingerprints",
    "fuse",
    "fuse_in_compile",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "layer_norm_",
    "layer_norm_2d",
    "nn",
    "normalize",
    "overlap_sums",
    "pairwise_tanimoto",
    "patch",
    "plans",
    "rms_norm",
    "rms_norm_2d",
    "rotary_rms_norm",
    "tanimoto",
    "tanimoto_loss",
    "tanimoto_sums",
    "unpatch",
]

_binding.offer_operators()
