"""Names and copies the tensors in a model's nested inputs and outputs."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def named_leaves(tree: Any, name: str) -> dict[str, Any]:
    """By paths such as `output[0]['mean']`: a list is as a tuple, and keys have no order."""
    if isinstance(tree, Mapping):
        branches = {f"[{key!r}]": value for key, value in tree.items()}
    elif isinstance(tree, (list, tuple)):
        branches = {f"[{index}]": value for index, value in enumerate(tree)}
    elif dataclasses.is_dataclass(tree):
        branches = {f".{each.name}": getattr(tree, each.name) for each in dataclasses.fields(tree)}
    elif isinstance(tree, numbers.Number) or hasattr(tree, "__array_interface__"):
        return {name: torch.as_tensor(tree, dtype=torch.float64 if type(tree) is float else None)}
    else:
        return {} if tree is None else {name: tree}
    return {
        path: leaf
        for step, branch in branches.items()
        for path, leaf in named_leaves(branch, name + step).items()
    }


def input_tensors(inputs: Any) -> dict[str, Tensor]:
    leaves = named_leaves(inputs, "input")
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def dense(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense()


def same_values(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    a, b = dense(a), dense(b).to(a.device, a.dtype)
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


class InputMemory:
    """Copies inputs to the device with their strides, offsets and shared storage."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._storages: list[torch.UntypedStorage] = []
        self._tensors: dict[tuple[Any, ...], Tensor] = {}

    def filled(self, inputs: Any) -> Any:
        """A later call refills the same tensors where they fit, unseen by version counters."""
        places: dict[int, int] = {}

        def placed(source: Tensor) -> Tensor:
            if source.layout != torch.strided or source.is_conj() or source.is_neg():
                return source.detach().to(self._device, copy=True)
            storage = source.untyped_storage()
            if storage.data_ptr() not in places:
                places[storage.data_ptr()] = len(places)
                self._storage(len(places) - 1, storage.nbytes()).copy_(storage)
            place = places[storage.data_ptr()]
            layout = (source.storage_offset(), source.shape, source.stride())
            key = (place, source.dtype, layout)
            if key not in self._tensors:
                self._tensors[key] = torch.empty(0, dtype=source.dtype, device=self._device)
            # Through `data`, which has a version counter of its own.
            tensor = self._tensors[key]
            tensor.data = tensor.new_empty(0).set_(self._storages[place], *layout)
            return tensor

        return tree_map_only(Tensor, placed, inputs)

    def _storage(self, place: int, size: int) -> torch.UntypedStorage:
        if place == len(self._storages) or self._storages[place].nbytes() != size:
            fresh = torch.empty(size, dtype=torch.uint8, device=self._device).untyped_storage()
            self._storages[place : place + 1] = [fresh]
        return self._storages[place]


def copied(inputs: Any, device: torch.device) -> Any:
    """Each call gets its own inputs, since a model may work in place."""
    return InputMemory(device).filled(inputs)
