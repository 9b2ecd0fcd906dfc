"""The binding's cache. To save time, a stand-in compiler copies the real binding."""

import os
import pwd
import signal
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import pytest
import torch

import foldnorm
from foldnorm import _build
from foldnorm._target import PREBUILT

USE = "import foldnorm, torch; print(foldnorm.tanimoto(torch.ones(4), torch.ones(4)).item())"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    if _build.build().parent.name == PREBUILT:
        pytest.skip("the installed wheel has a binding, so the cache is not used")
    calls, hold, compiler = (tmp_path / name for name in ("calls", "hold", "compiler"))
    compiler.write_text(
        f"""#!/bin/sh
while [ "$1" != -o ]; do shift; done
head -c 1000 '{_build.build()}' > "$2"
echo called >> '{calls}'
while [ -e '{hold}' ]; do sleep 0.1; done
cp '{_build.build()}' "$2"
"""
    )
    compiler.chmod(0o755)
    folder = tmp_path / "a cache"
    monkeypatch.setenv("FOLDNORM_CACHE_DIR", str(folder))
    monkeypatch.setenv("CXX", str(compiler))

    def start(*arguments, **variables):
        return subprocess.Popen(
            [sys.executable, *(arguments or ("-c", USE))],
            env=os.environ | variables,
            text=True,
            start_new_session=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def count():
        return len(calls.read_text().split()) if calls.exists() else 0

    return SimpleNamespace(start=start, compilations=count, calls=calls, hold=hold, folder=folder)


@pytest.fixture
def homeless(cache, tmp_path, monkeypatch):
    """A user without HOME and without a passwd entry. Gives the temporary folder."""
    for name in ("FOLDNORM_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    folder = tmp_path / "tmp"
    folder.mkdir()
    folder.chmod(0o1777)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def finish(process):
    try:
        return process.communicate(timeout=300)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise


@pytest.mark.slow
def test_eight_processes_compile_once_and_a_later_one_not_at_all(cache):
    cache.hold.touch()
    processes = [cache.start() for _ in range(8)]
    first_lines = [process.stderr.readline() for process in processes]
    cache.hold.unlink()
    outputs = [finish(process) for process in processes]
    assert [out for out, _ in outputs] == ["1.0\n"] * 8
    assert sum("compiling the binding" in line for line in first_lines) == cache.compilations() == 1
    out, err = finish(cache.start(CXX="/no/such/compiler"))
    assert out == "1.0\n"
    assert "foldnorm" not in err


@pytest.mark.slow
@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["python_alone", "compiler_too"])
def test_a_killed_build_blocks_nobody(cache, kill):
    cache.hold.touch()
    victim = cache.start()
    deadline = time.monotonic() + 120
    while cache.compilations() == 0 and time.monotonic() < deadline:
        time.sleep(0.05)
    kill(victim.pid, signal.SIGKILL)
    finish(victim)
    cache.hold.unlink()
    assert finish(cache.start())[0] == "1.0\n"
    assert cache.compilations() == 2
    assert not list(cache.folder.glob("*/unfinished-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    ["foldnorm.tanimoto", "lambda x, y: torch.ops.foldnorm.tanimoto(x, y, None, 0.0, False)"],
)
def test_the_first_call_may_come_from_compiled_code(function, cache):
    program = (
        "import foldnorm, torch;"
        f"f = torch.compile({function}, fullgraph=True, backend='eager');"
        "print(f(torch.ones(4), torch.ones(4)).item())"
    )
    assert finish(cache.start("-c", program))[0] == "1.0\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "/no/such/compiler"}, "found no '/no/such/compiler'"),
        ({"CXX": "false"}, "could not compile its PyTorch binding"),
        ({"FOLDNORM_CACHE_DIR": f"{os.devnull}/cache"}, "Set FOLDNORM_CACHE_DIR"),
    ],
)
def test_a_failed_build_says_why(cache, variables, message):
    process = cache.start("-m", "foldnorm", "build", **variables)
    _, err = finish(process)
    assert process.returncode == 2
    assert message in err
    assert "Traceback" not in err
    assert not list(cache.folder.glob("*/*.so"))


