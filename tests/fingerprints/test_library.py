"""Libraries: made from SMILES, saved, opened and searched."""

import gzip
import io
import os
import pickle
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from foldnorm import fingerprints as fp
from foldnorm.fingerprints import _storage

from fingerprints.files import MOLECULES, PLAIN, as_smiles, writer
from fingerprints.oracle import assert_equal, make_sets


@pytest.fixture
def write(tmp_path):
    return writer(tmp_path)


@pytest.fixture
def made():
    pytest.importorskip("rdkit")
    return fp.Library.from_smiles(MOLECULES.values(), MOLECULES)


def assert_same(found, expected):
    assert_equal(found.packed, expected.packed)
    assert (found.ids, found.num_bits) == (expected.ids, expected.num_bits)
    assert found.metadata == expected.metadata


CSV = as_smiles('{1},"{0}"\n')
SAVED_FORMS = {
    "spaces": as_smiles(),
    "tabs": as_smiles("{1}\t{0}\tmore\n"),
    "tabs and spaces": as_smiles("  {1}   {0} \n").replace("O   a", "O\ta"),
    "commas": CSV,
    "tabs and quotes": as_smiles('{1}\t"{0}"\n'),
    "all quoted": as_smiles('"{1}";"{0}"\n'),
    "header": "smiles name\n" + as_smiles(),
    "commented header": "# made today\n#SMILES\tName\n" + as_smiles("{1}\t{0}\n# next\n"),
    "title": "SMILES export, of today\n\nSMILES,Name\n" + CSV + ",\n",
    "id first": "Compound ID;pIC50, mean;Canonical SMILES\n" + as_smiles("{0};7,5;{1}\n"),
    "as pandas writes": ",N,smiles,chembl_id\n" + as_smiles('0,"two\nlines",{1},"{0}"\n'),
    "as R writes": '"id" "smiles"\n' + as_smiles('"{0}" "{1}"\n'),
    "two files joined": "smiles,id\n" + CSV.replace("NCCC", "\ufeffsmiles,id\nNCCC"),
    "BOM and CRLF": ("smiles,id\n" + CSV).replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 and CR": as_smiles("{1}\t{0}\r").encode("utf-16"),
    "blank lines": "\n \n" + as_smiles("{1} {0}\n\t\n").rstrip(),
    "gzip": gzip.compress(as_smiles().encode()),
    "CXSMILES": as_smiles("{1} |$;$,atomProp:0.a.b| {0}\n"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_smiles_as_people_save_them(form, made, write):
    path = write(SAVED_FORMS[form], "molecules.smi")
    for source in (path, io.BytesIO(path.read_bytes())):
        assert_same(fp.Library.open(source, strict=True), made)


def test_a_stream_is_told_by_its_content(made):
    for smiles in (b"c1ccccc1", b"CC ethane\n", b"# note\nCCCC\n"):
        assert fp.Library.open(io.BytesIO(smiles)).metadata == made.metadata
    for fps in (b"#FPS1\nCCCC\n", b"# note\n\nCC01\tx", b"ff\n"):
        assert fp.Library.open(io.BytesIO(fps)).num_bits <= 16


def test_columns_can_be_named(made, write):
    path = write("id,parent_smiles,mol,label\n" + as_smiles('1,C,{1},"{0}"\n'), "table.csv")
    assert_same(fp.Library.open(path, smiles_column="mol", id_column="label"), made)
    with pytest.raises(fp.SmilesError, match="line 1: there is no column 'name' among"):
        fp.Library.open(path, id_column="name")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a_smiles,b_smiles\nC,C\n", r"line 1: the SMILES may be in any of .*smiles_column"),
        ("smiles,id\nC,1,2-diol\n", "line 2: it has 3 cells and the header has 2"),
        ('smiles,id\nC,"open\nCC,b\n', "line 2: a cell's quotes are wrong"),
        (b"C a\nCC caf\xe9\n", "line 2: the id is not UTF-8"),
        ("mol1,CCO\nmol2,CCN\n", "2 of 2 molecules do not parse.*must come first"),
        (b"PK\x03\x04\x00\x00", "line 1: this is not text"),
        (gzip.compress(b"C a\n")[:-9], "cut short"),
        (gzip.compress(b"C a\n" * 100_000)[:-9], "line 65537 or later: the file is cut short"),
        (gzip.compress(b"\n" * (1 << 24)) * 100, "blank lines are over their limit"),
        (gzip.compress(b"C" * (1 << 24)) * 100, "line 1: it is longer than"),
        ("C" * 10_001, "longer than the limit"),
    ],
    ids=range(11),
)
def test_what_cannot_be_read_is_named(content, cause, made, write):
    path, started = write(content, "bad.smi"), time.process_time()
    with pytest.raises(fp.SmilesError, match=cause) as raised:
        fp.Library.open(path)
    assert str(path) in str(raised.value)
    assert time.process_time() - started < 2


