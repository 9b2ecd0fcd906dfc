"""`foldnorm index`, `cluster`, `pick` and `split`: the commands that work on one library."""

import argparse
from pathlib import Path

import torch

from foldnorm import fingerprints
from foldnorm.cli import chemistry, timing, writing
from foldnorm.cli.errors import UsageError
from foldnorm.fingerprints._library import check_destination

_PART_NAMES = {2: ["train", "test"], 3: ["train", "valid", "test"]}


def add_index_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=chemistry.FILE_HELP)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="the library to write; FPS if named *.fps"
    )
    parser.add_argument("--force", action="store_true", help="replace it if it exists")
    chemistry.add_input_arguments(parser)


@chemistry.in_one_line
def index(options: argparse.Namespace) -> int:
    check_destination(options.output)
    writing.check_file(options.output, options.force)
    library = chemistry.read(options.file, options)
    writing.check_file(options.output, options.force)  # one may have appeared meanwhile
    try:
        library.save(options.output)
    except OSError as error:
        raise UsageError(f"cannot write {options.output}: {error.strerror or error}") from error
    return 0


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=chemistry.FILE_HELP)
    parser.add_argument(
        "--threshold",
        type=float,
        required=True,
        metavar="T",
        help="the least Tanimoto of neighbours",
    )
    chemistry.add_shared_arguments(parser)


@chemistry.in_one_line
def cluster(options: argparse.Namespace) -> int:
    chemistry.check_threshold(options.threshold)
    library, packed = chemistry.read_on_device(options, timing.choose_device(options.device))
    labels, centres = fingerprints.butina(packed, options.threshold, progress=True)
    ids = chemistry.as_text(library.ids, options)
    chemistry.print_columns(ids, labels.tolist(), [ids[each] for each in centres[labels].tolist()])
    return 0


def add_pick_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=chemistry.FILE_HELP)
    parser.add_argument("--count", type=int, required=True, metavar="N", help="how many to pick")
    parser.add_argument(
        "--first", type=int, default=0, metavar="I", help="the index of the first pick (default: 0)"
    )
    chemistry.add_shared_arguments(parser)


@chemistry.in_one_line
def pick(options: argparse.Namespace) -> int:
    library, packed = chemistry.read_on_device(options, timing.choose_device(options.device))
    picks = fingerprints.max_min(packed, options.count, first=options.first, progress=True)
    chemistry.print_columns(chemistry.as_text(library.ids_at(picks), options))
    return 0


def add_split_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_arguments(parser)
    parser.add_argument(
        "--fractions",
        type=fractions,
        default=[0.8, 0.1, 0.1],
        metavar="F,F,...",
        help="the parts' shares (default: 0.8,0.1,0.1)",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the draw (default: 0)")
    parser.add_argument(
        "--tolerance", type=float, default=0.02, help="how far a share may be off (default: 0.02)"
    )


def fractions(text: str) -> list[float]:
    """argparse names this function when it refuses a value."""
    return [float(each) for each in text.split(",")]


@chemistry.in_one_line
def split(options: argparse.Namespace) -> int:
    chemistry.check_threshold(options.threshold)
    library, packed = chemistry.read_on_device(options, timing.choose_device(options.device))
    draw = {"seed": options.seed, "tolerance": options.tolerance}
    parts = fingerprints.split(packed, options.threshold, options.fractions, **draw, progress=True)
    part_of = torch.empty(len(library), dtype=torch.int64)
    for number, indices in enumerate(parts):
        part_of[indices.cpu()] = number
    names = _PART_NAMES.get(len(parts), range(len(parts)))
    ids = chemistry.as_text(library.ids, options)
    chemistry.print_columns(ids, [names[each] for each in part_of.tolist()])
    return 0
