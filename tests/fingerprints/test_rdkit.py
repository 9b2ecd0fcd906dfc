"""On real molecules, every result is RDKit's, ties included."""

import resource
from pathlib import Path

import numpy
import pytest
import torch

from foldnorm import fingerprints as fp

from fingerprints.oracle import assert_equal

pytest.importorskip("rdkit")
from rdkit import Chem, DataStructs, RDConfig, rdBase
from rdkit.Chem import MACCSkeys, rdFingerprintGenerator
from rdkit.ML.Cluster import Butina
from rdkit.SimDivFilters import MaxMinPicker

NCI = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi")
MORGAN = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)


@pytest.fixture(scope="module", params=[400, pytest.param(2500, marks=pytest.mark.slow)])
def molecules(request):
    with rdBase.BlockLogs():
        lines = NCI.read_text().splitlines()[: request.param]
        return list(filter(None, (Chem.MolFromSmiles(line.split()[0]) for line in lines)))


@pytest.fixture(
    scope="module", params=[MORGAN.GetFingerprint, MACCSkeys.GenMACCSKeys], ids=["morgan", "maccs"]
)
def vectors(request, molecules):
    return [request.param(each) for each in molecules]


def matrix(bulk, vectors, *more):
    return torch.from_numpy(numpy.array([bulk(each, vectors, *more) for each in vectors]))


@pytest.mark.parametrize(
    ("metric", "bulk", "weights"),
    [
        ("tanimoto", DataStructs.BulkTanimotoSimilarity, ()),
        ("dice", DataStructs.BulkDiceSimilarity, ()),
        (fp.Tversky(0.75, 0.125), DataStructs.BulkTverskySimilarity, (0.75, 0.125)),
    ],
    ids=["tanimoto", "dice", "tversky"],
)
def test_searches(metric, bulk, weights, vectors, device):
    expected, packed = matrix(bulk, vectors, *weights), fp.pack(vectors).to(device)
    assert_equal(fp.pairwise(packed, metric=metric).cpu(), expected.float())
    order = expected.argsort(dim=1, descending=True, stable=True)
    assert_equal(fp.top_k(packed, packed, 20, metric=metric).indices.cpu(), order[:, :20])
    found = fp.within(packed, packed, 0.7, metric=metric)
    assert_equal(found.indices.cpu(), (expected >= 0.7).nonzero()[:, 1])


def test_rdkits_own_fps_text(vectors, tmp_path):
    (tmp_path / "rdkit.fps").write_text("\n".join(map(DataStructs.BitVectToFPSText, vectors)))
    assert_equal(fp.read_fps(tmp_path / "rdkit.fps").packed, fp.pack(vectors))


@pytest.mark.parametrize(
    "make",
    [MORGAN.GetCountFingerprint, MORGAN.GetSparseCountFingerprint],
    ids=["folded", "unfolded"],
)
def test_counts(make, molecules, device):
    vectors = [make(each) for each in molecules]
    expected = matrix(DataStructs.BulkTanimotoSimilarity, vectors)
    if device == "cuda" and make == MORGAN.GetCountFingerprint:
        vectors = torch.tensor([each.ToList() for each in vectors], device=device)
    assert_equal(fp.pairwise_counts(vectors).cpu(), expected.float())
    order = expected.argsort(dim=1, descending=True, stable=True)
    assert_equal(fp.top_k_counts(vectors, vectors, 20).indices.cpu(), order[:, :20])


@pytest.mark.parametrize("threshold", [0.35, 0.5, 0.7])
def test_butina(threshold, vectors, device):
    distances = 1 - matrix(DataStructs.BulkTanimotoSimilarity, vectors).fill_diagonal_(1).numpy()
    # A hair more, for the pairs at the threshold that RDKit's subtraction would lose.
    clusters = Butina.ClusterData(distances, len(vectors), 1 - threshold + 1e-12, isDistData=True)
    labels, centres = fp.butina(fp.pack(vectors).to(device), threshold)
    assert centres.tolist() == [each[0] for each in clusters]
    expected = {member: number for number, each in enumerate(clusters) for member in each}
    assert dict(enumerate(labels.tolist())) == expected


@pytest.mark.parametrize("first", [0, 77])
def test_max_min(first, vectors, device):
    count = len(vectors) * 3 // 4
    expected = MaxMinPicker().LazyBitVectorPick(vectors, len(vectors), count, [first])
    assert fp.max_min(fp.pack(vectors).to(device), count, first=first).tolist() == list(expected)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_library_has_rdkits_bits(workers, molecules):
    smiles = [Chem.MolToSmiles(each) for each in molecules] * 2
    state = torch.get_rng_state()
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    library = fp.Library.from_smiles(smiles, workers=workers)
    assert (resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime > before) == (workers > 1)
    assert torch.equal(torch.get_rng_state(), state)
    assert_equal(library.packed, fp.pack([MORGAN.GetFingerprint(m) for m in molecules] * 2))
