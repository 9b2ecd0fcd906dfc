import json

import pytest
import torch

from foldnorm.cli import main
from foldnorm.cli.bench import providers, suites
from foldnorm.cli.bench.cases import Case
from foldnorm.cli.bench.measure import Result


def test_random_cases_are_repeatable_and_cover_every_operator():
    cases = suites.random_sweep(200, 0)
    assert cases == suites.random_sweep(200, 0) != suites.random_sweep(200, 1)
    assert len({case.operator for case in cases}) == 12


def test_info_names_the_paths(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert "CPU tensors" in out
    assert ("CUDA kernels on" if torch.cuda.is_available() else "sees no GPU") in out


def test_bench_prints_a_table_and_writes_json(device, tmp_path, capsys):
    names = [
        "tanimoto 8x4x16 float32",
        "ln 8x64 bfloat16 params32",
        "add_rms 8x64 float16 residual32",
        "tanimoto 3x8x5x5 bfloat16 dim1 query nhwc",
        "tanimoto_loss 2x3x9x9 float16 labels8",
        "tanimoto_loss 2x3x9x9 float32 masks nhwc",
    ]
    path = tmp_path / "results.json"
    assert (
        main(
            [
                "bench",
                "--device",
                device,
                "--peers",
                "eager",
                "--json",
                str(path),
                *(f"--case={name}" for name in names),
            ]
        )
        == 0
    )
    out, err = capsys.readouterr()
    assert f"[3/6] measuring {names[2]}" in err
    for name, result in zip(names, json.loads(path.read_text())["results"], strict=True):
        assert out.count(name) == 2
        for mode in ("forward", "train"):
            times = result["microseconds"][mode]
            assert set(times) == {"foldnorm", "eager"} | ({"floor"} if device == "cuda" else set())
            assert min(times.values()) > 0


def test_bench_does_not_time_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(providers, "_ours", lambda case: lambda x, w: (x * w + 1,))
    assert main(["bench", "--peers", "none", "--case", "rms 4x64 float32"]) == 1
    assert "foldnorm failed on rms 4x64 float32" in capsys.readouterr().out


def test_bench_filters(capsys):
    assert main(["bench", "--list", "--sweep", "widths", "x4097 ", "x16 "]) == 0
    assert capsys.readouterr().out == "ln 4194304x16 bfloat16\nln 16380x4097 bfloat16\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nothing"], "no case contains 'nothing'"),
        (["--case", "ln 8 float32"], "is no case"),
        (["--peers", "apex"], "'apex' is no peer"),
        (["--device", "cuda:99"], "PyTorch sees"),
        (["--device", "tpu"], "must be cpu, cuda or cuda:N"),
        (["--json", "/no/such/folder/results.json"], "cannot write"),
        (["--json", __file__], "exists"),
        (["--plot", "new.png"], "needs --sweep"),
        (["--plot", "new.png", "--json", "./new.png"], "both name"),
    ],
)
def test_bench_refuses_before_it_measures(arguments, cause, capsys):
    assert main(["bench", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_bytes_of_a_case():
    case = Case.parse("add_ln 10x100 bfloat16 residual32")
    assert case.forward_bytes() == 1000 * (2 + 4 + 2 + 4) + 2 * 200
    assert case.backward_bytes() == 1000 * (4 + 2 + 4 + 2 + 4) + 3 * 200
    assert Case.parse("add_rms 10x100 float16").backward_bytes() == 1000 * 4 * 2 + 2 * 200


def test_a_sweep_is_drawn():
    plot = pytest.importorskip("foldnorm.cli.bench.plot", exc_type=ImportError)
    times = {"forward": {"floor": 1.0, "foldnorm": 1.1, "eager": 3.0}}
    by_rows = suites.row_sweep("ln", "float32", 1024, 64)
    assert [case.shape[0] for case in by_rows] == [1, 2, 4, 8, 16]
    for sweep, swept in (("rows", by_rows), ("widths", suites.width_sweep("ln", "float32", 1024))):
        drawn = plot.draw([Result(case, times) for case in swept], sweep, "A title", "png")
        assert drawn.startswith(b"\x89PNG")


@pytest.mark.slow
def test_bench_in_several_processes(capsys):
    own = ["--case", "ln 4x64 float32", "--case", "rms 4x64 float32"]
    assert main(["bench", "--device", "cpu", "--mode", "forward", "--jobs", "2", *own]) == 0
    out, err = capsys.readouterr()
    assert "ln 4x64" in out
    assert "rms 4x64" in out
    assert "[2/2] timing" in err
