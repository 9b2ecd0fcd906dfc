import os

import pytest
import torch

import foldnorm


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["f32", "f16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["layer", "rms"])
def norm(request):
    return request.param


@pytest.fixture
def opinfo():
    """PyTorch's own descriptions of its operators, by name."""
    pytest.importorskip("expecttest")
    # The import forbids setting torch.backends' flags, which later tests in this process do.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    assert not torch.backends.flags_frozen()
    return {each.name: each for each in op_db if not each.variant_test_name}


@pytest.fixture
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(int(os.environ.get("FOLDNORM_TEST_SEED", "0")))


def pytest_configure():
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # which share the cores
        torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))
    foldnorm._binding.load()  # here, where its message about compiling can be seen


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("needs a GPU" in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{count} GPU tests were skipped: PyTorch sees no GPU.", yellow=True
        )
