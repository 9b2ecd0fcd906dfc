"""`foldnorm search`, `index`, `cluster`, `pick` and `split`."""

import csv
import fcntl
import functools
import gzip
import io
import os
import pty
import resource
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest
import torch

from foldnorm import fingerprints as fp
from foldnorm.cli import main
from foldnorm.cli import search as search_command

from fingerprints.files import MOLECULES, PLAIN, as_fps, as_smiles, writer
from fingerprints.oracle import exact_scores, make_sets


@pytest.fixture
def write(tmp_path):
    return writer(tmp_path)


def run(capfd, *arguments):
    status = main(list(map(str, arguments)))
    out, err = capfd.readouterr()
    return status, list(csv.reader(io.StringIO(out), delimiter="\t")), err


def search(capfd, *arguments):
    return run(capfd, "search", *arguments)


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(("k", "threshold"), [(None, None), (3, None), (None, 0.6), (4, 0.75)])
def test_search(k, threshold, alone, device, write, capfd):
    a, b = make_sets(70, 90, 40, "cpu", density=0.2)
    files = [write(as_fps(a, "q"), "a.fps"), write(as_fps(b, "t"), "b.fps")][: 2 - alone]
    flags = ["-k", k] * (k is not None) + ["--threshold", threshold] * (threshold is not None)
    status, rows, err = search(capfd, *files, *flags, "--device", device)
    expected = []
    for query, scores in enumerate(exact_scores(a, a if alone else b)):
        order = scores.argsort(descending=True, stable=True).tolist()
        order = [i for i in order if scores[i] >= (threshold or 0) and not (alone and i == query)]
        most = k or (None if threshold else 10)
        expected += [[f"q{query}", f"{'tq'[alone]}{i}", f"{scores[i]:.7f}"] for i in order[:most]]
    assert (status, err) == (0, "")
    assert rows == expected


def test_k_and_a_threshold_are_exact_together(write, capfd):
    files = write("7f00\tseven", "a.fps"), write("ff03\tten", "b.fps")
    assert search(capfd, *files, "-k", 1, "--threshold", 0.7)[1] == [["seven", "ten", "0.7000000"]]
    assert search(capfd, *files, "-k", 1, "--threshold", 0.70000001)[1] == []


def test_no_id_breaks_a_row_or_a_column(write, capfd):
    path = write('01\t"open\n01\ta\x0bb\u2028c\x85d\x00\n01\tC/C=C\\C "é"\n')
    rows = search(capfd, path, path, "-k", 1)[1]
    assert [row[0] for row in rows] == [
        "\\u0022open",
        "a\\u000bb\\u2028c\\u0085d\\u0000",
        'C/C=C\\C "é"',
    ]
    assert {len(row) for row in rows} == {3}


@pytest.mark.parametrize(
    ("other", "flags", "status", "message"),
    [
        ("#num_bits=16\n0000\tx", [], 2, "has 15 bits and"),
        ("#num_bits=15\n#type=Other/1\n0000\tx", [], 2, "file.fps and 'Other/1' in"),
        ("#num_bits=15\nzz", [], 2, "b.fps, line 2: character 1"),
        ("", [], 0, "has no fingerprints"),
        ("00" * 2049, [], 2, "the limit is 16384"),
        (None, [], 2, "b.fps: No such file"),
        (PLAIN, ["-k", "0"], 2, "-k is 0"),
        (PLAIN, ["--threshold", "70"], 2, "from 0 to 1"),
    ],
    ids=range(8),
)
def test_search_explains_itself(other, flags, status, message, write, capfd):
    queries = write(PLAIN)
    targets = queries.with_name("b.fps") if other is None else write(other, "b.fps")
    found, rows, err = search(capfd, queries, targets, *flags)
    assert found == status
    assert message in err
    assert not rows


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(
    ("kind", "is_same"),
    [("Test/1 a=c", False), ("Test/2 a=b", False), ("a=b   Test/1", True), ("", True)],
)
def test_two_kinds_need_a_flag(kind, is_same, joined, write, capfd):
    other = PLAIN.replace("Test/1 a=b", kind)
    files = [write(PLAIN + other)] if joined else [write(PLAIN), write(other, "b.fps")]
    status, rows, err = search(capfd, *files)
    assert (status, bool(rows)) == ((0, True) if is_same else (2, False))
    assert is_same or "--allow-mixed-types" in err
    status, rows, err = search(capfd, *files, "--allow-mixed-types")
    assert (status, bool(rows), err) == (0, True, "")


@pytest.mark.parametrize("sign", "=+-@\uff1d")
def test_no_id_is_a_formula(sign, write, capfd):
    path = write(f"01\t {sign}A1{sign}\x0b\n")
    safe, raw = f"\\u{ord(sign):04x}A1{sign}\\u000b", f"{sign}A1{sign}\\u000b"
    assert search(capfd, path, path)[1] == [[safe, safe, "1.0000000"]]
    assert search(capfd, path, path, "--allow-formulas")[1] == [[raw, raw, "1.0000000"]]


def test_a_score_is_printed_at_or_above_its_threshold(write, capfd):
    files = write("1f\tfive", "a.fps"), write("7f\tseven", "b.fps")
    ((*_, score),) = search(capfd, *files, "--threshold", 0.714285714)[1]
    assert 0.714285714 <= float(score) < 0.7142858


def test_options_in_any_order(write, capfd):
    a, b = write(PLAIN), write("#num_bits=15\nff00\tx\n0f00\ty\n", "b.fps")
    expected = search(capfd, a, b, "-k", 1)
    assert len(expected[1]) == 3
    assert search(capfd, a, "-k", 1, b) == search(capfd, "-k1", a, "--device=cpu", b) == expected
    with pytest.raises(SystemExit):
        search(capfd, a, "-k", 1, b, b)
    assert "unrecognized arguments" in capfd.readouterr().err


