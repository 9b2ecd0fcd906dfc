"""Times each norm with its neighbours on the GPU: the plain formula eagerly, under torch.compile
and under `fuse`, beside Liger-Kernel and flash-linear-attention if they are installed."""

import argparse
import importlib
import importlib.util
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import foldnorm
from foldnorm.cli import timing
from foldnorm.cli.bench.measure import MODES, floor_microseconds

Formula = Callable[..., Any]
EPS = 1e-6


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    is_channels_last: bool = False
    is_trained: bool = True

    def draw(self) -> Tensor:
        values = torch.randn(self.shape, dtype=self.dtype, device="cuda")
        if self.is_channels_last:
            values = values.movedim(1, -1).contiguous().movedim(-1, 1)
        return values.requires_grad_(self.is_trained)


@dataclass(frozen=True)
class Case:
    formula: Formula
    operands: tuple[Operand, ...]
    traffic: tuple[int, int] = (2, 3)  # forward and backward, in sizes of the first operand
    peers: dict[str, Formula] = field(default_factory=dict)  # by their packages


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def modulate_rms(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return _rms(x, weight) * (1 + scale) + shift


def gate_modulate(x: Tensor, stream: Tensor, gate: Tensor, *sides: Tensor) -> tuple[Tensor, Tensor]:
    stream = stream + gate * x
    return modulate(stream, *sides), stream


def gate_after(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return _rms(x, weight) * functional.silu(gate)


def gate_before(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return _rms(x * functional.silu(gate), weight)


def rotary(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = _rms(x, weight)
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


def autocast_block(x: Tensor, stream: Tensor, *affine: Tensor) -> tuple[Tensor, Tensor]:
    stream = stream + x
    return functional.layer_norm(stream, x.shape[-1:], *affine).to(x.dtype), stream  # type: ignore[arg-type]


def instance(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.leaky_relu(functional.instance_norm(x, weight=weight, bias=bias))


def batch(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None = None) -> Tensor:
    y = functional.batch_norm(x, None, None, weight, bias, training=True)
    return (y if shortcut is None else y + shortcut).relu()


def time_embedding(x: Tensor, weight: Tensor, bias: Tensor, embedding: Tensor) -> Tensor:
    return functional.silu(functional.group_norm(x + embedding, 32, weight, bias))


def video_rms(x: Tensor, weight: Tensor) -> Tensor:
    return functional.silu(functional.normalize(x) * x.shape[1] ** 0.5 * weight)


def _rms(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, EPS)


def _liger_modulate(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor) -> Any:
    liger = importlib.import_module("liger_kernel.transformers.functional")
    return liger.liger_modulated_rms_norm(x, weight, scale[:, 0], shift[:, 0], EPS, in_place=False)


def _fla_gate_after(x: Tensor, gate: Tensor, weight: Tensor) -> Any:
    fla = importlib.import_module("fla.modules.norm.fused_norm_gate")
    return fla.rms_norm_gated(x, gate, weight, None, eps=EPS)


def _fla_gate_before(x: Tensor, gate: Tensor, weight: Tensor) -> Any:
    fla = importlib.import_module("fla.modules.norm.layernorm_gated")
    return fla.rmsnorm_fn(x, weight, None, gate, EPS, norm_before_gate=False)


def _tokens(formula: Formula, shape: tuple[int, int, int]) -> Case:
    rows, side = Operand(shape), Operand((shape[0], 1, shape[2]))
    if formula is gate_modulate:
        return Case(formula, (rows, rows, side, side, side), (4, 6))
    if formula is modulate_rms:
        operands = (rows, Operand(shape[2:]), side, side)
        return Case(formula, operands, peers={"liger_kernel": _liger_modulate})
    return Case(formula, (rows, side, side))


def _gated(formula: Formula, shape: tuple[int, int], peer: Formula) -> Case:
    return Case(
        formula, (Operand(shape), Operand(shape), Operand(shape[1:])), (3, 5), {"fla": peer}
    )


def _images(formula: Formula, shape: tuple[int, ...], last: bool, adds: bool = False) -> Case:
    images = Operand(shape, torch.bfloat16 if formula is batch else torch.float16, last)
    if formula is time_embedding:
        parameter, embedding = (Operand(s, images.dtype) for s in (shape[1:2], (*shape[:2], 1, 1)))
        return Case(formula, (images, parameter, parameter, embedding))
    parameter = Operand(shape[1:2], torch.float32)
    return Case(formula, (images, parameter, parameter, *[images] * adds), (2 + adds, 3 + adds))


_TABLE = Operand((4096, 1, 128), is_trained=False)
_STREAM = [Operand(shape, torch.float32) for shape in ((12608, 768), (768,), (768,))]
CASES = [
    *(
        _tokens(f, s)
        for f in (modulate, gate_modulate)
        for s in ((1, 4608, 3072), (128, 256, 1152))
    ),
    _tokens(modulate_rms, (128, 256, 1152)),
    _gated(gate_after, (524288, 128), _fla_gate_after),
    _gated(gate_before, (16384, 4096), _fla_gate_before),
    Case(rotary, (Operand((4, 4096, 32, 128)), Operand((128,)), _TABLE, _TABLE)),
    Case(autocast_block, (Operand((12608, 768)), *_STREAM), (6, 8)),
    *(_images(instance, (2, 32, 128, 128, 128), last) for last in (False, True)),
    _images(instance, (2, 128, 32, 32, 32), last=False),
    *(_images(batch, shape, last=True) for shape in ((256, 64, 56, 56), (256, 256, 14, 14))),
    _images(batch, (256, 256, 56, 56), last=True, adds=True),
    *(_images(time_embedding, (8, 320, 64, 64), last) for last in (False, True)),
    Case(video_rms, (Operand((1, 96, 4, 480, 832)), Operand((96, 1, 1, 1)))),
]
_providers: dict[str, Formula] = {}  # of one case, in each process


def _name(case: Case) -> str:
    first = case.operands[0]
    words = [case.formula.__name__, "x".join(map(str, first.shape))]
    words += ["nhwc"] * first.is_channels_last
    return " ".join(words + ["residual"] * (case.formula is batch and len(case.operands) > 3))


def _step(provider: Formula, inputs: list[Tensor], gradients: list[Tensor] | None) -> list[Tensor]:
    """The outputs, and with `gradients` also those of the inputs."""
    with torch.set_grad_enabled(gradients is not None):
        found = provider(*inputs)
    outputs = list(found) if isinstance(found, tuple) else [found]
    if gradients is None:
        return outputs
    trained = [each for each in inputs if each.requires_grad]
    return [*map(Tensor.detach, outputs), *torch.autograd.grad(outputs, trained, gradients)]


def _draw(case: Case, provider: Formula) -> tuple[list[Tensor], list[Tensor]]:
    inputs = [each.draw() for each in case.operands]
    return inputs, [*map(torch.randn_like, _step(provider, inputs, None))]


def _prepare(index: int) -> None:
    case = CASES[index]
    _providers["foldnorm"] = foldnorm.fuse(case.formula)
    _providers["eager"] = case.formula
    _providers["compile"] = torch.compile(case.formula, dynamic=False)
    _providers.update({n: f for n, f in case.peers.items() if importlib.util.find_spec(n)})
    inputs, gradients = _draw(case, case.formula)
    expected = _step(case.formula, inputs, gradients)
    for name, provider in _providers.items():
        for ours, theirs in zip(_step(provider, inputs, gradients), expected, strict=True):
            error = (ours.float() - theirs).norm() / theirs.float().norm()
            if not error < 0.1:  # eager's own sums in 16 bits are some percent off
                raise ArithmeticError(f"{_name(case)}: {name} has a relative error of {error:.1e}")
        _step(provider, *_draw(case, provider))
    torch.cuda.empty_cache()


def _measure(index: int) -> str:
    case, timer = CASES[index], timing.GraphTimer(replays=7)
    # The driver clears what the last process freed, which would slow the floor by up to a sixth.
    timing.warm_up(torch.device("cuda"))
    size = case.operands[0].draw().nbytes
    count = timing.sets_to_outgrow_cache(size)
    forward, backward = (
        floor_microseconds(timer, n * size, count, False, True) for n in case.traffic
    )
    cells = []
    for mode, floor in zip(MODES, (forward, forward + backward), strict=True):
        cells.append(f"| {mode}: floor {floor:.1f} µs")
        for name, provider in _providers.items():
            sets = [_draw(case, provider) for _ in range(count)]
            calls = [partial(_step, provider, x, g if mode == "train" else None) for x, g in sets]
            cells.append(f"{name} {timer.microseconds(calls) / floor:.2f}")
    return " ".join([_name(case), *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starts", nargs="*", default=[""], help="of the names of the cases to run")
    starts, spawn = tuple(parser.parse_args().starts), multiprocessing.get_context("spawn")
    chosen = [index for index, case in enumerate(CASES) if _name(case).startswith(starts)]
    workers = {index: ProcessPoolExecutor(1, spawn) for index in chosen}
    for prepared in [worker.submit(_prepare, index) for index, worker in workers.items()]:
        prepared.result()
    print(f"On {torch.cuda.get_device_name()}, as multiples of the floor:")
    for index, worker in workers.items():
        print(worker.submit(_measure, index).result(), flush=True)
        worker.shutdown()


if __name__ == "__main__":
    main()
