"""Times a chemist's whole job on one CPU thread, at two sizes, beside RDKit and FPSim2.

Each step runs in a process of its own, which reports its time and the memory that it added.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy
import torch
from FPSim2 import FPSim2Engine
from FPSim2.io import create_db_file
from rdkit import Chem, DataStructs
from rdkit.Chem import rdFingerprintGenerator
from rdkit.ML.Cluster import Butina
from rdkit.SimDivFilters import MaxMinPicker
from tabulate import tabulate

from foldnorm import fingerprints as fp

QUERIES, PICKS, THRESHOLD = 256, 1000, 0.65
FEWER_FOR_ALL_PAIRS = 5  # times, so that RDKit's matrix of distances fits in memory
MORGAN = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)

Call = Callable[[], object]


class Job:
    """Each step prepares its input and returns what is timed. It may read an earlier one's file."""

    def __init__(self, smiles: list[str], folder: Path) -> None:
        self.smiles, self.fewer = smiles, len(smiles) // FEWER_FOR_ALL_PAIRS
        self.file = str(folder / str(len(smiles)))

    def _packed(self) -> torch.Tensor:
        return fp.Library.open(self.file).packed.clone()

    def _vectors(self) -> list[Any]:
        return [DataStructs.CreateFromFPSText(bytes(row).hex()) for row in self._packed().numpy()]

    def _counts(self) -> list[Any]:
        return [
            MORGAN.GetCountFingerprint(Chem.MolFromSmiles(s)) for s in self.smiles[: self.fewer]
        ]

    def build(self) -> Call:
        return lambda: fp.Library.from_smiles(self.smiles).save(self.file)

    def build_rdkit(self) -> Call:
        return lambda: [MORGAN.GetFingerprint(Chem.MolFromSmiles(each)) for each in self.smiles]

    def build_fpsim2(self) -> Call:
        numbered = [[each, index] for index, each in enumerate(self.smiles)]
        settings = {"radius": 2, "fpSize": 2048}
        return partial(create_db_file, numbered, f"{self.file}.h5", "smiles", "Morgan", settings)

    def open(self) -> Call:
        return partial(fp.Library.open, self.file)

    def open_fpsim2(self) -> Call:
        return partial(FPSim2Engine, f"{self.file}.h5")

    def read(self) -> Call:
        fp.Library.open(self.file).save(f"{self.file}.fps")
        return partial(fp.read_fps, f"{self.file}.fps")

    def search(self) -> Call:
        return partial(fp.Library.open(self.file).search, self.smiles[:QUERIES], 10)

    def search_rdkit(self) -> Call:
        return partial(_best_by_rdkit, self._vectors())

    def search_fpsim2(self) -> Call:
        engine = FPSim2Engine(f"{self.file}.h5")
        return lambda: [engine.top_k(each, 10, 0.0) for each in self.smiles[:QUERIES]]

    def pick(self) -> Call:
        return partial(fp.max_min, self._packed(), PICKS)

    def pick_rdkit(self) -> Call:
        vectors = self._vectors()
        return partial(MaxMinPicker().LazyBitVectorPick, vectors, len(vectors), PICKS, [0])

    def counts(self) -> Call:
        counts = self._counts()
        return partial(fp.top_k_counts, counts[:QUERIES], counts, 10)

    def counts_rdkit(self) -> Call:
        return partial(_best_by_rdkit, self._counts())

    def cluster(self) -> Call:
        return partial(fp.butina, self._packed()[: self.fewer], THRESHOLD)

    def cluster_rdkit(self) -> Call:
        return partial(_clusters_by_rdkit, self._vectors()[: self.fewer])

    def split(self) -> Call:
        return partial(fp.split, self._packed()[: self.fewer], THRESHOLD)


STEPS = {
    "build": "from SMILES to a saved library",
    "open": "open it",
    "read": "read it as FPS",
    "search": f"top 10 of {QUERIES} queries",
    "pick": f"MaxMin, {PICKS} picks",
    "counts": f"top 10 of {QUERIES} by counts, of a fifth",
    "cluster": f"Butina at {THRESHOLD}, of a fifth",
    "split": f"split at {THRESHOLD}, of a fifth",
}


def _best_by_rdkit(vectors: list[Any]) -> None:
    for query in vectors[:QUERIES]:
        numpy.argpartition(DataStructs.BulkTanimotoSimilarity(query, vectors), -10)


def _clusters_by_rdkit(vectors: list[Any]) -> None:
    distances = numpy.zeros((len(vectors), len(vectors)))
    for row, each in enumerate(vectors):
        below = DataStructs.BulkTanimotoSimilarity(each, vectors[:row], returnDistance=True)
        distances[row, :row] = distances[:row, row] = below
    Butina.ClusterData(distances, len(vectors), 1 - THRESHOLD, isDistData=True)  # type: ignore[no-untyped-call]


def _megabytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def _measure(job: Job, step: str) -> str:
    call = getattr(job, step)()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before, start = _megabytes("VmRSS"), time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.3g} s, {_megabytes('VmHWM') - before:,.0f} MB"


def _cell(job: Job, step: str) -> str:
    if not hasattr(job, step):
        return ""
    # Not forked, or it would reuse memory that this process has freed.
    with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return pool.submit(_measure, job, step).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("smiles", type=Path, help="a file of valid SMILES alone, in random order")
    smiles = parser.parse_args().smiles.read_text().split()
    with tempfile.TemporaryDirectory() as folder:
        small, large = Job(smiles[: len(smiles) // 10], Path(folder)), Job(smiles, Path(folder))
        columns = [(small, "_rdkit"), (small, "_fpsim2"), (small, ""), (large, "")]
        rows = [
            [name, *(_cell(job, step + peer) for job, peer in columns)]
            for step, name in STEPS.items()
        ]
    sizes = [f"foldnorm, {len(job.smiles):,}" for job in (small, large)]
    print(tabulate(rows, ["step", "RDKit", "FPSim2", *sizes], "pipe"))


if __name__ == "__main__":
    main()
