"""examples/cosine.py: a user's operator, compiled from the installed headers."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from common.oracle import assert_accurate, shifted
from tanimoto.oracle import related_pair

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("own operator")]

EXAMPLE = Path(__file__).parents[2] / "examples" / "cosine.py"


@pytest.fixture(scope="module")
def _build_environment(tmp_path_factory):
    from torch.utils.cpp_extension import CUDA_HOME

    if CUDA_HOME is None or torch.version.cuda is None:
        pytest.skip("needs nvcc, and a PyTorch with CUDA")
    with pytest.MonkeyPatch.context() as patch:
        if "TORCH_EXTENSIONS_DIR" not in os.environ:
            patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("built")))
        if not torch.cuda.is_available():
            patch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
        yield


@pytest.fixture(scope="module")
def cosine(_build_environment):
    return runpy.run_path(str(EXAMPLE))["cosine"]


# Streamed, tiled, in a cluster, and split.
@pytest.mark.parametrize(
    "shape", [(2, 50, 256), (300, 37), (3, 30_001), (2, 1_000_000), (5,), (0, 8)]
)
@pytest.mark.parametrize("offset", [0, 1])
def test_values_and_gradients(cosine, shape, offset, dtype, device):
    x, y = related_pair(shape, dtype, device)
    leaves = [shifted(x, offset).requires_grad_(), y.requires_grad_()]
    exact = [each.detach().double().requires_grad_() for each in leaves]
    found, expected = cosine(*leaves), functional.cosine_similarity(*exact, -1)
    assert_accurate(found, expected)
    incoming = 1000 * torch.randn_like(found)
    gradients = torch.autograd.grad(found, leaves, incoming)
    for ours, theirs in zip(
        gradients, torch.autograd.grad(expected, exact, incoming.double()), strict=True
    ):
        assert_accurate(ours, theirs)


def test_it_compiles_into_one_graph(cosine, device):
    x, y = related_pair((6, 40), torch.float32, device)
    x.requires_grad_()
    compiled = torch.compile(
        lambda x, y: cosine(x.T, y.T).sum(), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    results = [compiled(x, y), functional.cosine_similarity(x, y, 0).sum()]
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, x)] for each in results))


def test_wrong_use_names_its_cause(cosine):
    x = torch.randn(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="must have one shape"):
        cosine(x, x[0])
    with pytest.raises(RuntimeError, match="both must be float32"):
        cosine(x, x.half())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(cosine(x, x).sum(), x, create_graph=True)


def test_the_inner_operators_check_their_arguments(cosine):
    x = torch.randn(2, 8)
    with pytest.raises(RuntimeError, match="must have one shape"):
        torch.ops.examples.cosine_forward(x, x[0], 0.0, True)
    with pytest.raises(RuntimeError, match="one value and 3 for each row"):
        torch.ops.examples.cosine_backward(x[:, 0], x, x, x[:, :2], 0.0, True, True)
    shrunk = x.clone()
    shrunk.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match=r"y has shape .* storage was freed"):
        cosine(x, shrunk)


EDIT = """
import pathlib, sys
import pytest, torch

source = pathlib.Path(sys.argv[1]).read_text()
exec(source)
devices = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
pairs = [torch.rand(2, 3, 30_001, device=each, requires_grad=True) for each in devices]
before = [cosine(*pair) for pair in pairs]
slopes = [torch.autograd.grad(cosine(*pair).sum(), pair)[0] for pair in pairs]

# The formula is doubled, and a name outside the library's namespace is added.
source = source.replace("return 1 / (", "return 2 / (")
wrong = 'foldnorm::TorchSimilarity<kWrong>::define(m, "other::name");'
source = source.replace("TORCH_LIBRARY(", "const foldnorm::Similarity kWrong{};\\nTORCH_LIBRARY(")
exec(source.replace('cosine"); }', f'cosine"); {wrong} }}'))
for pair, old, old_slopes in zip(pairs, before, slopes):
    new = cosine(*pair)
    torch.testing.assert_close(new, 2 * old)
    new_slopes = torch.autograd.grad(new.sum(), pair)[0]
    torch.testing.assert_close(new_slopes, 2 * old_slopes, rtol=1e-5, atol=0)
    with pytest.raises(RuntimeError, match="was built again"):
        old.sum().backward()
"""


@pytest.mark.usefixtures("_build_environment")
def test_an_edited_operator_replaces_the_first():
    ran = subprocess.run([sys.executable, "-c", EDIT, EXAMPLE], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "could not define other::name" in ran.stderr
    assert "Overriding" not in ran.stderr


FOR_AN_OLDER_CARD = """
import runpy, sys, torch

cosine = runpy.run_path(sys.argv[1])["cosine"]
for shape in [(128, 4096), (32, 8192), (4, 65536), (32, 2**20)]:  # a block, clusters, and a split
    x, y = torch.rand(2, *shape, device="cuda")
    expected = torch.cosine_similarity(x.double(), y.double())
    torch.testing.assert_close(cosine(x, y), expected.float())
"""


@pytest.mark.cuda
def test_an_operator_that_was_built_for_an_older_card(tmp_path):
    settings = {"TORCH_CUDA_ARCH_LIST": "7.5+PTX", "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    command = [sys.executable, "-c", FOR_AN_OLDER_CARD, EXAMPLE]
    ran = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
