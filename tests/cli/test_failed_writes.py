"""A command whose output cannot be written says so in one line, fails, and harms no file."""

import json
import os
import resource
import subprocess
import sys
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import FileIO, TextIOWrapper

import pytest

from foldnorm.cli import main
from foldnorm.cli.bench import command, host, runner
from foldnorm.cli.bench.measure import Result

BENCH = ["bench", "--device=cpu", "--case=ln 4x64 float32", "--case=rms 4x64 float32"]


@pytest.fixture(autouse=True)
def measurements(monkeypatch, tmp_path):
    """Instant ones, which end with the error that a test appends."""
    errors = []

    def measure_all(cases, *_):
        for case in cases:
            yield Result(case, {"forward": {"floor": 1.0, "foldnorm": 1.1}})
            if errors:
                raise errors[0]

    monkeypatch.setattr(runner, "measure_all", measure_all)
    monkeypatch.setattr(host, "host_microseconds", lambda _: {"forward": {"module": 1.0}})
    monkeypatch.chdir(tmp_path)
    return errors


@pytest.fixture
def search(tmp_path):
    """One query with 500 hits, which are written at once."""
    (tmp_path / "a.fps").write_text("01\tquery\n")
    (tmp_path / "b.fps").write_text("01\n" * 500)
    return ["search", "a.fps", "b.fps", "-k500", "--device=cpu"]


@pytest.fixture(params=["json", "host", "plot"])
def saving(request, monkeypatch, tmp_path):
    """The arguments of a benchmark that replaces a file, and that file."""
    old = tmp_path / "old.svg"
    old.write_text("earlier")
    if request.param == "plot":
        pytest.importorskip("foldnorm.cli.bench.plot", exc_type=ImportError)
        monkeypatch.setattr(command, "_check_outputs", lambda *_: None)  # it asks for a GPU
    arguments = {
        "json": [*BENCH, "--json"],
        "host": ["bench", "--host", "--json"],
        "plot": ["bench", "--sweep=rows", "--elements=256", "--width=64", "--plot"],
    }[request.param]
    return [*arguments, old.name, "--force"], old


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return writing


def unbuffered(file):
    """As `python -u` makes standard output."""
    return TextIOWrapper(FileIO(file, "w"), write_through=True)


def assert_one_line(capsys, cause):
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    "arguments",
    [["info"], ["build"], ["--version"], ["search", "-h"], ["bench", "--list"], BENCH, None],
    ids=lambda arguments: " ".join(arguments[:2]) if arguments else "search",
)
@pytest.mark.parametrize("cause", ["No space left", "Broken pipe"])
def test_standard_output_that_fails(arguments, cause, search, capsys):
    # Closing it would fail, as Python's exit would, if anything were left in its buffer.
    with open(closed_pipe() if "pipe" in cause else "/dev/full", "w") as out, redirect_stdout(out):
        assert main(arguments or search) == 2
    assert_one_line(capsys, f"cannot write to standard output: {cause}")


def test_a_short_write_is_noticed(search, capsys):
    with unbuffered("hits.tsv") as out, redirect_stdout(out), files_of_at_most(1024):
        status = main(search)
    assert status == 2
    assert_one_line(capsys, "File too large")


def test_a_pipe_that_does_not_block_gets_every_row(search, tmp_path):
    (tmp_path / "a.fps").write_text("01\tquery\n" * 40)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    rows = []
    with open(reading) as pipe:
        reader = threading.Timer(0.2, lambda: rows.extend(pipe))
        reader.start()
        with unbuffered(writing) as out, redirect_stdout(out):
            status = main(search)
        reader.join()
    assert (status, len(rows)) == (0, 40 * 500)


def test_closed_streams(search, capsys):
    with redirect_stdout(None):
        assert main(["info"]) == 2
    assert_one_line(capsys, "it is closed")
    with redirect_stderr(None):
        assert main(search) == 0
        assert main(["search", "absent.fps"]) == 2
    assert len(capsys.readouterr().out.splitlines()) == 500


def test_the_error_itself_may_be_lost():
    with open("/dev/full", "w") as full, redirect_stdout(full), redirect_stderr(full):
        assert main(["info"]) == 2


def test_output_that_its_encoding_lacks_is_escaped(tmp_path):
    with open("table", "w", encoding="ascii") as out, redirect_stdout(out):
        assert main(BENCH) == 0
    assert "\\xb5s" in (tmp_path / "table").read_text()


def test_a_failed_write_keeps_the_old_file(saving, capsys):
    arguments, old = saving
    with files_of_at_most(20):
        status = main(arguments)
    assert (status, old.read_text(), os.listdir()) == (2, "earlier", [old.name])
    assert_one_line(capsys, "cannot write old.svg: File too large")


def test_an_interrupted_write_keeps_the_old_file(saving, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    arguments, old = saving
    monkeypatch.setattr(os, "fsync", interrupt)
    assert (main(arguments), old.read_text(), os.listdir()) == (2, "earlier", [old.name])
    assert_one_line(capsys, "interrupted")


def test_results_are_saved_although_the_table_is_lost(saving):
    arguments, old = saving
    with open("/dev/full", "w") as out, redirect_stdout(out):
        assert main(arguments) == 2
    assert old.read_text().startswith(("{", "<?xml"))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RuntimeError("out of\nmemory")], ids=repr)
def test_part_of_a_run_replaces_no_file(error, measurements, tmp_path, capsys):
    measurements.append(error)
    arguments = [*BENCH, "--json", "results.json", "--force"]
    assert main(arguments) == 2
    assert len(json.loads((tmp_path / "results.json").read_text())["results"]) == 1
    assert_one_line(capsys, "stopped after 1 of 2 cases")
    (tmp_path / "results.json").write_text("earlier")
    assert main(arguments) == 2
    assert (tmp_path / "results.json").read_text() == "earlier"
    assert_one_line(capsys, "results.json is unchanged")


def test_a_file_that_appears_during_the_run_is_kept(monkeypatch, tmp_path):
    def measure(_):
        (tmp_path / "results.json").write_text("another run's")
        return {"forward": {"module": 1.0}}

    monkeypatch.setattr(host, "host_microseconds", measure)
    assert main(["bench", "--host", "--json", "results.json"]) == 2
    assert (tmp_path / "results.json").read_text() == "another run's"


def test_a_replaced_file_keeps_its_link_and_mode(tmp_path):
    old, link = tmp_path / "old.json", tmp_path / "link.json"
    old.touch(0o600)
    link.symlink_to(old)
    assert main([*BENCH, "--json", str(link), "--force"]) == 0
    assert link.is_symlink()
    assert (old.stat().st_mode & 0o777, len(json.loads(old.read_text())["results"])) == (0o600, 2)


def test_a_pipe_is_written_and_not_replaced(capsys):
    reading, writing = os.pipe()
    assert main([*BENCH, "--json", f"/dev/fd/{writing}", "--force"]) == 0
    assert json.loads(os.read(reading, 1 << 16))["results"]
    os.close(reading)
    assert main([*BENCH, "--json", f"/dev/fd/{writing}", "--force"]) == 2
    os.close(writing)
    assert_one_line(capsys, "Broken pipe")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-u"]])
def test_the_status_of_the_process(flags, search):
    script = ["sh", "-c", 'ulimit -f 1; exec "$@" > hits.tsv', "sh"]
    ran = subprocess.run(
        [*script, sys.executable, "-B", *flags, "-m", "foldnorm", *search], capture_output=True
    )
    assert ran.returncode == 2
    assert ran.stderr == b"foldnorm: cannot write to standard output: File too large\n"
