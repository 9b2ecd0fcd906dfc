"""MaxMin, which picks a diverse subset."""

from typing import Any

import numpy
import torch
from torch import Tensor

from foldnorm.fingerprints._operands import operand
from foldnorm.fingerprints._progress import progress_bar
from foldnorm.fingerprints._scoring import as_count
from foldnorm.fingerprints._search import pairwise, top_k
from foldnorm.fingerprints._steps import slices

_SHORTLIST = 512  # candidates, whose scores among themselves take about a millisecond
_SCORES_AT_ONCE = 1 << 24  # 64 MB, or about a tenth of a second on the CPU
_MANY_PICKS = 16  # from which the CPU finds the best score quicker than it stores them all
_PICKED = 2.0  # above every score


def max_min(packed: Any, count: int, *, first: int = 0, progress: bool = False) -> Tensor:
    """`count` indices, from `first`. Each is the one whose nearest earlier pick is farthest.

    The score is Tanimoto's, and ties go to the lower index, as in RDKit's MaxMinPicker.
    """
    packed = operand("packed", packed)
    count, first = as_count("count", count), as_count("first", first)
    if count > len(packed) or (count > 0 and first >= len(packed)):
        wrong = f"count is {count}" if count > len(packed) else f"first is {first}"
        raise ValueError(f"foldnorm: {wrong}, but there are only {len(packed)} fingerprints")
    picks = latest = [first][:count]
    closest = packed.new_zeros(len(packed), dtype=torch.float32)  # each one's best score to a pick
    indices = torch.arange(len(packed), device=packed.device)
    with progress_bar("picking", count, progress) as bar:
        while len(picks) < count:
            picked = packed[latest]
            for rows in slices(len(packed), _SCORES_AT_ONCE // len(latest)):
                closest[rows] = closest[rows].maximum(_best_scores(packed[rows], picked))
            closest[latest] = _PICKED
            bar.update(len(latest))
            # The bits of floats that are not negative are ordered as the floats are.
            keys = closest.view(torch.int32).long() << 32 | indices
            shortlist = keys.topk(min(_SHORTLIST, len(packed)), largest=False).indices
            latest = _sure_picks(packed, shortlist, closest, count - len(picks))
            picks = picks + latest
    return indices.new_tensor(picks)


def _best_scores(some: Tensor, picked: Tensor) -> Tensor:
    if some.is_cpu and len(picked) >= _MANY_PICKS:
        return top_k(some, picked, 1).scores[:, 0]
    return pairwise(picked, some).amax(0)


def _sure_picks(packed: Tensor, shortlist: Tensor, closest: Tensor, most: int) -> list[int]:
    """Picks from the farthest candidates, until one outside them might be farther.

    New picks only bring the others closer, so one pass over all serves many picks.
    """
    last = float(closest[shortlist[-1]]), int(shortlist[-1])
    shortlist = shortlist.sort().values
    scores = pairwise(packed[shortlist]).cpu().numpy()
    near, indices, picks = closest[shortlist].cpu().numpy(), shortlist.tolist(), list[int]()
    while len(picks) < most:
        best = int(near.argmin())
        if (float(near[best]), indices[best]) > last:
            break
        picks.append(indices[best])
        near = numpy.maximum(near, scores[best])
        near[best] = _PICKED
    return picks
