"""What each release stored opens whole, and gives the results that it gave then."""

from pathlib import Path

import pytest
import torch

import foldnorm
from foldnorm import fingerprints

from released.models import MODELS, results_of


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def folder(request):
    return request.param


def assert_as_then(model, folder):
    expected = torch.load(folder / "expected.pt")
    found = results_of(model, *expected["inputs"])
    for ours, then in zip(found, expected["results"], strict=True):
        # Another processor adds in another order.
        torch.testing.assert_close(ours, then, rtol=0, atol=1e-5 * then.abs().max().item())


def test_a_pickled_model(folder):
    model = torch.load(folder / "model.pt", weights_only=False)
    assert_as_then(model, folder)
    with foldnorm.plans.watch() as plans:
        for norm in model.patched:
            norm(torch.ones(2, 8, 2, 8))
    assert len(plans) == len(model.patched)
    restored = foldnorm.unpatch(model)
    assert sum(name.startswith("patched.") for name in restored) == len(model.patched)
    assert ("fused.norm" in restored) == hasattr(model, "fused")
    assert_as_then(model, folder)


def test_a_state_dict(folder):
    model = MODELS[folder.name]().eval()
    model.load_state_dict(torch.load(folder / "state_dict.pt"))
    assert_as_then(model, folder)


@pytest.mark.parametrize(
    ("name", "operator"), [("exported", "row_norm"), ("decomposed", "_row_norm_forward")]
)
def test_an_exported_program(folder, name, operator):
    program = torch.export.load(folder / f"{name}.pt2")
    assert getattr(torch.ops.foldnorm, operator).default in {n.target for n in program.graph.nodes}
    assert_as_then(program.module(), folder)


def test_fingerprints(folder):
    read, nearest, matches = torch.load(folder / "fingerprints.pt", weights_only=False)
    assert (read.ids, read.num_bits) == ([f"m{i}" for i in range(9)], 64)
    for found, then in [
        (fingerprints.top_k(read.packed, read.packed, 3), nearest),
        (fingerprints.within(read.packed, read.packed, 0.35), matches),
    ]:
        assert type(found) is type(then)
        torch.testing.assert_close(found, then, rtol=0, atol=0)


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parent.glob("*/library.fpl")), ids=lambda path: path.parent.name
)
def test_a_library(file):
    pickled, hits, clusters = torch.load(file.with_suffix(".pt"), weights_only=False)
    for library in (pickled, fingerprints.Library.open(file)):
        assert (list(library.ids), library.num_bits) == ([f"m{i}" for i in range(9)], 64)
        assert library.metadata["type"] == "random"
        found = library.search(None, k=3)
        assert (found.target_ids, list(found.scores)) == (hits.target_ids, list(hits.scores))
        torch.testing.assert_close(fingerprints.butina(library.packed, 0.35), clusters)
