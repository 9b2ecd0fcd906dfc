"""Exact Tanimoto search among bit fingerprints, on the GPU or the CPU.

Any uint8 is taken as eight packed bits, so counts in that dtype score wrong: see `pack`.
"""

from foldnorm.fingerprints._fps import Fps, FpsError, read_fps
from foldnorm.fingerprints._memory import ResultTooLargeError
from foldnorm.fingerprints._packing import MAX_BITS, pack, unpack
from foldnorm.fingerprints._search import Matches, Nearest, pairwise, top_k, within

__all__ = [
    "MAX_BITS",
    "Fps",
    "FpsError",
    "Matches",
    "Nearest",
    "ResultTooLargeError",
    "pack",
    "pairwise",
    "read_fps",
    "top_k",
    "unpack",
    "within",
]
