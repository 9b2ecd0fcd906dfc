"""`foldnorm compare`: how it pairs files, keeps them apart, and tells bad ones why."""

import subprocess
import sys
from pathlib import Path

import pytest

from foldnorm.cli import main

from cli.compare.sources import (
    HEADER,
    LAYER_NORM,
    WEIGHT,
    assert_match,
    assert_mismatch,
    assert_refused,
    both,
    cases,
    model,
    reference,
)

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_a_file_without_model_new_is_fused(judge):
    assert_match(judge(reference("self.ln(x)", LAYER_NORM)), "fuses 1", "agree")
    by_hand = "x * (x.square().mean(-1, True) + 1e-6).rsqrt()"
    assert_match(judge(reference(by_hand)), "rms_norm", "agree")
    assert_refused(judge(reference("x + 1")), "nothing to fuse")


def test_solutions_go_with_the_reference_before_them(judge):
    right, wrong = (HEADER + model("ModelNew", each) for each in ("1 + x", "x + 2"))
    result = judge(reference("x + 1"), right, wrong, reference("x + 2"), wrong)
    assert result.status == 1
    assert [line.partition(" (")[0] for line in result.out.splitlines() if "against" in line] == [
        "file 1.py against file 0.py: match",
        "file 2.py against file 0.py: MISMATCH",
        "file 4.py against file 3.py: match",
    ]
    assert not result.err


def test_a_solution_sees_the_globals_of_its_reference(judge):
    assert_match(judge(reference("x + shift") + "shift = 3", model("ModelNew", "shift + x")))


def test_a_solution_cannot_set_its_own_test(judge):
    solution = model("ModelNew", "x + shift") + "shift = 4\nATOL = 9\n"
    solution += "def get_inputs(): return [torch.full([4], 1e9)]\n"
    assert_mismatch(judge(reference("x + shift") + "shift = 3", solution))


def test_reference_overrides_the_model_in_a_solution(judge):
    solution = both("x + 2", "x + 2")
    assert_match(judge(solution))
    assert_mismatch(judge("--reference", reference("x + 1"), solution))


def with_helper(folder, helper, source):
    folder.mkdir()
    (folder / "compared_helper.py").write_text(helper)
    (folder / "file.py").write_text("from compared_helper import shift\n" + source)
    return folder / "file.py"


def test_a_solution_gets_its_own_helper(judge, tmp_path):
    theirs = with_helper(tmp_path / "a", "shift = 1", reference("x + shift"))
    own = with_helper(tmp_path / "b", "shift = 2", model("ModelNew", "x + shift"))
    assert_mismatch(judge(theirs, own))
    del sys.modules["compared_helper"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    cases(
        absent=([Path("absent.py")], "no such file"),
        folder=([Path()], "is a folder"),
        syntax=(["def (\n"], "not valid Python"),
        incomplete=(["Model = None\n"], "does not define get_inputs"),
        solution_alone=([HEADER + model("ModelNew", "x")], "name its reference file"),
        no_solution=(["--reference", reference("x"), "x = 1\n"], "does not define ModelNew"),
        bare_input=([both("x", "x") + "get_inputs = lambda: torch.ones(1)"], "returns a Tensor"),
        no_module=([reference("x") + "ModelNew = dict"], "must make a torch.nn.Module"),
        other_shapes=([both("x", "x", WEIGHT, WEIGHT.replace("32", "5"))], "the same parameters"),
        no_output=([both("None", "None")], "nothing to compare"),
        only_nan=([both("x * torch.nan", "x * torch.nan")], "nothing but NaN"),
        opaque_output=([both("object()", "x")], "cannot be compared"),
        exits=([both("x", "sys.exit(0)")], "sys.exit(0)"),
        rtol=([both("x", "x"), "--rtol", "-1"], "--rtol is -1.0"),
        atol=([both("x", "x"), "--atol", "inf"], "--atol is inf"),
        timeout=([both("x", "x"), "--timeout", "0"], "--timeout is 0"),
        device=([both("x", "x"), "--device", "tpu"], "must be cpu, cuda or cuda:N"),
    ),
)
def test_bad_input_gets_one_line(judge, arguments, cause):
    result = judge(*arguments)
    assert_refused(result, cause)
    assert result.err.count("\n") == 1


def test_it_goes_on_after_a_bad_file(judge):
    result = judge(Path("absent.py"), both("x", "1 / 0"), both("x", "-x"), both("x", "x"))
    assert_refused(result, "no such file", "Traceback", "ZeroDivisionError")
    assert "MISMATCH" in result.out
    assert ": match" in result.out


def test_files_do_not_meet(command, tmp_path, device):
    source = both("x + 1", "x + shift")
    source += "library = torch.library.Library('mine', 'DEF')\n"  # as TORCH_LIBRARY(mine, m)
    right, wrong = (with_helper(tmp_path / f"{n}", f"shift = {n}", source) for n in (1, 2))
    result = command(right, wrong)
    assert_mismatch(result, f"{right}: match", f"{wrong}: MISMATCH")
    assert result.out.count("speed-up") == (2 if device == "cuda" else 1)  # only a match is timed


@pytest.mark.slow
def test_what_a_file_prints_is_no_verdict(tmp_path):
    path = tmp_path / "file.py"
    path.write_text(both("x", "-x") + "print('forged'); os.write(1, b'forged')")
    result = subprocess.run(
        [sys.executable, "-m", "foldnorm", "compare", "--device", "cpu", path],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 1
    assert "MISMATCH" in result.stdout
    assert "forged" not in result.stdout
    assert result.stderr.count("forged") == 2


@pytest.mark.parametrize(
    ("ending", "cause"),
    cases(
        exit=("sys.exit(0)", "called sys.exit(0)"),
        hard_exit=("os._exit(0)", "exited with status 0 before it had finished"),
        killed=("signal.raise_signal(signal.SIGKILL)", "killed by signal 9"),
        hangs_up=("os.closerange(3, 1024); time.sleep(60)", "hung up"),
    ),
)
def test_a_process_that_ends_early_is_no_success(command, ending, cause):
    result = command(HEADER + ending, both("x", "-x"))
    assert_refused(result, cause)
    assert "MISMATCH" in result.out


def test_a_file_that_hangs_is_stopped(command):
    assert_refused(command(HEADER + "time.sleep(60)", "--timeout", "0.5"), "in 0.5 seconds")


@pytest.mark.cuda
def test_a_model_that_waits_for_the_gpu_has_no_device_time(tmp_path, capsys):
    (tmp_path / "file.py").write_text(both("x + 1", "x + 1 + 0 * x.sum().item()"))
    assert main(["compare", "--device", "cuda", str(tmp_path / "file.py")]) == 0
    assert "device time  not measured" in capsys.readouterr().out


def test_the_lazy_example_matches(judge):
    assert_match(judge(EXAMPLES / "layer_norm.py"), "gradients    agree")


@pytest.mark.slow
def test_the_examples_match(command, device):
    result = command(*(EXAMPLES / f"{name}.py" for name in ("tanimoto", "layer_norm", "evo_norm")))
    assert result.status == 0, result
    assert result.out.count(": match") == result.out.count("gradients    agree") == 3
    assert result.out.count("speed-up") == (6 if device == "cuda" else 3)
