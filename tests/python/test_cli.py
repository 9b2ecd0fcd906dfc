import json
from pathlib import Path

import pytest
import torch

from foldnorm.bench import providers, suites
from foldnorm.bench.cases import Case
from foldnorm.bench.measure import Result
from foldnorm.cli import main

EXAMPLES = [
    str(path)
    for path in sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
    if "class ModelNew" in path.read_text() and "load_inline" not in path.read_text()
]

MODELS = """
import torch, foldnorm

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        torch.nn.init.normal_(self.norm.weight)
    def forward(self, x, shift):
        return self.norm(x) + shift

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.renamed = foldnorm.nn.LayerNorm({width})
    def forward(self, x, shift):
        return {forward}

def get_inputs(): return [torch.randn(4, 32), 10.0]
def get_init_inputs(): return [32]
"""


@pytest.fixture
def models(tmp_path):
    def write(forward, width="width"):
        path = tmp_path / "my models.py"
        path.write_text(MODELS.format(forward=forward, width=width))
        return str(path)

    return write


def test_the_examples_match(device, capsys):
    assert main(["compare", "--device", device, *EXAMPLES]) == 0
    out = capsys.readouterr().out
    assert out.count(": match") == out.count("wall time") == len(EXAMPLES) >= 2
    assert out.count("speed-up") == len(EXAMPLES) * (2 if device == "cuda" else 1)


@pytest.mark.parametrize(
    ("forward", "status"),
    [
        ("self.renamed(x) + shift", 0),
        ("foldnorm.layer_norm_(x, 32, self.renamed.weight) + shift", 0),
        ("self.renamed(x) + shift + 0 * x.sum().item()", 0),
        ("self.renamed(x) + shift * 1.01", 1),
        ("self.renamed(x) * torch.nan", 1),
        ("(self.renamed(x) + shift)[None]", 1),
        ("(self.renamed(x) + shift).double()", 1),
        ("None", 1),
        ("1 / 0", 2),
    ],
)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_compare_judges(models, forward, status, device, capsys):
    assert main(["compare", "--device", device, models(forward)]) == status
    assert ("MISMATCH" in capsys.readouterr().out) == (status == 1)


def test_compare_takes_a_tolerance(models):
    assert main(["compare", "--rtol", "0.1", models("self.renamed(x) + shift * 1.01")]) == 0


def test_a_file_states_its_own_tolerance(models, capsys):
    path = Path(models("self.renamed(x) + 1.01 * shift"))
    text = path.read_text()
    path.write_text(text + "ATOL = 0.2")
    assert main(["compare", str(path)]) == 0
    assert "atol 0.2" in capsys.readouterr().out
    assert main(["compare", "--atol", "0", str(path)]) == 1
    path.write_text(text + "RTOL = 'loose'")
    assert main(["compare", str(path)]) == 2
    assert "RTOL is 'loose'" in capsys.readouterr().err


def test_compare_goes_on_after_a_bad_file(models, tmp_path, capsys):
    (tmp_path / "empty.py").write_text("Model = None")
    files = [
        str(tmp_path / "absent.py"),
        str(tmp_path / "empty.py"),
        str(tmp_path),
        models("x", 5),
        EXAMPLES[0],
    ]
    assert main(["compare", *files]) == 2
    out, err = capsys.readouterr()
    for cause in (
        "no such file",
        "does not define get_inputs",
        "is a folder",
        "cannot have the same parameters",
    ):
        assert cause in err
    assert ": match" in out


def test_compare_patches_a_file_without_model_new(tmp_path, device, capsys):
    path = tmp_path / "model.py"
    source = MODELS.format(forward="x", width=1).replace("ModelNew", "Unused")
    path.write_text(source)
    assert main(["compare", "--device", device, str(path)]) == 0
    out = capsys.readouterr().out
    assert "patched 1 and skipped 0" in out
    assert ": match" in out
    path.write_text(source.replace("torch.nn.LayerNorm", "torch.nn.BatchNorm1d"))
    assert main(["compare", "--device", device, str(path)]) == 2
    assert "no norm to patch" in capsys.readouterr().err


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


def test_a_sweep_is_drawn(tmp_path):
    plot = pytest.importorskip("foldnorm.bench.plot", exc_type=ImportError)
    times = {"forward": {"floor": 1.0, "foldnorm": 1.1, "eager": 3.0}}
    by_rows = suites.row_sweep("ln", "float32", 1024, 64)
    assert [case.shape[0] for case in by_rows] == [1, 2, 4, 8, 16]
    for sweep, swept in (("rows", by_rows), ("widths", suites.width_sweep("ln", "float32", 1024))):
        plot.draw([Result(case, times) for case in swept], sweep, "A title", tmp_path / "plot.png")
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_bench_in_several_processes(capsys):
    own = ["--case", "ln 4x64 float32", "--case", "rms 4x64 float32"]
    assert main(["bench", "--device", "cpu", "--mode", "forward", "--jobs", "2", *own]) == 0
    out, err = capsys.readouterr()
    assert "ln 4x64" in out
    assert "rms 4x64" in out
    assert "[2/2] timing" in err
