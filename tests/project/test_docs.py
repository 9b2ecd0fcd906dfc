"""The manual: its samples run, its signatures are the code's, and its links lead somewhere."""

import gzip
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED_SAMPLES = sorted(ROOT.glob("tests/released/*/samples/*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language, pages=PAGES):
    return [
        pytest.param(page, id=str(page.relative_to(ROOT)))
        for page in pages
        if blocks(page, language)
    ]


@pytest.mark.parametrize("page", pages_with("python", PAGES + RELEASED_SAMPLES))
def test_samples_run(page, tmp_path, monkeypatch):
    source = "\n".join(blocks(page, "python"))
    for optional in ("timm", "rdkit"):
        if optional in source:
            pytest.importorskip(optional)
    monkeypatch.chdir(tmp_path)
    exec(compile(source, page.name, "exec"), {})


def write_files_of_commands(folder):
    molecules = [f"{'C' * n}{end}" for n in (1, 4) for end in ("O", "N", "Cl", "c1ccccc1", "(=O)O")]
    lines = "".join(f"{smiles} m{i}\n" for i, smiles in enumerate(molecules))
    (folder / "queries.smi").write_text(lines)
    (folder / "vendor.smi.gz").write_bytes(gzip.compress(lines.encode()))
    (folder / "assay.csv").write_text("smiles,id\n" + lines.replace(" ", ","))
    (folder / "library.fps").write_text("#FPS1\n0f\tone\n0f\ttwo\n")
    for name in ("examples", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("problem", "first", "second", "model"):
        shutil.copy(ROOT / "examples/layer_norm.py", folder / f"{name}.py")


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_run(page, tmp_path):
    """`make` runs this test, ctest the commands of CMake, and test_install.py those of pip."""
    pytest.importorskip("rdkit")
    write_files_of_commands(tmp_path)
    variables = os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path)}
    if not torch.cuda.is_available():
        variables["TORCH_CUDA_ARCH_LIST"] = "9.0"
    functions = (
        f'python() {{ "{sys.executable}" "$@"; }}; foldnorm() {{ python -m foldnorm "$@"; }}'
    )
    for line in "".join(blocks(page, "sh")).splitlines():
        command = line.partition(" #")[0].strip()
        if not command or command.startswith(("make ", "cmake ", "pip ")):
            continue
        if not torch.cuda.is_available():  # these time a card
            if command.startswith("python benchmarks/"):
                command += " --help"
            elif command.startswith("foldnorm bench"):
                command += " --list"
        script = f"set -o pipefail; {functions}; {command}"
        subprocess.run(["bash", "-c", script], cwd=tmp_path, env=variables, check=True)


@pytest.mark.parametrize("page", pages_with("text"))
def test_signatures(page):
    written = re.findall(r"(foldnorm[\w.]+)\((.*?)\)", "".join(blocks(page, "text")), re.DOTALL)
    assert written
    for name, arguments in written:
        real = inspect.signature(pkgutil.resolve_name(name)).parameters
        words = [word.strip().partition("=") for word in arguments.split(",")]
        defaults = {word: value for word, _, value in words if word not in ("*", "...", "")}
        assert [each for each in real if each in defaults] == list(defaults), name
        for each, value in defaults.items():
            assert real[each].default == (eval(value) if value else inspect.Parameter.empty), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