def test_molecules_that_do_not_parse_are_named(made, write):
    path = write("smiles\nCCO\n\nC1CC\nCCOé\nN(C)(C)(C)(C)C\nCCN\n", "some.csv")
    with pytest.warns(fp.SkippedWarning, match=r"3 of 5 .* line 4: 'C1CC'.* line 6: .*valence"):
        library = fp.Library.open(path)
    assert library.ids == ["0", "4"]
    assert [each.smiles for each in library.skipped] == ["C1CC", "CCOé", "N(C)(C)(C)(C)C"]
    with pytest.raises(fp.SmilesError, match="line 4"):
        fp.Library.open(path, strict=True)
    for bad in ("", None, float("nan"), "CC\nO", "CC O"):
        with pytest.raises(fp.SmilesError, match=r"smiles\[1\].*strict=False"):
            fp.Library.from_smiles(["C", bad])
    with pytest.raises(ValueError, match="1 ids for 2 molecules"):
        fp.Library.from_smiles(["C", "N"], ["a"])


def test_without_rdkit(monkeypatch, write):
    monkeypatch.setitem(sys.modules, "rdkit.Chem.rdFingerprintGenerator", None)
    assert len(fp.Library.open(write(PLAIN))) == 3
    with pytest.raises(ImportError, match="pip install rdkit"):
        fp.Library.from_smiles(["C"])


@pytest.mark.parametrize("name", ["saved", "saved.fps", "saved.fps.gz"])
@pytest.mark.parametrize(
    "content", [PLAIN, "#num_bits=9\n", ""], ids=["full", "no records", "empty"]
)
def test_what_is_saved_opens_the_same(content, name, write, tmp_path, device):
    library = fp.Library.open(write(content))
    library.to(device).save(tmp_path / name)
    opened = fp.Library.open(tmp_path / name)
    opened.save(tmp_path / name)  # over the file that it maps
    for each in (pickle.loads(pickle.dumps(opened)), opened, fp.Library.open(tmp_path / name)):
        assert_same(each, library)


def test_a_saved_library_is_mapped_and_keeps_any_id(tmp_path):
    ids = ["", "a\tb\n", "\0", "😀"]
    library = fp.Library(torch.eye(4), ids)
    library.save(path := tmp_path / "saved")
    opened = fp.Library.open(path)
    maps = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line)
    ranges = (range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in maps)
    assert any(opened.packed.data_ptr() in each for each in ranges)
    assert opened.search(library, 1).target_ids == opened.ids == ids
    opened.packed.zero_()
    assert_same(fp.Library.open(path), library)
    with pytest.raises(fp.FpsError, match="cannot hold the id"):
        library.save(tmp_path / "saved.fps")
    assert os.listdir(tmp_path) == ["saved"]


