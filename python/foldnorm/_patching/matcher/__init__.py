"""Proves that code computes one of foldnorm's formulas. It knows nothing of modules.

Make a `Trace`, run the code on its symbolic tensors, and pass the result to `match`.
"""

from foldnorm._patching.matcher.algebra import Unproven
from foldnorm._patching.matcher.operations import Symbolic, has_rule, is_operation
from foldnorm._patching.matcher.patterns import match, match_similarity
from foldnorm._patching.matcher.trace import Trace, Value

__all__ = [
    "Symbolic",
    "Trace",
    "Unproven",
    "Value",
    "has_rule",
    "is_operation",
    "match",
    "match_similarity",
]
