"""Exact similarity search, clustering and splits of chemical fingerprints, on the GPU or the CPU.

Any uint8 is taken as eight packed bits, so counts in that dtype need `pairwise_counts`.
"""

from foldnorm.fingerprints._clusters import Clusters, SplitError, butina, split
from foldnorm.fingerprints._counts import pairwise_counts, top_k_counts
from foldnorm.fingerprints._forms import MAX_BITS
from foldnorm.fingerprints._fps import Fps, FpsError, read_fps
from foldnorm.fingerprints._library import Hits, Library
from foldnorm.fingerprints._memory import ResultTooLargeError
from foldnorm.fingerprints._packing import pack, unpack
from foldnorm.fingerprints._picking import max_min
from foldnorm.fingerprints._scoring import Tversky
from foldnorm.fingerprints._search import Matches, Nearest, pairwise, top_k, within
from foldnorm.fingerprints._smiles import SkippedWarning, SmilesError

__all__ = [
    "MAX_BITS",
    "Clusters",
    "Fps",
    "FpsError",
    "Hits",
    "Library",
    "Matches",
    "Nearest",
    "ResultTooLargeError",
    "SkippedWarning",
    "SmilesError",
    "SplitError",
    "Tversky",
    "butina",
    "max_min",
    "pack",
    "pairwise",
    "pairwise_counts",
    "read_fps",
    "split",
    "top_k",
    "top_k_counts",
    "unpack",
    "within",
]