def test_the_first_version_of_the_file_opens(tmp_path):
    tensors = {
        "fingerprints": torch.tensor([[1, 0], [3, 1]], dtype=torch.uint8),
        "id_text": torch.tensor(list("aβ".encode()), dtype=torch.uint8),
        "id_offsets": torch.tensor([0, 1, 3]),
    }
    header = {"format": "foldnorm.fingerprints.Library", "version": "1", "num_bits": "9"}
    save_file(tensors, tmp_path / "saved", header | {"metadata": '{"type": "T"}'})
    expected = fp.Fps(tensors["fingerprints"], ["a", "β"], 9, {"type": "T"})
    assert_same(fp.Library.open(tmp_path / "saved"), expected)


def test_an_interrupted_save_leaves_the_old_file(write, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    old = write("earlier", "old")
    old.chmod(0o640)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, "fsync", interrupt)
        fp.Library(torch.eye(4)).save(old)
    assert (old.read_text(), os.listdir(old.parent)) == ("earlier", ["old"])
    fp.Library(torch.eye(4)).save(old)
    assert old.stat().st_mode & 0o777 == 0o640


def test_files_that_are_no_library_of_ours(tmp_path, monkeypatch):
    path = tmp_path / "saved"
    fp.Library(torch.eye(40)).save(path)
    whole = path.read_bytes()
    for content, cause in [
        (whole[:-1], "cut short"),
        (whole[:20], "cut short"),
        (whole.replace(b'"num_bits":"40"', b'"num_bits":"80"'), "do not fit together"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            fp.Library.open(path)
    save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="other tensors"):
        fp.Library.open(path)
    with monkeypatch.context() as patch:
        patch.setattr(_storage, "_VERSION", "2")
        fp.Library(torch.eye(4)).save(path)
    with pytest.raises(ValueError, match="version 2, and needs a newer"):
        fp.Library.open(path)


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(("k", "threshold"), [(None, None), (3, None), (None, 0.7), (4, 0.7)])
def test_hits(k, threshold, alone, device):
    a, b = make_sets(30, 90, 40, "cpu", density=0.2)
    library = fp.Library(b, [f"t{i}" for i in range(90)]).to(device)
    hits = library.search(None if alone else a, k, threshold, metric="dice")
    most = k or (90 if threshold else 10)
    best = fp.top_k(*((b, None) if alone else (a, b)), most, threshold=threshold, metric="dice")
    is_hit = best.indices >= 0
    assert_equal((hits.scores, hits.target_indices), (best.scores[is_hit], best.indices[is_hit]))
    assert hits.query_ids == [f"{'t' * alone}{i}" for i in is_hit.nonzero()[:, 0].tolist()]
    assert hits.target_ids == [f"t{i}" for i in best.indices[is_hit].tolist()]
    assert len(library.search([], k, threshold)) == 0


def test_smiles_queries_are_made_as_the_library_was(made, write):
    from rdkit import Chem

    aspirin = MOLECULES["aspirin"]
    other = fp.Library.from_smiles(MOLECULES.values(), MOLECULES, radius=3)
    for queries in (aspirin, [aspirin], Chem.MolFromSmiles(aspirin)):
        hits = other.search(queries, threshold=1)
        assert (hits.query_ids, hits.target_ids, hits.scores.tolist()) == (["0"], ["aspirin"], [1])
    for search in (other.search, lambda queries: fp.top_k(queries, other, 1)):
        with pytest.raises(ValueError, match=r"radius=2.* in queries and .*radius=3"):
            search(made)
    assert len(other.search(made, 1, allow_mixed_types=True)) == len(made)
    with pytest.raises(ValueError, match="1024 bits and the library has 2048"):
        made.search(fp.Library.from_smiles("C", num_bits=1024))
    brief = fp.Library(made, metadata={"type": "RDKit-Morgan radius=2"})
    assert brief.search(aspirin, 1).scores == 1
    assert brief.search(made, 1).query_ids == list(MOLECULES)
    for kind in ({}, {"type": "RDKit-Morgan/1 radius=2 useChirality=1"}):
        with pytest.raises(ValueError, match="SMILES cannot be made into its kind"):
            fp.Library(made, metadata=kind).search(aspirin)
