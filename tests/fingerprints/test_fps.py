"""The FPS reader."""

import bz2
import gzip
import lzma
import os
import random
import time
from pathlib import Path

import pytest
import torch

from foldnorm import fingerprints as fp
from foldnorm.fingerprints import _text

from fingerprints.files import PLAIN, as_fps, writer
from fingerprints.oracle import assert_equal


@pytest.fixture
def write(tmp_path):
    return writer(tmp_path)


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
    "UTF-16, big end first": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "bzip2": bz2.compress(PLAIN.encode()),
    "xz": lzma.compress(PLAIN.encode("utf-16")),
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
        (b"BZh91AY&SY", 1, "cut short or damaged"),
        (lzma.compress(PLAIN.encode())[:-20] + bytes(20), 1, "cut short or damaged"),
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
    assert (len(scores), ((scores - 0.7).abs() < 1e-7).sum()) == (5039, 110)
    best = fp.top_k(*both, 11).scores
    assert (best[:, 9] == best[:, 10]).sum() == 54


def test_a_pipe_can_be_read():
    reading, writing = os.pipe()
    os.write(writing, SAVED_FORMS["gzip"])
    os.close(writing)
    assert_equal(fp.read_fps(f"/dev/fd/{reading}").packed[0], torch.tensor([0x51, 0x4C]).byte())
    os.close(reading)
