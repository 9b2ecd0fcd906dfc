"""The command's options, and its loop over the files."""

import argparse
import sys
from functools import partial
from pathlib import Path

from foldnorm import _binding
from foldnorm.cli import timing
from foldnorm.cli.compare import comparison, files, isolation
from foldnorm.cli.compare.settings import Settings, checked_tolerance
from foldnorm.cli.errors import UsageError

_DEFAULT_TIMEOUT = 1800  # seconds; a file may first compile its kernels for many minutes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help=f"a Python file with {', '.join(files.NEEDED)} and perhaps ModelNew; "
        "or, after such a file, one with only ModelNew",
    )
    parser.add_argument(
        "--reference",
        type=Path,
        metavar="FILE",
        help="judge every file's ModelNew against this file's Model and inputs",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--rtol",
        type=float,
        help="relative tolerance (default: the reference's RTOL, or else by dtype)",
    )
    parser.add_argument(
        "--atol",
        type=float,
        help="absolute tolerance, which makes the test torch.allclose "
        "(default: the reference's ATOL, or else one that scales with the output)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="for parameters and inputs (default: %(default)s)"
    )
    for flag, meaning in (
        ("--eval", "put both models in evaluation mode"),
        ("--forward-only", "do not judge gradients"),
        ("--keep-parameters", "use Model's initial parameters instead of random ones"),
        ("--pair-in-order", "pair parameters that names cannot tell apart in declaration order"),
    ):
        parser.add_argument(flag, action="store_true", help=meaning)
    parser.add_argument(
        "--timeout",
        type=float,
        default=_DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="for each comparison, or inf (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> int:
    device = timing.find_device(options.device)
    if not options.timeout > 0:
        raise UsageError(f"--timeout is {options.timeout:g}, but must be more than 0")
    settings = Settings(
        device=str(device),
        seed=options.seed,
        rtol=checked_tolerance("--rtol", options.rtol),
        atol=checked_tolerance("--atol", options.atol),
        eval=options.eval,
        forward_only=options.forward_only,
        keep_parameters=options.keep_parameters,
        pair_in_order=options.pair_in_order,
    )
    _binding.load()  # a first compilation does not count against a file's time
    say = partial(print, flush=True)
    say(f"On {timing.describe_device(device)}:")
    status = 0
    for job in files.jobs(options.files, options.reference):
        work = partial(comparison.compare, job, settings)
        try:
            status = max(status, 0 if isolation.run(work, say, options.timeout) else 1)
        except UsageError as error:  # the other files still get their turn
            print(f"foldnorm: {job}: {error}", file=sys.stderr, flush=True)
            status = 2
    return status
