"""BatchNorm as modules."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from foldnorm._activations import Activation, activated, held
from foldnorm._attributes import tensor_named, weight_and_bias
from foldnorm._patching.observers import need_pytorch, only_runs_forward
from foldnorm.functional import Device
from foldnorm.image_norms import batch_norm


class KeptActivation(Module):
    """A BatchNorm's activation. `convert_sync_batchnorm` keeps no more of a module than its
    statistics and its children, so this is a child, and tells its new parent to apply it."""

    def __init__(self, function: Activation) -> None:
        super().__init__()
        self.function = function

    def forward(self, input: Tensor) -> Tensor:
        return activated(self.function, input)

    def extra_repr(self) -> str:
        return "" if isinstance(self.function, Module) else repr(self.function)


def _notice_conversion(parent: Module, name: str, child: Module) -> None:
    is_converted = type(child) is KeptActivation and isinstance(parent, torch.nn.SyncBatchNorm)
    if is_converted and name == "activation" and _activate not in parent._forward_hooks.values():
        parent.register_forward_hook(_activate)


def _activate(norm: Any, _inputs: Any, output: Tensor) -> Tensor:
    return activated(norm.activation, output)


torch.nn.modules.module.register_module_module_registration_hook(_notice_conversion)


class _BatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    activation: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        **options: Any,
    ) -> None:
        settings = (num_features, eps, momentum, affine, track_running_stats)
        super().__init__(*settings, device, dtype, **options)
        self.activation = held(activation, device, dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation" and value is not None and type(value) is not KeptActivation:
            value = KeptActivation(value)
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        activation: Any = self._modules.get("activation")
        if need_pytorch(weight, bias):
            return activated(activation, super().forward(input))
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        mean, variance = tensor_named(self, "running_mean"), tensor_named(self, "running_var")
        measures, momentum = self.training or (mean is None and variance is None), self.momentum
        if self.training and not self.track_running_stats:
            mean = variance = None
        elif self.training and (batches := tensor_named(self, "num_batches_tracked")) is not None:
            batches.add_(1)
            momentum = 1 / float(batches) if momentum is None else momentum
        if activation is not None and only_runs_forward(activation):
            activation = activation.function
        settings = (measures, momentum or 0.0, self.eps)
        return batch_norm(input, mean, variance, weight, bias, *settings, activation=activation)


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on foldnorm's kernels, and then `activation`."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on foldnorm's kernels, and then `activation`."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on foldnorm's kernels, and then `activation`."""
