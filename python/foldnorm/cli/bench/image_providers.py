"""The image norms' cases in foldnorm and in eager PyTorch. EvoNorm B0 is in training mode."""

import torch
from torch import Tensor
from torch.nn import functional

import foldnorm
from foldnorm._binding import call
from foldnorm.cli.bench.cases import GROUPS, Case, Provider

_EPS = 1e-5
_B0_EPS = 1e-3
_MOMENTUM = 0.1


def evo_b0_kinks(x: Tensor, v: Tensor) -> Tensor:
    """Where the maximum's sides are so close that rounding chooses between two right gradients."""
    x = x.float()
    of_batch, of_instance = (
        (x.var(dims, correction=0, keepdim=True) + _B0_EPS).sqrt() for dims in ((0, 2, 3), (2, 3))
    )
    return (x * v[:, None, None] + of_instance - of_batch).abs() < 1e-5


def ours(case: Case, device: torch.device) -> Provider:
    running_var = torch.ones(case.shape[1], device=device)
    providers: dict[str, Provider] = {
        "gn": lambda x, w, b: (foldnorm.group_norm(x, GROUPS, w, b, _EPS),),
        "gn_silu": lambda x, w, b: (foldnorm.group_norm(x, GROUPS, w, b, _EPS, activation="silu"),),
        "evoS0": lambda x, *p: (call("evo_norm_s", x, GROUPS, *p, _EPS, "silu", "std", None),),
        "evoB0": lambda x, *p: (
            call("evo_norm_b", x, "B0", *p, running_var, True, _MOMENTUM, _B0_EPS),
        ),
        "ln2d": lambda x, w, b: (foldnorm.layer_norm_2d(x, w, b, _EPS),),
        "rms2d": lambda x, w: (foldnorm.rms_norm_2d(x, w, _EPS),),
    }
    return providers[case.operator]


def eager(case: Case, device: torch.device) -> Provider:
    """The EvoNorms take their variances in float32 and all else in the input's dtype."""
    samples, channels, height, width = case.shape
    unbiasing = samples * height * width / max(samples * height * width - 1, 1)
    running_var = torch.ones(channels, device=device)
    is_gated, is_centered = case.operator == "gn_silu", case.operator == "ln2d"

    def group_norm(x: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        y = functional.group_norm(x.to(w.dtype), GROUPS, w, b, _EPS)
        return ((functional.silu(y) if is_gated else y).to(x.dtype),)

    def evo_s0(x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        w, b, v = (p.to(x.dtype)[:, None, None] for p in parameters)
        grouped = torch.unflatten(x, 1, (GROUPS, -1))
        variance = grouped.float().var((2, 3, 4), correction=0, keepdim=True)
        std = (variance + _EPS).sqrt().to(x.dtype).expand(-1, -1, channels // GROUPS, -1, -1)
        return (x * (x * v).sigmoid() / std.flatten(1, 2) * w + b,)

    def evo_b0(x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        w, b, v = (p.to(x.dtype)[:, None, None] for p in parameters)
        variances = [
            x.float().var(dims, correction=0, keepdim=True) for dims in ((0, 2, 3), (2, 3))
        ]
        running_var.lerp_(variances[0].detach().flatten() * unbiasing, _MOMENTUM)
        of_batch, of_instance = ((each + _B0_EPS).sqrt().to(x.dtype) for each in variances)
        return (x / torch.maximum(of_batch, x * v + of_instance) * w + b,)

    def channel_norm(x: Tensor, w: Tensor, b: Tensor | None = None) -> tuple[Tensor, ...]:
        rows = x.permute(0, 2, 3, 1).to(w.dtype)
        if is_centered:
            rows = functional.layer_norm(rows, (channels,), w, b, _EPS)
        else:
            rows = functional.rms_norm(rows, (channels,), w, _EPS)
        y = rows.to(x.dtype).permute(0, 3, 1, 2)
        return (y.contiguous() if x.is_contiguous() else y,)  # the layout is kept, as by ours

    providers: dict[str, Provider] = {
        **dict.fromkeys(("gn", "gn_silu"), group_norm),
        **dict.fromkeys(("ln2d", "rms2d"), channel_norm),
        "evoS0": evo_s0,
        "evoB0": evo_b0,
    }
    return providers[case.operator]
