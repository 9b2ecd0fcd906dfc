"""Times whole training steps on the GPU: eager and compiled, with and without `foldnorm.patch`.

Needs timm and transformers. Each variant has a process of its own. They compile side by side, and
then take turns on the card.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from threading import BrokenBarrierError
from typing import Any

import torch
from torch import Tensor

import foldnorm
from foldnorm.cli.bench.report import markdown

MODELS = ("gpt2", "vit_base_patch16_224", "resnetv2_50d_gn", "resnetv2_50d_evos")
TEXT_BATCH = (8, 1024)
IMAGE_BATCH = (64, 3, 224, 224)
ROUNDS = 5


def _model_and_loss(name: str) -> tuple[torch.nn.Module, Callable[[Any], Tensor]]:
    if name == "gpt2":
        import transformers

        config = transformers.GPT2Config(use_cache=False)
        tokens = torch.randint(config.vocab_size, TEXT_BATCH, device="cuda")
        text_model: torch.nn.Module = transformers.GPT2LMHeadModel(config)
        return text_model.cuda(), lambda model: model(tokens, labels=tokens).loss

    import timm

    images = torch.randn(IMAGE_BATCH, device="cuda").contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, IMAGE_BATCH[:1], device="cuda")
    image_model: Any = timm.create_model(name)
    return (
        image_model.to("cuda", memory_format=torch.channels_last),
        lambda model: torch.nn.functional.cross_entropy(model(images), labels),
    )


def _measure(
    name: str, compiles: bool, patches: bool, turn: Any, ready: Any
) -> tuple[float, float]:
    """Milliseconds for a step, and the peak of allocated GiB."""
    try:
        torch.manual_seed(0)
        model, loss_of = _model_and_loss(name)
        if patches:
            report = foldnorm.patch(model)
            assert report.patched, report
            assert not report.skipped, report
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        runnable = torch.compile(model) if compiles else model

        def steps(count: int) -> float:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = loss_of(runnable)
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                optimizer.zero_grad()
            torch.cuda.synchronize()
            return (time.perf_counter() - start) / count * 1e3

        if compiles:
            steps(1)
            torch.cuda.empty_cache()
        ready.wait()
        # In rounds, so that a change in the host's load falls on all variants alike.
        times = []
        for _ in range(ROUNDS):
            with turn:
                steps(2)
                torch.cuda.reset_peak_memory_stats()
                times.append(steps(5))
                peak = torch.cuda.max_memory_allocated() / 2**30
                torch.cuda.empty_cache()
            ready.wait()
    except BaseException:
        ready.abort()  # or the others would wait for ever
        raise
    return statistics.median(times), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="gpt2, or a name of timm's")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    modes = (False,) if options.eager else (False, True)
    variants = list(product(options.models, modes, (False, True)))
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(variants), context) as pool:
        turn, ready = manager.Lock(), manager.Barrier(len(variants))
        futures = {(n, c, p): pool.submit(_measure, n, c, p, turn, ready) for n, c, p in variants}
        for error in filter(None, (future.exception() for future in futures.values())):
            if not isinstance(error, BrokenBarrierError):  # which follows from another's error
                raise error
    rows = [["model", "mode", "ms", "patched", "speed-up", "peak GiB", "patched", "change"]]
    for name, compiles in product(options.models, modes):
        (time_0, peak_0), (time_1, peak_1) = (
            futures[name, compiles, patches].result() for patches in (False, True)
        )
        times = f"{time_0:.1f}", f"{time_1:.1f}", f"{time_0 / time_1:.2f}"
        peaks = f"{peak_0:.2f}", f"{peak_1:.2f}", f"{peak_1 / peak_0 - 1:+.0%}"
        rows.append([name, "compiled" if compiles else "eager", *times, *peaks])
    print(markdown(rows))
    print(f"On {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
