"""`foldnorm compare`: checks and times a file's `ModelNew`, or its patched `Model`, against it."""

import argparse
import copy
import importlib.machinery
import importlib.util
import numbers
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from foldnorm import _binding, timing
from foldnorm._patching import patch
from foldnorm.errors import UsageError

_NEEDED = ("Model", "get_inputs", "get_init_inputs")
_TOLERANCES = {"rtol": 1e-3, "atol": 1e-8}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help=f"a Python file with {', '.join(_NEEDED)} and perhaps ModelNew",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    for name, default in _TOLERANCES.items():
        parser.add_argument(
            f"--{name}",
            type=float,
            help=f"of torch.allclose (default: the file's {name.upper()}, or else {default})",
        )
    parser.add_argument(
        "--seed", type=int, default=0, help="for parameters and inputs (default: %(default)s)"
    )


def run(options: argparse.Namespace) -> int:
    device = timing.choose_device(options.device)
    for name in _TOLERANCES:
        if getattr(options, name) is not None:
            _checked_tolerance(f"--{name}", getattr(options, name))
    _binding.load()
    print(f"On {timing.describe_device(device)}:", flush=True)
    status = 0
    for path in options.files:
        try:
            with _imported(path) as module, torch.no_grad():
                status = max(status, 0 if _compare(path, module, device, options) else 1)
        except UsageError as error:
            print(f"foldnorm: {path}: {error}", file=sys.stderr)
            status = 2
        except Exception:  # the file's own code; the other files still get their turn
            print(f"foldnorm: {path} failed:\n{traceback.format_exc()}", file=sys.stderr)
            status = 2
    return status


def _checked_tolerance(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise UsageError(f"{name} is {value!r}, but must be 0 or more")
    return float(value)


def _tolerance(name: str, module: ModuleType, options: argparse.Namespace) -> float:
    given: float | None = getattr(options, name)
    if given is not None:
        return given
    return _checked_tolerance(name.upper(), getattr(module, name.upper(), _TOLERANCES[name]))


@contextmanager
def _imported(path: Path) -> Iterator[ModuleType]:
    if not path.is_file():
        raise UsageError(
            "this is a folder; name the files in it" if path.is_dir() else "no such file"
        )
    loader = importlib.machinery.SourceFileLoader("_foldnorm_compared", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    folder = str(path.absolute().parent)
    sys.path.insert(0, folder)  # as for a script, the file may import its neighbours
    try:
        exec(loader.source_to_code(path.read_bytes(), str(path)), module.__dict__)
        if missing := [name for name in _NEEDED if not hasattr(module, name)]:
            raise UsageError(f"it does not define {', '.join(missing)}")
        yield module
    finally:
        sys.path.remove(folder)
        del sys.modules[loader.name]


def _copied(inputs: Any, device: torch.device) -> Any:
    """Each call gets its own inputs, since a model may work in place."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), inputs)


def _make_model(
    make: Any, module: ModuleType, inputs: Any, device: torch.device, seed: int
) -> torch.nn.Module:
    torch.manual_seed(seed)
    model: torch.nn.Module = make(*module.get_init_inputs()).to(device)
    model(*_copied(inputs, device))  # makes any parameters that wait for a first input
    return model.to(device)


def _share_parameters(reference: torch.nn.Module, ours: torch.nn.Module) -> None:
    """By name, or in order if the two models name theirs differently."""
    theirs, own = reference.state_dict(), ours.state_dict()
    names = list(theirs if theirs.keys() == own.keys() else own)
    their_shapes = [tuple(tensor.shape) for tensor in theirs.values()]
    own_shapes = [tuple(own[name].shape) for name in names]
    if their_shapes != own_shapes:
        raise UsageError(
            "the models cannot have the same parameters: Model has "
            f"{dict(zip(theirs, their_shapes, strict=True))}, and ModelNew has "
            f"{dict(zip(names, own_shapes, strict=True))}"
        )
    ours.load_state_dict(copy.deepcopy(dict(zip(names, theirs.values(), strict=True))))


def _judge(expected: Any, found: Any, rtol: float, atol: float) -> tuple[bool, str]:
    theirs, own = (
        [torch.as_tensor(leaf) for leaf in tree_leaves(tree) if leaf is not None]
        for tree in (expected, found)
    )
    if not theirs:
        raise UsageError("Model returns nothing to compare")
    their_forms, own_forms = (
        [(tuple(t.shape), t.dtype) for t in tensors] for tensors in (theirs, own)
    )
    if their_forms != own_forms:
        return False, f"Model returns {their_forms}, but ModelNew returns {own_forms}"
    pairs = [(a, b.to(a.device)) for a, b in zip(theirs, own, strict=True)]
    matches = all(torch.allclose(a, b, rtol=rtol, atol=atol) for a, b in pairs)
    wanted, got = (torch.cat([t.double().flatten().cpu() for t in side]) for side in (theirs, own))
    error = torch.where(wanted == got, 0.0, wanted - got).abs()
    largest = error.max().item() if error.numel() else 0.0
    relative = (error.norm() / wanted.norm()).item() if largest != 0 else 0.0
    return matches, f"largest error {largest:.1e}, relative error {relative:.1e}"


def _report_times(label: str, theirs: float, own: float) -> None:
    print(
        f"  {label:<12} PyTorch {theirs:9.1f} µs   foldnorm {own:9.1f} µs"
        f"   speed-up {theirs / own:5.1f}x",
        flush=True,
    )


def _compare(
    path: Path, module: ModuleType, device: torch.device, options: argparse.Namespace
) -> bool:
    rtol, atol = (_tolerance(name, module, options) for name in _TOLERANCES)
    torch.manual_seed(options.seed)
    inputs = module.get_inputs()
    models = [
        _make_model(make, module, inputs, device, options.seed)
        for make in (module.Model, getattr(module, "ModelNew", module.Model))
    ]
    _share_parameters(*models)
    if not hasattr(module, "ModelNew"):
        report = patch(models[1])
        if not report.patched:
            raise UsageError(
                f"it does not define ModelNew, and Model has no norm to patch\n{report}"
            )
        print(f"{path}: {report}", flush=True)
    outputs = []
    for model in models:
        torch.manual_seed(options.seed)  # the same dropout in both
        outputs.append(model(*_copied(inputs, device)))
    matches, errors = _judge(outputs[0], outputs[1], rtol, atol)
    if [rtol, atol] != list(_TOLERANCES.values()):
        errors += f"; rtol {rtol:g}, atol {atol:g}"
    print(f"{path}: {'match' if matches else 'MISMATCH'} ({errors})", flush=True)

    timing.warm_up(device)
    calls = [partial(model, *_copied(inputs, device)) for model in models]
    _report_times("wall time", *timing.wall_microseconds(calls, device))
    if device.type == "cuda":
        _report_device_times(models, inputs, device)
    return matches


def _report_device_times(models: list[torch.nn.Module], inputs: Any, device: torch.device) -> None:
    size = sum(leaf.nbytes for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))
    try:
        # A model that waits for the GPU cannot be captured, and a failed capture is hard to undo.
        first = [_copied(inputs, device) for _ in models]
        with _refusing_synchronization():
            for model, own in zip(models, first, strict=True):
                model(*own)
        sets = [_copied(inputs, device) for _ in range(timing.sets_to_outgrow_cache(size))]
        timer = timing.GraphTimer()
        times = [timer.microseconds([partial(model, *own) for own in sets]) for model in models]
    except RuntimeError as error:
        print(f"  device time  not measured: {str(error).splitlines()[0]}")
    else:
        _report_times("device time", *times)


@contextmanager
def _refusing_synchronization() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
