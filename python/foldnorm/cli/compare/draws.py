"""The random values of a trial: inputs, parameters, and both moved by a few roundings."""

import math
import random
import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from foldnorm.cli.compare.trees import input_tensors, same_values


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def _uniform(like: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(like.shape, device=like.device).uniform_(low, high)


def _can_vary(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided


def are_same_inputs(first: Any, second: Any) -> bool:
    a, b = input_tensors(first), input_tensors(second)
    return a.keys() == b.keys() and all(same_values(a[name], b[name]) for name in a)


def varied_inputs(inputs: Any) -> Any:
    """For a `get_inputs` that repeats itself. Signs, zeros and upper bounds stay."""

    def shrunk(tensor: Tensor) -> Tensor:
        return _times(tensor, _uniform(tensor, 0.5, 1)) if _can_vary(tensor) else tensor

    return tree_map_only(Tensor, shrunk, inputs)


def drawn_like(initial: Tensor) -> Tensor:
    """Of the initial size and signs, so that a variance stays positive and a deep model finite."""
    if not _can_vary(initial):
        return initial
    if initial.count_nonzero():
        return _times(initial, _uniform(initial, 0.5, 1.5))
    fan_in = max(1, math.prod(initial.shape[1:]))
    return (_uniform(initial, -1, 1) / math.sqrt(fan_in)).to(initial.dtype)


def _times(tensor: Tensor, factor: Tensor) -> Tensor:
    product = (tensor.detach().double() * factor).to(tensor.dtype)
    return product.requires_grad_(tensor.requires_grad)


def jittered(tree: Any, roundings: int, seed: int, sign: int) -> Any:
    """Each value moved by up to so many roundings. Under one seed, signs go opposite ways."""

    def moved(tensor: Tensor) -> Tensor:
        if not _can_vary(tensor):
            return tensor
        # Kernels compute in 32 bits or more, so one rounding to 16 already outweighs theirs.
        reach = torch.finfo(tensor.dtype).eps * (roundings if tensor.itemsize >= 4 else 1)
        step = _uniform(tensor, -1, 1).double() * (sign * reach)
        # Whole numbers may be labels or a mask, which a model can test for equality.
        return _times(tensor, 1 + step * (tensor.detach().double().frac() != 0))

    torch.manual_seed(seed)
    return tree_map_only(Tensor, moved, tree)
