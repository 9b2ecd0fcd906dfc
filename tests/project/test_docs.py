"""The manual: its samples run, its signatures are the code's, and its links lead somewhere."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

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
