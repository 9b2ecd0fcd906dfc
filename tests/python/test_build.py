"""The binding's cache. To save time, a stand-in compiler copies the real binding, slowly."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from foldnorm import _build

pytestmark = pytest.mark.slow

USE = "import foldnorm, torch; print(foldnorm.tanimoto(torch.ones(4), torch.ones(4)).item())"


@pytest.fixture
def cache(tmp_path):
    calls, hold, compiler = (tmp_path / name for name in ("calls", "hold", "compiler"))
    compiler.write_text(
        f"""#!/bin/sh
while [ "$1" != -o ]; do shift; done
head -c 1000 '{_build.build()}' > "$2"
echo called >> '{calls}'
sleep 2
while [ -e '{hold}' ]; do sleep 0.1; done
cp '{_build.build()}' "$2"
"""
    )
    compiler.chmod(0o755)
    folder = tmp_path / "a cache"

    def start(*arguments, **variables):
        environment = (
            os.environ | {"FOLDNORM_CACHE_DIR": str(folder), "CXX": str(compiler)} | variables
        )
        return subprocess.Popen(
            [sys.executable, *(arguments or ("-c", USE))],
            env=environment,
            text=True,
            start_new_session=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def count():
        return len(calls.read_text().split()) if calls.exists() else 0

    return SimpleNamespace(start=start, compilations=count, hold=hold, folder=folder)


def finish(process):
    return process.communicate(timeout=300)


def test_eight_processes_compile_once_and_a_later_one_not_at_all(cache):
    outputs = [finish(process) for process in [cache.start() for _ in range(8)]]
    assert [out for out, _ in outputs] == ["1.0\n"] * 8
    assert sum("compiling the binding" in err for _, err in outputs) == cache.compilations() == 1
    out, err = finish(cache.start(CXX="/no/such/compiler"))
    assert out == "1.0\n"
    assert "foldnorm" not in err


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


def test_the_first_call_may_come_from_compiled_code(cache):
    program = (
        "import foldnorm, torch;"
        "f = torch.compile(foldnorm.tanimoto, fullgraph=True, backend='eager');"
        "print(f(torch.ones(4), torch.ones(4)).item())"
    )
    assert finish(cache.start("-c", program))[0] == "1.0\n"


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
