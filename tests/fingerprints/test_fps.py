"""The FPS reader and `foldnorm search`."""

import csv
import gzip
import io
import os
import pty
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from foldnorm import fingerprints as fp
from foldnorm.cli import main
from foldnorm.fingerprints import _text

from fingerprints.oracle import assert_equal, exact_scores, make_sets

PLAIN = "#FPS1\n#num_bits=15\n#type=Test/1 a=b\n514c\tβ-one\n0001\tname two\tmore\nff7f\t3\n"


@pytest.fixture
def write(tmp_path):
    def write(content, name="some file.fps"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


SAVED_FORMS = {
    "plain": PLAIN,
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "BOM": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "upper case": PLAIN.replace("514c", "514C").replace("ff7f", "FF7f"),
    "blank lines": "\n" + PLAIN.replace("\n", "\n \t\n\n"),
    "spaces for the tab": PLAIN.replace("c\t", "c ").replace("01\t", "01    "),
    "padded lines": PLAIN.replace("\n", " \t\n "),
    "no final newline": PLAIN.rstrip(),
    "gzip": gzip.compress(PLAIN.encode("utf-8-sig")),
    "gzip in two members": gzip.compress(PLAIN[:20].encode()) + gzip.compress(PLAIN[20:].encode()),
    "two files joined": PLAIN.replace("ff7f", "\ufeff#FPS1\n#num_bits=15\n# note\nff7f"),
}


@pytest.mark.parametrize("block", [1, 7, 1 << 18])
@pytest.mark.parametrize("form", SAVED_FORMS)
def test_as_people_save_it(form, block, write, monkeypatch):
    monkeypatch.setattr(_text, "_BLOCK_BYTES", block)
    found = fp.read_fps(write(SAVED_FORMS[form]))
    assert found.packed.dtype == torch.uint8
    assert found.packed.tolist() == [[0x51, 0x4C], [0, 1], [0xFF, 0x7F]]
    assert found.ids == ["β-one", "name two", "3"]
    assert found.num_bits == 15
    assert found.metadata == {"num_bits": "15", "type": "Test/1 a=b"}


def test_what_may_be_missing(write):
    bare = fp.read_fps(str(write("514C\n0001\t\textra\n0002 #3\n")))
    assert (bare.num_bits, bare.ids, bare.metadata) == (16, ["0", "1", "#3"], {})
    assert fp.read_fps(write("#num_bits=166\n")).packed.shape == (0, 21)
    assert fp.read_fps(write("#source=a\n#source=b\n")).metadata == {"source": "a\nb"}
    nothing = fp.read_fps(write(""))
    assert (len(nothing), nothing.num_bits) == (0, 0)
    assert fp.top_k(bare.packed, nothing.packed, 5).indices.shape == (3, 0)


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (PLAIN + "51g0\tx", 7, "character 3 of the fingerprint is 'g'"),
        (PLAIN + "51\tx\n", 7, "has 2 hex digits, but needs 4, as line 2 gave 15 bits"),
        (PLAIN + "514c00\tx", 7, "has 6 hex digits"),
        (PLAIN + "514", 7, "odd number"),
        (PLAIN + "5 4c", 7, "odd number"),
        (PLAIN + "0080\tx", 7, "bit is set beyond the last"),
        (PLAIN + "\tface", 7, "no fingerprint"),
        (PLAIN + "#num_bits=16", 7, "num_bits is 16, but line 2 gave 15"),
        (PLAIN.encode() + b"0000\tcaf\xe9", 7, "id is not UTF-8"),
        (PLAIN + "00\x000", 7, "byte 0"),
        ("\r\n\r\n514c\r\n51", 4, "as line 3 gave 16 bits"),
        ("514c,name\n", 1, "','"),
        ("#FPC1\n", 1, "only FPS1"),
        *((f"#num_bits={bad}", 1, "whole number") for bad in ("", "0", "-8", "8.5", "9" * 30)),
        ("#num_bits=32768\n", 1, "from 1 to 16384"),
        ("00" * 2049 + "\n", 1, "16392 bits, and the limit is 16384"),
        (b"BZh91AY&SY", 1, "bzip2"),
        (gzip.compress(PLAIN.encode())[:-9], 1, "cut short or damaged"),
        (gzip.compress(PLAIN.encode())[:-8] + bytes(8), 1, "CRC"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_damage_is_named_with_its_file_and_line(content, line, cause, write):
    path = write(content)
    with pytest.raises(fp.FpsError) as raised:
        fp.read_fps(path)
    assert f"{path}, line {line}" in str(raised.value)
    assert cause in str(raised.value)


def test_an_endless_line_is_refused_at_its_start(write):
    path = write(gzip.compress(b"514c\n") + gzip.compress(b"0" * (1 << 24)) * 1000)  # 16 GiB
    started = time.process_time()
    with pytest.raises(fp.FpsError, match="line 2: the line is longer than 1048576 bytes"):
        fp.read_fps(path)
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    ("repeated", "cause"),
    [
        (b"#a=b\n", "limit of 4194304 bytes"),
        (b"\n", "limit of 4194304 bytes"),
        (b"# a comment\r", "limit of 4194304 bytes"),
        (b"00\n" + b" \n" * 5000, "limit of 4194304 bytes"),
        (b"00" * 2048 + b"\n", "expands over 200 times"),
        (b"00\t" + b"x" * 100_000 + b"\n", "expands over 200 times"),
        (b"00\n" + b"\n" * 500, "expands over 200 times"),
    ],
    ids=["headers", "blanks", "comments", "rare records", "records", "ids", "padded records"],
)
def test_endless_input_is_refused_quickly(repeated, cause, write):
    path = write(gzip.compress(repeated * ((1 << 20) // len(repeated))) * 64)
    started = time.process_time()
    with pytest.raises(fp.FpsError, match=cause):
        fp.read_fps(path)
    assert time.process_time() - started < 2


def test_large_files_of_real_content_are_within_the_limits(write):
    joined = "".join(f"#FPS1\n#source={i:0300}\n\n514c\t{i}\n" for i in range(20_000))
    assert len(fp.read_fps(write(joined))) == 20_000
    sparse = fp.pack(torch.rand(500, fp.MAX_BITS) < 20 / fp.MAX_BITS)
    assert len(fp.read_fps(write(gzip.compress(as_fps(sparse, "id").encode()) * 40))) == 20_000


def simply_parsed(content):
    """The records of a file that the reader accepts."""
    lines = content.decode(errors="replace").replace("\r", "\n").split("\n")
    lines = [line.removeprefix("\ufeff").strip(" \t") for line in lines]
    return [list(bytes.fromhex(line.split()[0])) for line in lines if line and line[0] != "#"]


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_files_are_read_right_or_refused(seed, write):
    chance = random.Random(seed)
    words = [
        b"\n",
        b"\r",
        b"\t",
        b" ",
        b"#",
        b"=",
        b"0",
        b"f",
        b"\xff",
        b"\x00",
        b"#num_bits=",
        b"8",
    ]
    accepted = 0
    for _ in range(1500):
        packed = chance.random() < 0.1
        content = bytearray(SAVED_FORMS["gzip"] if packed else PLAIN.encode())
        for _ in range(chance.randint(1, 4)):
            start = chance.randrange(len(content) + 1)
            other = chance.choice(
                [*words, b"", chance.randbytes(2), content[: chance.randrange(40)]]
            )
            content[start : start + chance.choice([0, 1, 1, 2, 30])] = other
        try:
            found = fp.read_fps(write(bytes(content)))
        except fp.FpsError:
            continue
        accepted += 1
        assert found.packed.shape == (len(found.ids), (found.num_bits + 7) // 8)
        assert packed or found.packed.tolist() == simply_parsed(content), content
    assert accepted > 100


@pytest.fixture
def real_files():
    folder = Path(os.environ.get("FOLDNORM_FPS_DIR", Path(__file__).parents[3] / "shared" / "fps"))
    if not folder.is_dir():
        pytest.skip("FOLDNORM_FPS_DIR does not name a folder with the real fingerprint files")
    return folder


def test_real_files(real_files, device):
    queries, targets, bare = (
        fp.read_fps(real_files / name)
        for name in ("chebi_queries.fps.gz", "chebi_rdmaccs.fps", "chembl_cyps.head.fps")
    )
    sizes = [(len(each), each.num_bits) for each in (queries, targets, bare)]
    assert sizes == [(154, 166), (2000, 166), (1000, 2048)]
    both = queries.packed.to(device), targets.packed.to(device)
    scores = fp.within(*both, 0.7).scores
    assert (len(scores), (scores == 0.7).sum()) == (5039, 110)
    best = fp.top_k(*both, 11).scores
    assert (best[:, 9] == best[:, 10]).sum() == 54


def as_fps(packed, prefix, header=""):
    return header + "".join(
        f"{bytes(row).hex()}\t{prefix}{i}\n" for i, row in enumerate(packed.tolist())
    )


def search(capfd, *arguments):
    status = main(["search", *map(str, arguments)])
    out, err = capfd.readouterr()
    return status, list(csv.reader(io.StringIO(out), delimiter="\t")), err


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


@pytest.mark.slow
def test_progress_on_a_terminal_and_a_reader_that_stops(write):
    path = write(as_fps(make_sets(3000, 0, 64, "cpu")[0], "é"))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "foldnorm", "search", path, "-k", "100", "--device", "cpu"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as child:
        assert child.stdout.readline().decode().startswith("é0\té")
        child.stdout.close()
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert child.returncode == 2
    assert b"searched 0 of 3,000 queries" in shown
    assert shown.endswith(b"foldnorm: cannot write to standard output: Broken pipe\r\n")
    assert b"Traceback" not in shown


def test_a_pipe_can_be_read():
    reading, writing = os.pipe()
    os.write(writing, SAVED_FORMS["gzip"])
    os.close(writing)
    assert_equal(fp.read_fps(f"/dev/fd/{reading}").packed[0], torch.tensor([0x51, 0x4C]).byte())
    os.close(reading)