@pytest.mark.parametrize(
    "damaged",
    [
        lambda whole: whole[: len(whole) // 2],
        lambda whole: b"",
        lambda whole: whole[:4096] + bytes(4096) + whole[8192:],
    ],
    ids=["truncated", "empty", "zeroed"],
)
def test_a_damaged_library_is_rebuilt(damaged, cache):
    library = _build.build()
    whole = library.read_bytes()
    library.write_bytes(damaged(whole))
    assert _build.build().read_bytes() == _build.build().read_bytes() == whole
    assert cache.compilations() == 2


@pytest.mark.slow
def test_a_damaged_library_is_not_loaded_on_import(cache):
    os.truncate(_build.build(), 100_000)
    out, err = finish(cache.start())
    assert out == "1.0\n"
    assert "is damaged" in err


@pytest.mark.parametrize("variables", [{}, {"HOME": os.devnull}, {"FOLDNORM_CACHE_DIR": "~/x"}])
def test_without_a_home_the_cache_is_temporary(variables, homeless, cache, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    umask = os.umask(0)
    try:
        library = _build.build()
    finally:
        os.umask(umask)
    assert library.parent.parent == homeless
    assert not (library.stat().st_mode | library.parent.stat().st_mode) & 0o022
    assert (_build.build(), cache.compilations()) == (library, 1)


@pytest.fixture(params=["open folder", "open file", "link", "owner"])
def expose(request, monkeypatch):
    """Lets another user change a cached library."""

    def expose(library):
        folder = library.parent
        if request.param == "link":
            folder.symlink_to(folder.rename(folder.with_name("elsewhere")))
        elif request.param == "owner":
            if os.geteuid() != 0:
                pytest.skip("only root can give a folder away")
            os.chown(folder, 12345, -1)
        else:
            (folder if "folder" in request.param else library).chmod(0o777)

    return expose


def test_a_cache_that_others_can_write_is_passed_over(expose, homeless, cache, monkeypatch):
    monkeypatch.setenv("FOLDNORM_CACHE_DIR", str(cache.folder))
    expose(_build.build())
    assert _build.build().parent.parent == homeless


def test_a_temporary_cache_that_others_can_write_is_refused(expose, homeless):
    expose(_build.build())
    with pytest.raises(_build.BuildError, match=r"another user could.*FOLDNORM_CACHE_DIR"):
        _build.build()


def test_a_temporary_folder_without_the_sticky_bit_is_refused(homeless):
    homeless.chmod(0o777)
    with pytest.raises(_build.BuildError, match="another user could replace"):
        _build.build()


FORK_DURING_BUILD = """
import os, pathlib, signal, sys, threading, time
import foldnorm, torch

calls, hold = map(pathlib.Path, sys.argv[1:])
def use():
    print(foldnorm.tanimoto(torch.ones(4), torch.ones(4)).item(), flush=True)

threading.Thread(target=use).start()
while not calls.exists():
    time.sleep(0.01)
if os.fork() == 0:
    sys.exit()  # runs the parent's exit handlers
os.wait()
if os.fork() == 0:
    signal.alarm(30)
    use()
    os._exit(0)
hold.unlink()
os.wait()
"""


def test_a_fork_during_the_build(cache):
    cache.hold.touch()
    out, err = finish(cache.start("-c", FORK_DURING_BUILD, cache.calls, cache.hold))
    assert out.count("1.0") == 2, err
    assert cache.compilations() == 1


def test_an_operator_is_built_at_its_lookup_and_not_on_import(cache):
    program = """
import foldnorm, inspect, os, torch
inspect.unwrap(torch.ops.foldnorm), repr(torch.ops.foldnorm), dir(torch.ops.foldnorm)
print(os.path.exists(os.environ["FOLDNORM_CACHE_DIR"]))
print(torch.ops.foldnorm.tanimoto(torch.ones(4), torch.ones(4), None, 0.0, False).item())
print(hasattr(torch.ops.foldnorm, "absent"))
"""
    out, err = finish(cache.start("-c", program))
    assert out.split() == ["False", "1.0", "False"], err


@pytest.mark.slow
def test_an_exported_program_loads_with_an_empty_cache(cache, tmp_path):
    module, x = foldnorm.nn.LayerNorm(4), torch.arange(4.0)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "norm.pt2")
    program = (
        "import foldnorm, sys, torch;"
        "print(torch.export.load(sys.argv[1]).module()(torch.arange(4.0)).tolist())"
    )
    out, err = finish(cache.start("-c", program, tmp_path / "norm.pt2"))
    assert out == f"{module(x).tolist()}\n", err
    assert cache.compilations() == 1
