"""The `foldnorm` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

import foldnorm
from foldnorm import _binding, _build
from foldnorm.cli import compare, libraries, search, writing
from foldnorm.cli.bench import command as bench
from foldnorm.cli.errors import OutputLost, UsageError


def _build_command(_: argparse.Namespace) -> int:
    _binding.load()
    print(f"The binding is ready: {_build.binding_path()}")
    return 0


def _info_command(_: argparse.Namespace) -> int:
    try:
        cuda_version, architectures, instruction_set, why_no_cuda = _binding.load().build_info()
    except ValueError as error:
        raise UsageError(str(error).removeprefix("foldnorm: ")) from error
    facts = {
        "foldnorm": foldnorm.__version__,
        "PyTorch": torch.__version__,
        "core": str(_build.native_folder() / _build.CORE_NAME),
        "binding": str(_build.binding_path()),
        "CUDA kernels": f"CUDA {cuda_version}, architectures {architectures}"
        if cuda_version
        else f"none: this build is CPU-only, as {why_no_cuda}",
        "CPU tensors": f"{instruction_set} kernels on {torch.get_num_threads()} threads",
    }
    for index in range(torch.cuda.device_count()):
        facts[f"cuda:{index} tensors"] = _path_on_card(index)
    if torch.cuda.device_count() == 0:
        facts["CUDA tensors"] = "PyTorch sees no GPU, so only the CPU path can run"
    for name, fact in facts.items():
        print(f"{name:<15} {fact}")
    return 0


def _path_on_card(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    card = f"{torch.cuda.get_device_name(index)} (sm_{major}{minor})"
    try:
        foldnorm.layer_norm(torch.ones(1, 8, device=f"cuda:{index}"), 8)
    except RuntimeError as error:
        return f"an error on {card}: {error}"
    return f"CUDA kernels on {card}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="foldnorm", description=foldnorm.__doc__)
    parser.add_argument("--version", action="version", version=foldnorm.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, run, add_arguments in (
        (
            "compare",
            "check and time a file's ModelNew, or its Model after fuse(), against its Model",
            compare.run,
            compare.add_arguments,
        ),
        (
            "bench",
            "time the operators against the memory floor and their peers",
            bench.run,
            bench.add_arguments,
        ),
        ("index", "save molecules as a library", libraries.index, libraries.add_index_arguments),
        ("search", "find each query's nearest molecules", search.run, search.add_arguments),
        ("cluster", "find Butina's clusters", libraries.cluster, libraries.add_cluster_arguments),
        ("pick", "pick a diverse subset by MaxMin", libraries.pick, libraries.add_pick_arguments),
        ("split", "split a data set without leaks", libraries.split, libraries.add_split_arguments),
        ("info", "say what was built and which path will run", _info_command, None),
        ("build", "compile the PyTorch binding now instead of on first use", _build_command, None),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run, parser=command)
        if add_arguments:
            add_arguments(command)
    return parser


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    words = list(sys.argv[1:] if arguments is None else arguments)
    options, left = _parser().parse_known_args(words)
    if left:  # perhaps a file after an option, which only a command's own parser can take
        options = options.parser.parse_intermixed_args(words[1:])
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 for a wrong result, and 2 if the work could not be done."""
    try:
        with writing.checked_stderr():
            return _run(arguments)
    except OutputLost:  # and there is nowhere left to say so
        return 2


def _run(arguments: Sequence[str] | None) -> int:
    try:
        with writing.checked_stdout():
            options = _parse(arguments)
            status: int = options.run(options)
    except (UsageError, OutputLost, OSError, _build.BuildError) as error:
        print(f"foldnorm: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("foldnorm: interrupted", file=sys.stderr)
        return 130
    return status
