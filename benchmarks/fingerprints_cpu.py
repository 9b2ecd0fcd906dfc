"""Times the fingerprint searches on the CPU beside RDKit and FPSim2, and the FPS reader.

The molecules are pairs of the NCI compounds that come with RDKit, joined end to end.
"""

import argparse
import gzip
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from FPSim2 import FPSim2Engine
from FPSim2.io import create_db_file
from rdkit import Chem, DataStructs, RDConfig, rdBase
from tabulate import tabulate

from foldnorm import fingerprints as fp

QUERIES = 256


def _molecules(count: int) -> Iterator[list[Any]]:
    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()
    parts = [line.split()[0] for line in lines if "." not in line]
    chance, made = random.Random(0), 0
    while made < count:
        if molecule := Chem.MolFromSmiles("".join(chance.sample(parts, 2))):
            yield [molecule, made]
            made += 1


def _seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _searches(engine: Any, packed: torch.Tensor, threads: int) -> Iterator[list[object]]:
    torch.set_num_threads(threads)
    vectors = [DataStructs.CreateFromFPSText(bytes(row).hex()) for row in packed.numpy()]
    chosen = random.Random(1).sample(range(len(packed)), QUERIES)
    queries, theirs = packed[chosen], [vectors[i] for i in chosen]
    bulk = (
        _seconds(lambda: [DataStructs.BulkTanimotoSimilarity(v, vectors) for v in theirs[:8]]) / 8
    )
    best = partial(engine.top_k, n_workers=threads)
    similar = partial(engine.similarity, n_workers=threads)
    cases: list[tuple[str, dict[str, Any], Any]] = [
        ("top 10", {"k": 10}, partial(best, k=10, threshold=0.0)),
        (
            "top 10, Dice",
            {"k": 10, "metric": "dice"},
            partial(best, k=10, threshold=0.0, metric="dice"),
        ),
        *(
            (f"within {t}", {"threshold": t}, partial(similar, threshold=t))
            for t in (0.4, 0.7, 0.9)
        ),
        (
            "within 0.7, Tversky",
            {"threshold": 0.7, "metric": fp.Tversky(0.75, 0.25)},
            partial(engine.tversky, threshold=0.7, a=0.75, b=0.25, n_workers=threads),
        ),
        (
            "top 10,000 within 0.7",
            {"k": 10_000, "threshold": 0.7},
            partial(best, k=10_000, threshold=0.7),
        ),
    ]
    library = fp.Library(packed)
    for name, options, peer in cases:
        search: Any = partial(library.search, **options)
        ours, other = search(queries[:1]).scores, peer(theirs[0])["coeff"]
        assert numpy.allclose(numpy.sort(ours.numpy()), numpy.sort(other)), name
        calls = [(search, [queries]), (search, list(queries[:, None])), (peer, theirs)]
        times = [_seconds(partial(_on_each, *call)) / QUERIES for call in calls]
        yield [name, threads, *(each * 1e3 for each in (*times, bulk))]


def _on_each(call: Callable[[Any], object], arguments: list[Any]) -> None:
    for each in arguments:
        call(each)


def _reader(packed: torch.Tensor, folder: Path) -> None:
    for size in (256, 21):
        rows = packed.numpy()[:, :size]
        text = "".join(f"{bytes(row).hex()}\tID{i}\n" for i, row in enumerate(rows)).encode()
        for name, content in (("plain", text), ("gzip", gzip.compress(text, 6))):
            (folder / name).write_bytes(content)
            rate = len(text) / _seconds(lambda n=name: fp.read_fps(folder / n)) / 1e6  # type: ignore[misc]
            print(f"read_fps, {8 * size} bits, {name}: {rate:.0f} MB of text a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--molecules", type=int, default=200_000)
    parser.add_argument("--database", type=Path, help="keep FPSim2's file here, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, rdBase.BlockLogs():
        database = options.database or Path(folder, "molecules.h5")
        if not database.exists():
            settings = {"radius": 2, "fpSize": 2048}
            create_db_file(
                _molecules(options.molecules), str(database), "rdkit", "Morgan", settings
            )
        engine = FPSim2Engine(str(database))
        # Its rows are an id, words with the first bit on top, and a count. It sorts them by that.
        words = engine.fps[numpy.argsort(engine.fps[:, 0]), 1:-1].astype(">u8")
        packed = fp.pack(numpy.unpackbits(numpy.ascontiguousarray(words).view(numpy.uint8), 1))
        print(f"{len(packed):,} Morgan fingerprints of 2048 bits, in ms for each query:")
        counts = sorted({1, torch.get_num_threads()})
        rows = [row for threads in counts for row in _searches(engine, packed, threads)]
        headers = ["search", "threads", f"{QUERIES} at once", "one by one", "FPSim2", "RDKit"]
        print(tabulate(rows, headers, "pipe", floatfmt=".3g"))
        _reader(packed, Path(folder))


if __name__ == "__main__":
    main()
