"""Each library's way to compute a case."""

import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import foldnorm
from foldnorm.cli.bench import image_providers
from foldnorm.cli.bench.cases import Case, Provider

PEERS = ("eager", "compile", "liger", "flash", "cudnn", "quack")
_PACKAGES = {"liger": "liger_kernel", "flash": "flash_attn", "cudnn": "cudnn", "quack": "quack"}
_EPS = 1e-5


def is_installed(peer: str) -> bool:
    return peer not in _PACKAGES or importlib.util.find_spec(_PACKAGES[peer]) is not None


def make(name: str, case: Case, device: torch.device) -> Provider | None:
    """None if that library has nothing for the case."""
    if name == "foldnorm":
        return image_providers.ours(case, device) if case.is_image_norm else _ours(case)
    if name == "eager":
        return image_providers.eager(case, device) if case.is_image_norm else _eager(case)
    if name == "compile":
        # Dynamo keeps compiled code by code object, and gives up on one that sees many shapes.
        eager: Any = make("eager", case, device)
        eager.__code__ = eager.__code__.replace()
        return torch.compile(eager, dynamic=False, fullgraph=True)
    if device.type != "cuda" or not case.is_norm or len(case.shape) != 2:
        return None
    if name == "cudnn":
        from foldnorm.cli.bench import cudnn_provider

        return cudnn_provider.make(case, _EPS)
    return {"liger": _liger, "flash": _flash, "quack": _quack}[name](case)


def _ours(case: Case) -> Provider:
    shape = case.shape[1:]
    dims, exact = case.dims, "exact" in case.options
    activation = "sigmoid" if "masks" in case.options else "softmax"
    providers: dict[str, Provider] = {
        "tanimoto": lambda x, y: (foldnorm.tanimoto(x, y, dims, exact=exact),),
        "tanimoto_loss": lambda x, t: (foldnorm.tanimoto_loss(x, t, activation=activation),),
        "ln": lambda x, w, b: (foldnorm.layer_norm(x, shape, w, b, _EPS),),
        "rms": lambda x, w: (foldnorm.rms_norm(x, shape, w, _EPS),),
        "add_ln": lambda x, r, w, b: foldnorm.add_layer_norm(x, r, shape, w, b, _EPS),
        "add_rms": lambda x, r, w: foldnorm.add_rms_norm(x, r, shape, w, _EPS),
    }
    return providers[case.operator]


def _eager(case: Case) -> Provider:
    shape = case.shape[1:]
    dims = case.dims
    has_masks = "masks" in case.options
    norm: Any = functional.layer_norm if case.operator.endswith("ln") else functional.rms_norm

    def tanimoto(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        dot = (x * y).sum(dims)
        return (((dot + 1e-6) / ((x * x).sum(dims) + (y * y).sum(dims) - dot + 1e-6)).float(),)

    def tanimoto_loss(x: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        logits = x.unsqueeze(-1).flatten(2).float()
        if has_masks:
            p, t = logits.sigmoid(), target.reshape(logits.shape)
        else:
            classes = torch.arange(x.shape[1], device=x.device).unsqueeze(1)
            p, t = logits.softmax(1), target.reshape(len(x), 1, -1) == classes
        dot = (p * t).sum(2)
        return ((1 - (dot + 1e-6) / ((p * p).sum(2) + t.sum(2) - dot + 1e-6)).mean(),)

    def plain(x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        wide = torch.promote_types(x.dtype, parameters[0].dtype)
        return (norm(x.to(wide), shape, *(p.to(wide) for p in parameters), eps=_EPS).to(x.dtype),)

    def added(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        total = x + residual
        return plain(total, *parameters)[0].to(x.dtype), total

    if not case.is_norm:
        return tanimoto if case.operator == "tanimoto" else tanimoto_loss
    return added if case.has_residual else plain


def _liger(case: Case) -> Provider | None:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    if case.operator == "ln":
        return lambda x, w, b: (LigerLayerNormFunction.apply(x, w, b, _EPS),)
    if case.operator == "rms":
        # Its default overwrites the incoming gradient, which the next replay would then read.
        return lambda x, w: (LigerRMSNormFunction.apply(x, w, _EPS, 0.0, "llama", False),)
    return None


def _flash(case: Case) -> Provider:
    from flash_attn.ops.triton.layer_norm import layer_norm_fn

    rms = case.operator.endswith("rms")

    def plain(x: Tensor, w: Tensor, b: Tensor | None = None) -> tuple[Tensor, ...]:
        return (layer_norm_fn(x, w, b, eps=_EPS, is_rms_norm=rms),)

    def added(x: Tensor, r: Tensor, w: Tensor, b: Tensor | None = None) -> tuple[Tensor, ...]:
        return tuple(layer_norm_fn(x, w, b, residual=r, eps=_EPS, prenorm=True, is_rms_norm=rms))

    return added if case.has_residual else plain


def _quack(case: Case) -> Provider | None:
    from quack import rmsnorm

    providers: dict[str, Provider] = {
        "rms": lambda x, w: (rmsnorm(x, w, eps=_EPS),),
        "add_rms": lambda x, r, w: tuple(rmsnorm(x, w, residual=r, eps=_EPS, prenorm=True)),
    }
    return providers.get(case.operator)
