"""What the chemistry commands share: their input files, their errors, and ids that stay text."""

import argparse
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch

from foldnorm.cli.errors import UsageError
from foldnorm.fingerprints import Library, ResultTooLargeError, SkippedWarning
from foldnorm.fingerprints._operands import operands

FILE_HELP = "SMILES, FPS or a saved library; - is standard input"
# What ends a row or a column for some reader, and a quote that would open a field.
_BREAKS_TABLE = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029]|^"')
# And what a spreadsheet takes for the start of a formula: = + - @, also in their wide forms.
_UNSAFE = re.compile(rf"{_BREAKS_TABLE.pattern}|^[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NO_MEMORY = re.compile(r"allocate memory|bad_alloc|out of memory", re.IGNORECASE)
# The advice in Python's messages, as the command line takes it.
_AS_OPTIONS = {
    "use .packed or allow_mixed_types=True": "add --allow-mixed-types",
    "With strict=False": "Without --strict",
    "with smiles_column=": "with --smiles-column",
    "with radius= and num_bits=": "with --radius and --num-bits",
}

Command = Callable[[argparse.Namespace], int]


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("SMILES files")
    group.add_argument("--radius", type=int, help="of the Morgan fingerprints (default: 2)")
    group.add_argument("--num-bits", type=int, metavar="N", help="their length (default: 2048)")
    group.add_argument("--smiles-column", metavar="NAME", help="the header of the SMILES")
    group.add_argument("--id-column", metavar="NAME", help="the header of the ids")
    group.add_argument("--workers", type=int, metavar="N", help="processes (default: one a core)")
    group.add_argument(
        "--strict", action="store_true", help="stop if a molecule does not parse (default: warn)"
    )


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--allow-mixed-types", action="store_true", help="go on although the #type lines differ"
    )
    parser.add_argument(
        "--allow-formulas",
        action="store_true",
        help="leave a leading =, +, - or @ in an id as it is, which a spreadsheet would run",
    )
    add_input_arguments(parser)


def in_one_line(command: Command) -> Command:
    """Makes bad input and a lack of memory end the command as other errors do."""

    @wraps(command)
    def run(options: argparse.Namespace) -> int:
        try:
            return command(options)
        except ResultTooLargeError as error:
            cause = str(error).removeprefix("foldnorm: ").partition(" Use ")[0]
            raise UsageError(f"{cause} Use a low -k, or a higher --threshold.") from error
        except (ValueError, ImportError) as error:
            message = str(error).removeprefix("foldnorm: ")
            for python, option in _AS_OPTIONS.items():
                message = message.replace(python, option)
            raise UsageError(message) from error

    return _in_memory("the work")(run)


@contextmanager
def _in_memory(what: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # PyTorch raises the second
        if not isinstance(error, MemoryError) and not _NO_MEMORY.search(str(error)):
            raise
        raise UsageError(f"{what} does not fit in memory") from error


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"--threshold is {threshold}, but must be from 0 to 1")


def read(path: str, options: argparse.Namespace, like: Library | None = None) -> Library:
    """SMILES are made as `like` was, unless the options say how."""
    kind = {name: getattr(options, name) for name in ("radius", "num_bits")}
    kind = {name: value for name, value in kind.items() if value is not None} or {"like": like}
    others = {
        name: getattr(options, name) for name in ("smiles_column", "id_column", "strict", "workers")
    }
    if path == "-" and sys.stdin is None:
        raise UsageError("cannot read standard input: it is closed")
    try:
        with _in_memory(path), warnings.catch_warnings(action="ignore", category=SkippedWarning):
            library = Library.open(sys.stdin.buffer if path == "-" else path, **kind, **others)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from error
    for each in library.skipped:
        _warn(f"left out {each}")
    if not library:
        _warn(f"{path} has no fingerprints")
    return library


def read_on_device(
    options: argparse.Namespace, device: torch.device
) -> tuple[Library, torch.Tensor]:
    library = read(options.file, options)
    packed, _ = operands(library, None, (options.file, ""), options.allow_mixed_types)
    return library, packed.to(device)


def _warn(message: str) -> None:
    print(f"foldnorm: warning: {message}", file=sys.stderr)


def as_text(ids: Iterable[str], options: argparse.Namespace) -> list[str]:
    unsafe = _BREAKS_TABLE if options.allow_formulas else _UNSAFE
    return list(map(partial(unsafe.sub, lambda found: f"\\u{ord(found[0]):04x}"), ids))


def print_columns(*columns: Sequence[Any]) -> None:
    """As TSV in UTF-8, whatever the locale."""
    line = "\t".join(["{}"] * len(columns)) + "\n"
    sys.stdout.buffer.writelines(map(str.encode, map(line.format, *columns)))
    sys.stdout.buffer.flush()
