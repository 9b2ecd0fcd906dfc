"""What chemists hold is searched as it is: bits, and counts."""

import numpy
import pytest
import torch

from foldnorm import fingerprints as fp
from foldnorm.fingerprints import _counts

from fingerprints.oracle import assert_equal, make_bits


def rdkit_vectors(rows, kind="ExplicitBitVect"):
    structures = pytest.importorskip("rdkit.DataStructs")
    vectors = [getattr(structures, kind)(rows.shape[1]) for _ in rows]
    for row, column in zip(*rows.nonzero(), strict=True):
        vectors[row][int(column)] = int(rows[row, column])
    return vectors


def pandas():
    return pytest.importorskip("pandas")


def sparse():
    return pytest.importorskip("scipy.sparse")


FORMS = {
    "array": lambda x: x,
    **{name: lambda x, name=name: x.astype(name) for name in ("uint8", "int8", "uint32", "f4")},
    "reversed strides": lambda x: x[::-1].copy()[::-1],
    "lists": lambda x: x.tolist(),
    "list of arrays": lambda x: list(x.astype("uint8")),
    "tensor": torch.tensor,
    "sparse tensor": lambda x: torch.tensor(x).to_sparse(),
    "DataFrame": lambda x: pandas().DataFrame(x),
    "nullable DataFrame": lambda x: pandas().DataFrame(x).astype("Int64"),
    "Series of arrays": lambda x: pandas().Series(list(x)),
    "CSR": lambda x: sparse().csr_matrix(x.astype("uint8")),
    "CSC": lambda x: sparse().csc_array(x),
    "count vectors": lambda x: rdkit_vectors(x, "UIntSparseIntVect"),
}
BIT_FORMS = FORMS | {
    "bool": lambda x: x != 0,
    "bit vectors": rdkit_vectors,
    "sparse bit vectors": lambda x: tuple(rdkit_vectors(x, "SparseBitVect")),
    "Series of bit vectors": lambda x: pandas().Series(rdkit_vectors(x), range(len(x), 0, -1)),
    "column of bit vectors": lambda x: pandas().DataFrame({"packed": rdkit_vectors(x)}),
    "Library": fp.Library,
    "Fps": lambda x: fp.Fps(fp.pack(x), [""] * len(x), x.shape[1], {}),
}


@pytest.mark.parametrize("bits", [167, 4096])
@pytest.mark.parametrize("form", BIT_FORMS)
def test_bits_in_any_form(form, bits):
    loose = make_bits(9, bits, 0.02).long().numpy()
    loose[0] = 0
    packed, held = fp.pack(loose != 0), BIT_FORMS[form](loose)
    assert_equal(fp.pack(held), packed)
    for operands in ((held,), (held, held), (held, packed), (packed.numpy(), held)):
        assert_equal(fp.pairwise(*operands), fp.pairwise(packed))
    assert_equal(fp.pairwise(packed[:1].numpy(), held), fp.pairwise(packed[:1], packed))
    assert_equal(tuple(fp.butina(held, 0.5)), tuple(fp.butina(packed, 0.5)))
    assert fp.Library(held).num_bits == bits


@pytest.mark.parametrize(
    "form", [each for each in FORMS if "uint8" not in each and "list of" not in each]
)
def test_counts_in_any_form_are_not_taken_for_bits(form):
    with pytest.raises(ValueError, match="pairwise_counts"):
        fp.pairwise(FORMS[form](numpy.array([[1, 4], [2, 3]])))


def test_vectors_that_do_not_fit_together_are_named():
    short, long = (rdkit_vectors(numpy.ones((2, bits))) for bits in (166, 167))
    assert fp.pairwise(short[0], short).tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="a has 166 bits and b has 167"):
        fp.pairwise(short, long)
    with pytest.raises(ValueError, match=r"a\[2\] is of length 167"):
        fp.pairwise(short + long)
    with pytest.raises(ValueError, match=r"a\[0\] is None"):
        fp.pairwise([None, *short])
    with pytest.raises(TypeError, match="A table must have numbers alone"):
        fp.pairwise(pandas().DataFrame({"id": ["a"], "bit": [1]}))


def exact_counts(a, b):
    a, b = a[:, None].double(), b.double()
    return (a.minimum(b).sum(2) / a.maximum(b).sum(2)).nan_to_num().float()


@pytest.mark.parametrize("form", FORMS)
def test_counts_in_any_form(form):
    counts = FORMS[form](numpy.array([[1, 4, 0], [2, 3, 0], [0, 0, 0]]))
    expected = torch.tensor([[1, 4 / 6, 0], [4 / 6, 1, 0], [0, 0, 0]])
    assert_equal(fp.pairwise_counts(counts), expected)


@pytest.mark.parametrize("largest", [1, 6, 900, 2**32], ids="to {}".format)
@pytest.mark.parametrize(("queries", "targets"), [(0, 3), (3, 0), (1, 1), (23, 70)])
def test_counts_of_any_size(queries, targets, largest, device, monkeypatch):
    monkeypatch.setattr(_counts, "_CODED_ROWS", 16)
    made = torch.randint(largest + 1, (queries + targets, 60)) * make_bits(queries + targets, 60)
    made[3::9], made[4::9] = 0, made[0]
    a, b = made.to(device).split([queries, targets])
    assert_equal(fp.pairwise_counts(a, b), exact_counts(a, b))
    for x, y in ((a, b), (b, None)):
        scores = exact_counts(x, b) - (2 * torch.eye(targets, device=device) if y is None else 0)
        k = max(min(5, targets - (y is None)), 0)
        best = scores.sort(descending=True, stable=True)
        assert_equal(tuple(fp.top_k_counts(x, y, 5)), tuple(each[:, :k] for each in best))


@pytest.mark.parametrize("value", [-1, 0.5, float("nan"), float("inf"), 2.0**33])
def test_what_is_no_count_is_named(value, device):
    with pytest.raises(ValueError, match=f"b has the value {value}.* in row 1"):
        fp.pairwise_counts(torch.ones(1, 2, device=device), [[1, 2], [0, value]])
    with pytest.raises(ValueError, match="queries has 1 features and targets has 2"):
        fp.top_k_counts([[1]], [[1, 2]], 1)
