"""The backend, `fuse_in_compile`, and patched models under `torch.compile`."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import foldnorm

from common.oracle import channels_last
from fusing.oracle import assert_same, kernel_calls, perturbed, stack, step
from fusing.test_patterns import FOUND, LEFT, ROWS, VECTOR, inputs_of


@pytest.fixture(autouse=True)
def _fresh_compiler(full_precision):
    torch._dynamo.reset()
    yield
    foldnorm.fuse_in_compile(False)


@pytest.fixture
def without_code_generation(monkeypatch):
    """The rewritten graph still passes through AOTAutograd, in a tenth of the time."""
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(
        "torch._inductor.compile", lambda graph, inputs, _: aot_eager(graph, inputs)
    )


def convolutions(device):
    layers = [nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU(0.2, True)]
    layers += [nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Flatten()]
    return perturbed(nn.Sequential(*layers)).to(device)


def images(device, size=12):
    return channels_last(torch.randn(2, 3, size, size, device=device))


def same_step(ours, model, x):
    """A bias before a norm has a gradient of rounding errors alone, so all are taken together."""
    found, expected = step(ours, x), step(model, x)
    whole = [[each[0], torch.cat([g.flatten() for g in each[1:]])] for each in (found, expected)]
    assert_same(*whole)


@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "name", ["groups", "leaky", "silu", "ours", "tanimoto", "tanimoto with one eps"]
)
def test_what_is_rewritten(name, dynamic, device):
    function, shapes, _ = FOUND[name]
    inputs = inputs_of(shapes, device)
    compiled = torch.compile(function, backend="foldnorm", dynamic=dynamic, fullgraph=True)
    assert_same(step(compiled, *inputs), step(function, *inputs))
    assert kernel_calls(step, compiled, *inputs) == 2


@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize("name", ["detached", "changed between", "partly without gradients"])
def test_what_is_left(name, device):
    inputs = inputs_of([ROWS, VECTOR], device)
    compiled = torch.compile(LEFT[name], backend="foldnorm")
    assert_same(step(compiled, *inputs), step(LEFT[name], *inputs))


@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize(("width", "calls"), [(768, 0), (4099, 1), (16384, 1)])
def test_a_lone_row_norm_is_left_to_inductor_unless_it_is_wide(width, calls, device):
    norm, x = nn.LayerNorm(width, device=device), torch.randn(3, width, device=device)
    assert kernel_calls(torch.compile(norm, backend="foldnorm"), x) == calls
    foldnorm.patch(norm)
    assert kernel_calls(torch.compile(norm, backend=lambda graph, _: graph), x) == calls
    assert kernel_calls(torch.compile(norm, backend="aot_eager"), x) == 1
    assert "foldnorm" in torch.export.export(norm, (x,), strict=True).graph_module.code


@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize("kind", ["EvoNorm2dB0", "EvoNorm2dB1", "EvoNorm2dS0", "EvoNorm2dS2"])
def test_timms_evo_norms_at_changing_sizes(kind, device):
    model = perturbed(getattr(pytest.importorskip("timm.layers"), kind)(8, groups=2)).to(device)
    compiled = torch.compile(copy.deepcopy(model), backend="foldnorm")
    for shape in ((2, 8, 4, 4), (3, 8, 5, 6), (1, 8, 4, 4)):
        x = torch.randn(shape, device=device)
        with foldnorm.plans.watch() as plans:
            found = step(compiled, x)
        assert_same([*found, *compiled.buffers()], [*step(model, x), *model.buffers()])
        assert len(plans) == 2


@pytest.mark.slow
@pytest.mark.parametrize("before", [lambda _: None, foldnorm.patch, foldnorm.fuse])
def test_convolutions_at_changing_sizes(before, device):
    model = convolutions(device)
    ours = copy.deepcopy(model)
    before(ours)
    compiled = torch.compile(ours, backend="foldnorm", mode="default", options=None)
    for size in (12, 9):
        same_step(compiled, model, images(device, size))
        assert kernel_calls(step, compiled, images(device, size)) == 4


@pytest.mark.slow
def test_a_transformer_under_autocast(device):
    model, x = stack(device), torch.randn(2, 5, 16, device=device)
    compiled = torch.compile(
        copy.deepcopy(model), backend="foldnorm", options={"epilogue-fusion": True}
    )
    with torch.autocast(device, torch.bfloat16):
        assert_same(step(compiled, x), step(model, x), roundings=2e5)
        assert kernel_calls(step, compiled, x) == 10  # all but the first norm and the last


@pytest.mark.slow
def test_checkpointing_and_graph_breaks(device):
    model, x = convolutions(device), images(device)

    def function(x):
        y = checkpoint(model[:3], x, use_reentrant=False)
        torch._dynamo.graph_break()
        return model[3:](y)

    compiled = torch.compile(function, backend="foldnorm")
    assert_same(step(compiled, x), step(function, x))
    assert kernel_calls(step, compiled, x) == 5


@pytest.mark.slow
@pytest.mark.cuda
def test_reduce_overhead():
    model, x = convolutions("cuda"), images("cuda")
    compiled = torch.compile(copy.deepcopy(model), backend="foldnorm", mode="reduce-overhead")
    for _ in range(3):
        same_step(compiled, model, x)
    assert kernel_calls(step, compiled, x) == 0  # the CUDA graphs hold them


@pytest.mark.slow
def test_fuse_in_compile_chains_and_is_undone(device):
    def function(x):
        return functional.silu(functional.group_norm(x, 3))

    x, seen = images(device), []
    with torch._inductor.config.patch(pre_grad_custom_pass=seen.append):
        for enabled in (True, True, False):
            torch._dynamo.reset()
            foldnorm.fuse_in_compile(enabled)
            compiled = torch.compile(function)
            assert kernel_calls(compiled, x) == enabled
            assert_same([compiled(x)], [function(x)])
        assert len(seen) == 3
        assert torch._inductor.config.pre_grad_custom_pass == seen.append
    foldnorm.fuse_in_compile()
    own = torch._inductor.config.pre_grad_custom_pass
    assert pickle.loads(pickle.dumps(own)).uuid() == own.uuid() is not None


@pytest.mark.slow
def test_the_backend_needs_no_import_and_fuse_needs_no_inductor():
    scripts = [
        "import torch\n"
        "torch.compile(torch.nn.GroupNorm(1, 2), backend='foldnorm')(torch.ones(2, 2))",
        "import sys; sys.modules['triton'] = None; import torch, foldnorm\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "f = lambda x: torch.nn.functional.layer_norm(x + x, (2,))\n"
        "assert foldnorm.explain(f, torch.ones(2, 2)).fused[0].took == ('add',)\n"
        "assert 'torch._inductor.compile_fx' not in sys.modules",
    ]
    for script in scripts:
        subprocess.run([sys.executable, "-c", script], check=True)
