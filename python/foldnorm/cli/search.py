"""`foldnorm search`: the nearest targets of each query, as TSV."""

import argparse
import time
from decimal import Decimal

import torch
from torch import Tensor

from foldnorm.cli import chemistry, timing
from foldnorm.cli.errors import UsageError
from foldnorm.fingerprints import Library, Tversky, _memory
from foldnorm.fingerprints._library import DEFAULT_K
from foldnorm.fingerprints._operands import operands
from foldnorm.fingerprints._progress import progress_bar
from foldnorm.fingerprints._scoring import Scoring, scoring_of
from foldnorm.fingerprints._search import Pairs, best_pairs

_STEP_SECONDS = 0.25  # between two batches of output
_STEP_ROWS = 1 << 18  # of output, whose sorting Ctrl-C cannot stop
_DECIMALS = 7  # of a float32 score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("queries", metavar="QUERIES", help=chemistry.FILE_HELP)
    parser.add_argument(
        "targets", nargs="?", metavar="TARGETS", help="the same (default: the other queries)"
    )
    parser.add_argument(
        "-k",
        type=int,
        help=f"at most this many for each query (default: {DEFAULT_K}, or all with a threshold)",
    )
    parser.add_argument("--threshold", type=float, metavar="T", help="only scores of T or more")
    parser.add_argument(
        "--metric", choices=("tanimoto", "dice", "tversky"), help="(default: tanimoto)"
    )
    parser.add_argument("--alpha", type=float, help="Tversky's weight of the query's own bits")
    parser.add_argument("--beta", type=float, help="and of the target's")
    parser.add_argument(
        "--include-misses", action="store_true", help="list a query with no hit, with empty cells"
    )
    chemistry.add_shared_arguments(parser)


@chemistry.in_one_line
def run(options: argparse.Namespace) -> int:
    if options.k is not None and options.k < 1:
        raise UsageError(f"-k is {options.k}, but must be 1 or more")
    chemistry.check_threshold(options.threshold)
    if options.queries == options.targets == "-":
        raise UsageError("standard input can be read only once")
    scoring = _scoring(options)
    device = timing.choose_device(options.device)
    targets = None if options.targets is None else chemistry.read(options.targets, options)
    queries = chemistry.read(options.queries, options, like=targets or None)
    operands(queries, targets, (options.queries, options.targets), options.allow_mixed_types)
    _print_hits(queries, queries if targets is None else targets, device, scoring, options)
    return 0


def _scoring(options: argparse.Namespace) -> Scoring:
    weights = [each for each in (options.alpha, options.beta) if each is not None]
    metric = options.metric or ("tversky" if weights else "tanimoto")
    if len(weights) != 2 * (metric == "tversky"):
        raise UsageError("--metric tversky needs both --alpha and --beta, and no other takes them")
    return scoring_of(Tversky(*weights) if weights else metric)


def _print_hits(
    queries: Library,
    targets: Library,
    device: torch.device,
    scoring: Scoring,
    options: argparse.Namespace,
) -> None:
    among_themselves, threshold = targets is queries, options.threshold
    stays = among_themselves or targets.packed.nbytes < _memory.free_bytes(device) / 2
    searched = targets.packed.to(device) if stays else targets.packed
    k = options.k or (DEFAULT_K if threshold is None else None)
    # So that a score at the threshold is not printed below it.
    decimals = max(_DECIMALS, -int(Decimal(str(threshold or 0)).as_tuple().exponent))
    first, step = 0, min(max(_STEP_ROWS // (k or len(targets) or 1), 1), 16)
    with progress_bar("searching", len(queries), True, " queries") as bar:
        while first < len(queries):
            started = time.perf_counter()
            some, among = operands(
                queries.packed[first : first + step].to(device), searched, ("a", "b")
            )
            own = first if among_themselves else -1
            found = Pairs(
                *(each.cpu() for each in best_pairs(some, among, k, threshold, scoring, own))
            )
            scores = found.scores.double().clamp(min=threshold or 0).tolist()
            cells = [
                chemistry.as_text(targets.ids_at(found.targets), options),
                [f"{each:.{decimals}f}" for each in scores],
            ]
            rows = (
                _add_misses(found.queries, len(some), cells)
                if options.include_misses
                else found.queries
            )
            bar.clear()
            chemistry.print_columns(
                chemistry.as_text(queries.ids_at(rows + first), options), *cells
            )
            bar.update(len(some))
            first += step
            if time.perf_counter() - started < _STEP_SECONDS and 2 * len(rows) < _STEP_ROWS:
                step *= 2


def _add_misses(rows: Tensor, queries: int, columns: list[list[str]]) -> Tensor:
    """Gives each query without a row one of empty cells. Returns all rows' queries."""
    missed = (rows.bincount(minlength=queries) == 0).nonzero()[:, 0]
    rows, order = torch.cat([rows, missed]).sort(stable=True)
    for column in columns:
        column += [""] * len(missed)
        column[:] = [column[index] for index in order.tolist()]
    return rows
