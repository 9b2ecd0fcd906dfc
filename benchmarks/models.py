"""Times whole models on the GPU, with and without foldnorm. It needs timm, transformers, diffusers
and MONAI."""

import argparse
import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

import foldnorm

BFLOAT16 = torch.bfloat16
NEW_TOKENS = 32
ROUNDS = 5


@dataclass
class Workload:
    model: Any
    call: Callable[[Any], Tensor]  # gives the loss, if the model is in training
    autocast: torch.dtype | None = None
    first_call: Callable[[Any], Tensor] | None = None  # at another size


def _classifier(name: str, batch: int, last: bool = True, **options: Any) -> Workload:
    layout = torch.channels_last if last else torch.contiguous_format
    model = importlib.import_module("timm").create_model(name, **options).to(memory_format=layout)
    images = torch.randn(batch, 3, 224, 224).contiguous(memory_format=layout)
    labels = torch.randint(1000, (batch,))
    return Workload(model, lambda m: torch.nn.functional.cross_entropy(m(images), labels), BFLOAT16)


def _nnunet() -> Workload:
    nets = importlib.import_module("monai.networks.nets")
    model = nets.DynUNet(3, 1, 14, [3] * 6, [1] + [2] * 5, [2] * 5)
    scans = torch.randn(2, 1, 128, 128, 128)
    return Workload(
        model.to(memory_format=torch.channels_last_3d), lambda m: m(scans).mean(), torch.float16
    )


def _image_decoder(layout: torch.memory_format) -> Workload:
    model = importlib.import_module("diffusers").AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    )
    latents = torch.randn(1, 4, 128, 128).to(BFLOAT16, memory_format=layout)
    return Workload(model.decoder.to(BFLOAT16, memory_format=layout).eval(), lambda m: m(latents))


def _dit() -> Workload:
    model = importlib.import_module("diffusers").DiTTransformer2DModel(num_layers=4)
    latents, numbers = torch.randn(128, 4, 32, 32), torch.randint(1000, (128,))
    return Workload(
        model, lambda m: m(latents, numbers, numbers).sample.float().square().mean(), BFLOAT16
    )


def _flux() -> Workload:
    make = importlib.import_module("diffusers").FluxTransformer2DModel
    shapes = {"hidden_states": (1, 4096, 64), "encoder_hidden_states": (1, 512, 4096)}
    inputs = {name: torch.randn(shape, dtype=BFLOAT16) for name, shape in shapes.items()}
    inputs |= {"pooled_projections": torch.randn(1, 768, dtype=BFLOAT16)}
    inputs |= {"timestep": torch.randn(1, dtype=BFLOAT16)}
    inputs |= {"img_ids": torch.randn(4096, 3), "txt_ids": torch.randn(512, 3)}
    model = make(num_layers=2, num_single_layers=4).to(BFLOAT16).eval()
    return Workload(model, lambda m: m(**inputs).sample)


def _qwen3(kind: str, **options: Any) -> Any:
    transformers = importlib.import_module("transformers")
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    config = transformers.Qwen3Config(hidden_size=1024, intermediate_size=3072, **heads, **options)
    return getattr(transformers, kind)(config).to(BFLOAT16)


def _language_loss(*shape: int, **options: Any) -> Callable[[Any], Tensor]:
    tokens = torch.randint(1000, shape)
    return lambda m: m(tokens, use_cache=False, **options).last_hidden_state.mean()


def _short_qwen3() -> Workload:
    # Without this a traced model builds a mask, and takes a slower attention kernel.
    loss = _language_loss(8, 2048, attention_mask={"full_attention": None})
    return Workload(_qwen3("Qwen3Model", num_hidden_layers=6), loss)


def _deep_qwen3() -> Workload:
    model = _qwen3("Qwen3Model", num_hidden_layers=28, vocab_size=32000)
    return Workload(model, _language_loss(1, 4096), first_call=_language_loss(1, 3072))