def test_metrics_and_misses(write, capfd):
    files = write("80\tnone\n03\ttwo\n40\tnor", "a.fps"), write("0f\tfour", "b.fps")
    assert search(capfd, *files, "--metric", "dice", "--threshold", 0.1, "--include-misses")[1] == [
        ["none", "", ""],
        ["two", "four", "0.6666667"],
        ["nor", "", ""],
    ]
    rows = search(capfd, *files, "--alpha", 1, "--beta", 0, "--threshold", 1)[1]
    assert rows == [["two", "four", "1.0000000"]]
    assert "needs both --alpha and --beta" in search(capfd, *files, "--metric", "tversky")[2]
    assert len(search(capfd, files[0], write(""), "--include-misses")[1]) == 3


def test_from_smiles_to_hits(write, capfd, monkeypatch):
    pytest.importorskip("rdkit")
    smiles = write(as_smiles() + "C1CC broken\n", "molecules.smi")
    library = smiles.with_name("molecules.fpl")
    status, _, err = run(capfd, "index", smiles, "-o", library, "--radius", 3, "--num-bits", 512)
    assert status == 0
    assert err == f"foldnorm: warning: left out {smiles}, line 6: 'C1CC': it is not valid SMILES\n"
    piped = io.BytesIO(gzip.compress(f"{MOLECULES['aspirin']} mine\n".encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    assert search(capfd, "-", library, "-k", 1) == (0, [["mine", "aspirin", "1.0000000"]], "")
    for arguments, cause in [
        (["search", smiles, library, "--num-bits=512"], "add --allow-mixed-types"),
        (["search", smiles, write("00" * 256)], "not recorded"),
        (["search", smiles, write(PLAIN, "other.fps")], "--radius and --num-bits"),
        (["search", "-", "-"], "only once"),
        (["search", smiles, "--strict"], "line 6"),
        (["index", smiles, "-o", library], "add --force"),
        (["index", smiles, "-o", smiles, "--force"], "not named as SMILES"),
    ]:
        status, rows, err = run(capfd, *arguments)
        assert (status, rows) == (2, [])
        assert cause in err.splitlines()[-1]


def test_clusters_picks_and_splits_keep_ids_as_text(write, capfd, device):
    path = write("07\t=1+1\n03\ta\nc0\tb\n30\t@c\n")
    one, two = "\\u003d1+1", "\\u0040c"
    assert run(capfd, "cluster", "--threshold", 0.6, path, "--device", device)[1] == [
        [one, "0", "a"],
        ["a", "0", "a"],
        ["b", "2", "b"],
        [two, "1", two],
    ]
    assert run(capfd, "pick", path, "--count", 3)[1] == [[one], ["b"], [two]]
    parts = dict(run(capfd, "split", path, "--threshold", 0.6, "--fractions", "0.5,0.5")[1])
    assert parts[one] == parts["a"] != parts["b"] == parts[two]
    assert set(parts.values()) == {"train", "test"}
    status, rows, err = run(capfd, "split", path, "--threshold", 0)
    assert (status, rows) == (2, [])
    assert "cannot be had" in err


def test_a_library_that_cannot_be_written_leaves_the_old_one(write, capfd):
    source, old = write("01\n" * 500), write("earlier", "old.fpl")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        status, _, err = run(capfd, "index", source, "-o", old, "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, old.read_text(), len(os.listdir(old.parent))) == (2, "earlier", 2)
    assert "File too large" in err


@pytest.mark.parametrize("exhaust", [bytearray, torch.empty])
def test_a_lack_of_memory_is_one_line(exhaust, write, capfd, monkeypatch):
    monkeypatch.setattr(search_command, "best_pairs", lambda *_: exhaust(1 << 60))
    assert search(capfd, write(PLAIN)) == (2, [], "foldnorm: the work does not fit in memory\n")


COMMAND = [sys.executable, "-m", "foldnorm"]


@pytest.mark.slow
def test_a_reader_that_stops(write):
    path = write(as_fps(make_sets(3000, 0, 64, "cpu")[0], "é"))
    command = [*COMMAND, "search", path, "-k", "100", "--device", "cpu"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, **pipes, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    ) as child:
        assert child.stdout.readline().decode().startswith("é0\té")
        child.stdout.close()
        assert child.stderr.read() == b"foldnorm: cannot write to standard output: Broken pipe\n"
    assert child.returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("search big.fpl", b"searching"),
        ("cluster big.fpl --threshold 0.5", b"comparing"),
        ("pick big.fpl --count 100000", b"picking"),
        ("index big.smi -o new.fpl --workers 2", b"fingerprints"),
    ],
)
def test_progress_on_a_terminal_and_ctrl_c(words, shown, write, tmp_path):
    pytest.importorskip("rdkit")
    write(as_smiles() * 40_000, "big.smi")
    fp.Library(torch.randint(256, (400_000, 256), dtype=torch.uint8)).save(tmp_path / "big.fpl")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    streams = {"stdout": subprocess.DEVNULL, "stderr": theirs}
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [*COMMAND, *words.split()]
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, **streams, cwd=tmp_path, env=environment, process_group=0, preexec_fn=heed
    ) as child:
        os.close(theirs)
        text = b""
        while shown not in text:
            text += os.read(ours, 1 << 16)
        os.killpg(child.pid, signal.SIGINT)
        started = time.perf_counter()
        while b"foldnorm: interrupted" not in text:
            text += os.read(ours, 1 << 16)
        assert time.perf_counter() - started < 1
    os.close(ours)
    assert (child.returncode, b"Traceback" in text, len(os.listdir(tmp_path))) == (130, False, 2)
