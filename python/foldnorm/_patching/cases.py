"""All that a proof may depend on, apart from the module and the input's sizes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from foldnorm import _binding
from foldnorm._leaving import leaves_pytorch
from foldnorm._patching import layouts
from foldnorm._patching.guards import INPUT, Guards
from foldnorm._patching.modes import DEVICES, Modes, current_modes
from foldnorm._patching.observers import is_under_foreign_mode


class Case(NamedTuple):
    kind: type[Tensor]
    device: torch.device
    dtype: torch.dtype
    layout: layouts.Layout
    modes: Modes

    def condition(self, guards: Guards) -> str:
        """Source that tells whether a call is of this case, far quicker than `case_of`."""
        queries = (torch.is_autocast_enabled, torch.get_autocast_dtype)
        asks_about_autocast = any(map(guards.mentions, queries))
        name, x, rank = guards.constant, INPUT, len(self.layout)
        enabled, autocast_dtype = map(name, queries)
        layout_of = layouts.remembered_layout_of if self.kind is Tensor else layouts.layout_of
        has_layout = f"{name(layout_of)}({x}.shape, {x}.stride()) == {self.layout}"
        if self.layout == layouts.CONTIGUOUS[rank]:
            has_layout = f"({x}.is_contiguous() and {x}.ndim == {rank} or {has_layout})"
        parts = [
            f"{x}.dtype is {name(self.dtype)}",
            f"{name(torch.is_grad_enabled)}() is {self.modes[0]}",
            f"{x}.is_cpu" if self.device.type == "cpu" else f"{x}.device == {name(self.device)}",
            f"not {x}.is_nested and {x}.layout is {name(torch.strided)} and {has_layout}",
            f"not ({name(has_torch_function_unary)}({x}) and {name(is_under_foreign_mode)}())",
            f"not {name(leaves_pytorch)}()",
        ]
        for device, dtype in zip(DEVICES, self.modes[1:], strict=True):
            if device == self.device.type or asks_about_autocast:
                parts.append(f"{enabled}({device!r}) is {dtype is not None}")
                if dtype is not None:
                    parts.append(f"{autocast_dtype}({device!r}) is {name(dtype)}")
        # Those parts are asked once for each key, which stands for all of them.
        key_of, keys = _binding.load().call_key, set[int]()

        def remember(x: Tensor) -> bool:
            if (key := key_of(x)) is not None:
                keys.add(key)
            return True

        is_known = f"{name(key_of)}({x}) in {name(keys)}"
        in_full = " and ".join([*parts, f"{name(remember)}({x})"])
        return f"type({x}) is {name(self.kind)} and ({is_known} or {in_full})"


def case_of(x: Any) -> tuple[Any, ...] | None:
    """The fields of a `Case`, in a form that torch.compile can trace. None if no proof can be."""
    if not isinstance(x, Tensor) or x.is_nested or x.layout is not torch.strided:
        return None
    if x.ndim > layouts.MOST_DIMENSIONS or is_under_foreign_mode() or leaves_pytorch():
        return None
    is_contiguous = x.is_contiguous()
    layout = layouts.CONTIGUOUS[x.ndim] if is_contiguous else layouts.layout_of(x.shape, x.stride())
    return None if layout is None else (type(x), x.device, x.dtype, layout, current_modes())