def _decoding() -> Workload:
    def generating(length: int) -> Callable[[Any], Tensor]:
        prompt, counts = torch.randint(1000, (1, length)), ("min_new_tokens", "max_new_tokens")
        return lambda m: m.generate(prompt, do_sample=False, **dict.fromkeys(counts, NEW_TOKENS))

    model = _qwen3("Qwen3ForCausalLM", num_hidden_layers=28, vocab_size=32000).eval()
    return Workload(model, generating(33), first_call=generating(20))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "vit": partial(_classifier, "vit_base_patch16_224", 128, last=False, depth=6),
    "convnext": partial(_classifier, "convnext_tiny", 128),
    "evos": partial(_classifier, "resnetv2_50d_evos", 128),
    "resnet50": partial(_classifier, "resnet50", 256),
    "nnunet": _nnunet,
    "sd_vae": partial(_image_decoder, torch.channels_last),
    "sd_vae_nchw": partial(_image_decoder, torch.contiguous_format),
    "dit": _dit,
    "flux": _flux,
    "qwen3": _short_qwen3,
    "qwen3_deep": _deep_qwen3,
    "qwen3_decoding": _decoding,
}


def _patched(model: Any) -> Any:
    foldnorm.patch(model)
    return model


EAGER_MODES: dict[str, Callable[[Any], Any]] = {
    "eager": lambda m: m,
    "patch": _patched,
    "fuse": foldnorm.fuse,
}
MODES: dict[str, Callable[[Any], Any]] = {
    **EAGER_MODES,
    "compile": torch.compile,
    "patch+compile": lambda model: torch.compile(_patched(model)),
    "backend": partial(torch.compile, backend="foldnorm"),
}
_workload: Workload  # one in each process


def _prepare(name: str, mode: str) -> None:
    global _workload
    torch.manual_seed(0)
    with torch.device("cuda"):
        _workload = WORKLOADS[name]()
    _workload.model = MODES[mode](_workload.model)


def _seconds(call: Callable[[Any], Tensor], steps: int = 1) -> float:
    model, dtype = _workload.model, _workload.autocast
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        with (
            torch.autocast("cuda", dtype, dtype is not None),
            torch.set_grad_enabled(model.training),
        ):
            result = call(model)
        if model.training:
            torch.autograd.backward(result)
            model.zero_grad()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def _warm_up() -> list[float]:
    """The seconds of the first call at each size."""
    times = [_seconds(call) for call in (_workload.first_call, _workload.call) if call]
    torch.cuda.empty_cache()
    return times


def _measure() -> tuple[float, float]:
    """A step's ms in one turn, and its peak in GiB."""
    steps = 1 if _seconds(_workload.call) > 0.3 else 3
    torch.cuda.reset_peak_memory_stats()
    seconds = _seconds(_workload.call, steps)
    peak = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.empty_cache()
    return 1e3 * seconds, peak


def _kernels() -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds(_workload.call)
    torch.cuda.empty_cache()
    events = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    return tabulate(
        [(e.device_time_total / 1e3, e.count, e.key[:140]) for e in events[:24]], floatfmt=".2f"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=WORKLOADS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(EAGER_MODES))
    parser.add_argument(
        "--profile", nargs="+", choices=MODES, default=[], help="list these modes' slowest kernels"
    )
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    jobs = {(n, m): ProcessPoolExecutor(1, spawn) for n in options.names for m in options.modes}
    for prepared in [worker.submit(_prepare, *job) for job, worker in jobs.items()]:
        prepared.result()
    # Compiling takes minutes, so it goes side by side. The others take turns, to fit in memory.
    turns = [[mode] for mode in EAGER_MODES] + [[mode for mode in MODES if mode not in EAGER_MODES]]
    first: dict[tuple[str, str], list[float]] = {}
    for modes in turns:
        started = {job: worker.submit(_warm_up) for job, worker in jobs.items() if job[1] in modes}
        first |= {job: each.result() for job, each in started.items()}
    print(f"On {torch.cuda.get_device_name()}: model, mode, ms, peak GiB, seconds of first calls")
    # A warm card lowers its clock by several percent, so no mode may always come last.
    rounds = [{job: w.submit(_measure).result() for job, w in jobs.items()} for _ in range(ROUNDS)]
    for job, worker in jobs.items():
        milliseconds, peak = map(statistics.median, zip(*(r[job] for r in rounds), strict=True))
        print(
            *job,
            f"{milliseconds:.2f} {peak:.2f}",
            *(f"{each:.1f}" for each in first[job]),
            flush=True,
        )
        if job[1] in options.profile:
            print(worker.submit(_kernels).result())


if __name__ == "__main__":
    main()
