"""The operators as modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedParameter, is_lazy

from foldnorm._activations import Activation, activated, held
from foldnorm._attributes import tensor_named, weight_and_bias
from foldnorm._batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from foldnorm._loss_modules import DiceCELoss, DiceLoss, TanimotoLoss
from foldnorm._patching.observers import need_pytorch
from foldnorm._patching.quantization import quantize_like
from foldnorm.evo_norm import (
    EvoNorm2dB0,
    EvoNorm2dB1,
    EvoNorm2dB2,
    EvoNorm2dS0,
    EvoNorm2dS0a,
    EvoNorm2dS1,
    EvoNorm2dS1a,
    EvoNorm2dS2,
    EvoNorm2dS2a,
)
from foldnorm.functional import Device, Shape, layer_norm, rms_norm, tanimoto
from foldnorm.image_norms import group_norm, instance_norm, layer_norm_2d, rms_norm_2d

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "DiceCELoss",
    "DiceLoss",
    "EvoNorm2dB0",
    "EvoNorm2dB1",
    "EvoNorm2dB2",
    "EvoNorm2dS0",
    "EvoNorm2dS0a",
    "EvoNorm2dS1",
    "EvoNorm2dS1a",
    "EvoNorm2dS2",
    "EvoNorm2dS2a",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LayerNorm2d",
    "LazyLayerNorm",
    "RMSNorm",
    "RMSNorm2d",
    "Tanimoto",
    "TanimotoLoss",
]


class Tanimoto(torch.nn.Module):
    """`foldnorm.tanimoto` of the two inputs."""

    def __init__(
        self,
        eps: float = 1e-6,
        dim: Shape | None = None,
        *,
        exact: bool = False,
        device: Device | None = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.dim = dim
        self.exact = exact
        self.device = device

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return tanimoto(x, y, self.dim, self.eps, exact=self.exact, device=self.device)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, dim={self.dim}" + (", exact=True" if self.exact else "")


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on foldnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if need_pytorch(weight, bias):
            return super().forward(input)
        return layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on foldnorm's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        weight = tensor_named(self, "weight")
        if need_pytorch(weight):
            return super().forward(x)
        return rms_norm(x, self.normalized_shape, weight, self.eps)


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on foldnorm's kernels, and then `activation` as in `group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        **options: Any,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **options)
        self.activation = held(activation, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if need_pytorch(weight, bias):
            return activated(self.activation, super().forward(input))
        return group_norm(
            input, self.num_groups, weight, bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + _described(self.activation)


class _InstanceNorm(torch.nn.modules.instancenorm._InstanceNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        **options: Any,
    ) -> None:
        settings = (num_features, eps, momentum, affine, track_running_stats)
        super().__init__(*settings, device, dtype, **options)
        self.activation = held(activation, device, dtype)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        """PyTorch's `forward` checks the input, gives it a batch if it has none, and calls this."""
        weight, bias = weight_and_bias(self)
        if need_pytorch(weight, bias):
            output = super()._apply_instance_norm(input)  # type: ignore[no-untyped-call]
            return activated(self.activation, output)
        return instance_norm(
            input,
            tensor_named(self, "running_mean"),
            tensor_named(self, "running_var"),
            weight,
            bias,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
            activation=self.activation,
        )

    def extra_repr(self) -> str:
        own: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return own + _described(self.activation)


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on foldnorm's kernels, and then `activation`."""


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on foldnorm's kernels, and then `activation`."""


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on foldnorm's kernels, and then `activation`."""


def _described(activation: Activation) -> str:
    return f", activation={activation!r}" if isinstance(activation, str) else ""


def _over_channels(norm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    last = x.dim() - 1  # with -1, the older ONNX exporter makes a file that is invalid
    return norm(x.movedim(1, last)).movedim(last, 1)


class LayerNorm2d(torch.nn.LayerNorm):
    """LayerNorm over the C of (N, C, ...)."""

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-6,
        affine: bool = True,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_channels, eps, affine, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if need_pytorch(weight, bias):
            return _over_channels(super().forward, input)
        return layer_norm_2d(input, weight, bias, self.eps)


class RMSNorm2d(torch.nn.RMSNorm):
    """RMSNorm over the C of (N, C, ...)."""

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-6,
        affine: bool = True,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_channels, eps, affine, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        weight = tensor_named(self, "weight")
        if need_pytorch(weight):
            return _over_channels(super().forward, x)
        return rms_norm_2d(x, weight, self.eps)


class LazyLayerNorm(LazyModuleMixin, LayerNorm):
    """A `LayerNorm` that takes `x.shape[1:]` and its device from its first input `x`.

    A given `normalized_shape`, or that of a loaded `state_dict`, is used instead of the input's.
    After its first call the module is a `LayerNorm`.
    """

    cls_to_become = LayerNorm

    def __init__(
        self,
        normalized_shape: Shape | None = None,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(() if normalized_shape is None else normalized_shape, eps, False)
        self.elementwise_affine = elementwise_affine
        if elementwise_affine:
            self.weight = _awaited(dtype)
            if bias:
                self.bias = _awaited(dtype)

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params():
            super().reset_parameters()

    def initialize_parameters(self, input: Tensor) -> None:
        starts = [
            (p, value) for p, value in ((self.weight, 1.0), (self.bias, 0.0)) if p is not None
        ]
        loaded = [parameter for parameter, _ in starts if not is_lazy(parameter)]
        shape = self.normalized_shape or tuple(loaded[0].shape if loaded else input.shape[1:])
        if not shape:
            raise ValueError(
                "foldnorm: LazyLayerNorm normalizes input.shape[1:], so input needs at least two "
                f"dimensions, got shape {list(input.shape)}"
            )
        self.normalized_shape = shape
        # A first call under inference_mode must still make parameters that can be trained.
        with torch.inference_mode(False), torch.no_grad():
            for parameter, value in starts:
                _settle(parameter, shape, input.device, value)


def _awaited(dtype: torch.dtype | None) -> Any:
    return UninitializedParameter(dtype=dtype)  # type: ignore[call-arg]


def _settle(parameter: Any, shape: tuple[int, ...], device: torch.device, value: float) -> None:
    if is_lazy(parameter):
        parameter.materialize(shape, device=device)
        parameter.fill_(value)
    elif parameter.device != device:  # loaded before the first input showed the device
        parameter.data = parameter.data.to(device)


def _check_has_no_activation(module: Any) -> None:
    if module.activation is not None:
        raise ValueError(
            f"foldnorm: PyTorch has no quantized {type(module).__name__} with an activation. Make "
            "the activation a module of its own, after the norm"
        )


quantize_like(torch.nn.LayerNorm, LayerNorm)
quantize_like(torch.nn.GroupNorm, GroupNorm, _check_has_no_activation)
quantize_like(torch.nn.InstanceNorm1d, InstanceNorm1d, _check_has_no_activation)
quantize_like(torch.nn.InstanceNorm2d, InstanceNorm2d, _check_has_no_activation)
quantize_like(torch.nn.InstanceNorm3d, InstanceNorm3d, _check_has_no_activation)
quantize_like(torch.nn.BatchNorm2d, BatchNorm2d, _check_has_no_activation)
quantize_like(torch.nn.BatchNorm3d, BatchNorm3d, _check_has_no_activation)
