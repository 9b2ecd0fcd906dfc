"""Builds a model, and finds its parameters and buffers."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from foldnorm.cli.compare.trees import copied
from foldnorm.cli.errors import UsageError


@dataclass(frozen=True)
class Built:
    model: Module
    initial: dict[str, Tensor]  # each parameter and buffer as it was made
    parameters: frozenset[str]
    saved: frozenset[str]  # the keys of its state_dict

    def is_parameter(self, name: str) -> bool:
        return name in self.parameters

    def constant(self, name: str) -> Any:
        """The value that filled the tensor at first, or None if there were several."""
        values = self.initial[name].to_dense().flatten()
        return values[0].item() if len(values) and (values == values[0]).all() else None


def state_of(model: Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def is_batch_counter(name: str) -> bool:
    """BatchNorm's count of its calls, which a solution need not keep."""
    return name.endswith("num_batches_tracked")


@torch.no_grad()
def build(
    name: str, make: Any, arguments: Any, inputs: Any, device: torch.device, evaluating: bool
) -> Built:
    model = make(*arguments)
    if not isinstance(model, Module):
        raise UsageError(f"{name} makes a {type(model).__name__}, but must make a torch.nn.Module")

    def settled() -> dict[str, Tensor]:
        model.to(device)
        if evaluating:
            model.eval()
        return {key: each.clone() for key, each in state_of(model).items() if not is_lazy(each)}

    before = settled()
    model(*copied(inputs, device))  # makes any parameters that wait for a first input
    initial = {key: before.get(key, each) for key, each in settled().items()}
    parameters = frozenset(key for key, _ in model.named_parameters())
    return Built(model, initial, parameters, frozenset(model.state_dict()))
