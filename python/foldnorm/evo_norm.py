"""The EvoNorm modules (Liu et al., 2020), with timm's constructors and `state_dict` keys."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from foldnorm._activations import as_callable, as_fused
from foldnorm._attributes import tensor_named
from foldnorm._binding import call
from foldnorm.functional import Device

ActLayer = str | Callable[[], torch.nn.Module] | torch.nn.Module | None


def _activation(act_layer: ActLayer) -> torch.nn.Module:
    layer: Any = as_callable(torch.nn.SiLU if act_layer is None else act_layer)
    if not isinstance(layer, torch.nn.Module):
        with suppress(TypeError):  # it is a function of a tensor, and not one that makes a module
            layer = layer()
    if not isinstance(layer, torch.nn.Module):
        raise TypeError(
            f"foldnorm: act_layer must be a name, a module or a module's class, got {act_layer!r}"
        )
    return layer


def _check_ignored(options: dict[str, Any]) -> None:
    """timm passes its norms options that they ignore. This one would be meant."""
    if "activation" in options:
        raise TypeError(
            "foldnorm: an EvoNorm takes no activation. Those of S1 and S2 are set by act_layer, "
            "and the others have theirs built in"
        )


class _EvoNorm(torch.nn.Module):
    v: Tensor | None

    def _set_up(
        self, num_features: int, apply_act: bool, eps: float, has_v: bool, **placement: Any
    ) -> None:
        super().__init__()
        self.apply_act = apply_act
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(num_features, **placement))
        self.bias = torch.nn.Parameter(torch.zeros(num_features, **placement))
        self.v = torch.nn.Parameter(torch.ones(num_features, **placement)) if has_v else None

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)
        if self.v is not None:
            torch.nn.init.ones_(self.v)

    def _affine(self) -> tuple[Tensor | None, ...]:
        held = self._parameters
        if "weight" in held and "bias" in held and "v" in held:  # spares three calls
            return held["weight"], held["bias"], held["v"]
        return tensor_named(self, "weight"), tensor_named(self, "bias"), tensor_named(self, "v")

    def _scaled(
        self,
        x: Tensor,
        groups: int = 1,
        spread: str | None = None,
        gate: str | None = None,
        gated: Tensor | None = None,
    ) -> Tensor:
        """gate(x) / spread * weight + bias, where `gated` takes the place of gate(x)."""
        weight, bias, v = self._affine()
        output: Tensor = call(
            "evo_norm_s", x, groups, weight, bias, v, self.eps, gate, spread, gated
        )
        return output

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, apply_act={self.apply_act}, eps={self.eps}"


class _SampleEvoNorm(_EvoNorm):
    _spread = "std"
    _always_divides = False  # without an activation too

    def _set_groups(self, groups: int, group_size: int | None) -> None:
        channels = len(self.weight)
        if group_size and channels % group_size != 0:
            raise ValueError(
                f"foldnorm: group_size is {group_size}, but must divide num_features, {channels}"
            )
        self.groups = channels // group_size if group_size else groups

    def forward(self, x: Tensor) -> Tensor:
        if self.apply_act:
            return self._activated(x)
        return self._scaled(x, self.groups, self._spread if self._always_divides else None)

    def _activated(self, x: Tensor) -> Tensor:
        return self._scaled(x, self.groups, self._spread, "silu")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, groups={self.groups}"


class EvoNorm2dS0(_SampleEvoNorm):
    """x * sigmoid(v * x) / group std, or without `apply_act` just x; then weight and bias."""

    def __init__(
        self,
        num_features: int,
        groups: int = 32,
        group_size: int | None = None,
        apply_act: bool = True,
        eps: float = 1e-5,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        _check_ignored(_)
        self._set_up(num_features, apply_act, eps, apply_act, device=device, dtype=dtype)
        self._set_groups(groups, group_size)


class EvoNorm2dS0a(EvoNorm2dS0):
    """`EvoNorm2dS0` that divides by the group's std without `apply_act` too."""

    _always_divides = True

    def __init__(
        self,
        num_features: int,
        groups: int = 32,
        group_size: int | None = None,
        apply_act: bool = True,
        eps: float = 1e-3,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        super().__init__(num_features, groups, group_size, apply_act, eps, device, dtype, **_)


class _ActivatedEvoNorm(_SampleEvoNorm):
    def __init__(
        self,
        num_features: int,
        groups: int = 32,
        group_size: int | None = None,
        apply_act: bool = True,
        act_layer: ActLayer = None,
        eps: float = 1e-5,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        _check_ignored(_)
        self._set_up(num_features, apply_act, eps, False, device=device, dtype=dtype)
        self._set_groups(groups, group_size)
        self.act = _activation(act_layer) if apply_act else torch.nn.Identity()
        self.act.to(device=device, dtype=dtype)

    def _activated(self, x: Tensor) -> Tensor:
        gate = as_fused(self.act)
        if not callable(gate):
            return self._scaled(x, self.groups, self._spread, gate)
        # The statistics are of the raw input, which the activation must not overwrite.
        gated = gate(x.clone() if getattr(gate, "inplace", False) else x)
        return self._scaled(x, self.groups, self._spread, gated=gated)


class _AlwaysDividing(_ActivatedEvoNorm):
    _always_divides = True

    def __init__(
        self,
        num_features: int,
        groups: int = 32,
        group_size: int | None = None,
        apply_act: bool = True,
        act_layer: ActLayer = None,
        eps: float = 1e-3,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        super().__init__(
            num_features, groups, group_size, apply_act, act_layer, eps, device, dtype, **_
        )


class EvoNorm2dS1(_ActivatedEvoNorm):
    """act(x) / group std, or without `apply_act` just x; then weight and bias."""


class EvoNorm2dS1a(_AlwaysDividing, EvoNorm2dS1):
    """`EvoNorm2dS1` that divides by the group's std without `apply_act` too."""


class EvoNorm2dS2(_ActivatedEvoNorm):
    """act(x) / group rms, or without `apply_act` just x; then weight and bias."""

    _spread = "rms"


class EvoNorm2dS2a(_AlwaysDividing, EvoNorm2dS2):
    """`EvoNorm2dS2` that divides by the group's rms without `apply_act` too."""


class _BatchEvoNorm(_EvoNorm):
    _variant: str
    running_var: Tensor

    def __init__(
        self,
        num_features: int,
        apply_act: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        _check_ignored(_)
        has_v = apply_act and self._variant == "B0"
        self._set_up(num_features, apply_act, eps, has_v, device=device, dtype=dtype)
        self.momentum = momentum
        self.register_buffer("running_var", torch.ones(num_features, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.ones_(self.running_var)

    def forward(self, x: Tensor) -> Tensor:
        if not self.apply_act:
            return self._scaled(x)
        operands = (*self._affine(), tensor_named(self, "running_var"))
        output: Tensor = call(
            "evo_norm_b", x, self._variant, *operands, self.training, self.momentum, self.eps
        )
        return output

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, momentum={self.momentum}"


class EvoNorm2dB0(_BatchEvoNorm):
    """x / max(batch std, v * x + instance std), or without `apply_act` x; then weight and bias."""

    _variant = "B0"

    def __init__(
        self,
        num_features: int,
        apply_act: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-3,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        super().__init__(num_features, apply_act, momentum, eps, device, dtype, **_)


class EvoNorm2dB1(_BatchEvoNorm):
    """x / max(batch std, (x + 1) * instance rms), or x without `apply_act`; then weight, bias."""

    _variant = "B1"


class EvoNorm2dB2(_BatchEvoNorm):
    """x / max(batch std, instance rms - x), or without `apply_act` x; then weight and bias."""

    _variant = "B2"
