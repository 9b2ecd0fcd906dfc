"""Every operator in each of PyTorch's ways to run a model, beside plain eager."""

import copy
import io
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import foldnorm

from common.every_operator import OPERATORS, make_inputs, make_operator, train_step

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(params=OPERATORS)
def name(request):
    torch.compiler.reset()
    return request.param


def twins(name, device):
    module = make_operator(name, device)
    return module, copy.deepcopy(module)


@pytest.mark.slow
def test_one_inductor_graph_serves_any_size(name, device):
    module, twin = twins(name, device)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for samples, height in [(3, 5), (7, 11)]:
            inputs = make_inputs(device, samples, height)
            assert_close(train_step(compiled, inputs), train_step(module, inputs))


@pytest.mark.slow
@pytest.mark.cuda
def test_reduce_overhead_records_cuda_graphs(name):
    module, twin = twins(name, "cuda")
    compiled = torch.compile(twin, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = make_inputs("cuda")
        with foldnorm.plans.watch() as plans:
            found = train_step(compiled, inputs)
        assert_close(found, train_step(module, inputs))
    assert not plans, "the last step should have been a replay"


@pytest.mark.cuda
def test_a_cuda_graph_replays_on_changed_data(name):
    module, twin = twins(name, "cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        inputs = make_inputs("cuda")
        for each in (module, twin):
            train_step(each, inputs)
    with torch.cuda.graph(graph, stream=stream):
        found = train_step(twin, inputs)
    for _ in range(2):
        fresh = make_inputs("cuda")
        with torch.no_grad():
            torch._foreach_copy_(inputs, fresh)
        graph.replay()
        torch.testing.assert_close(found, train_step(module, fresh), rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_runs_at_other_sizes(name, strict, device):
    module, twin = twins(name, device)
    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        twin, tuple(make_inputs(device)), dynamic_shapes=(sizes, sizes), strict=strict
    )
    assert "foldnorm" in program.graph_module.code
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    inputs = make_inputs(device, 4, 7)
    expected = module(*inputs)
    assert_close(torch.export.load(file).module()(*inputs), expected)
    assert_close(program.run_decompositions().module()(*inputs), expected)


def test_inference_mode(name, device):
    module, twin = twins(name, device)
    inputs = make_inputs(device)
    with torch.inference_mode():
        found = twin(*(each.clone() for each in inputs))
        made_here = copy.deepcopy(module)(*inputs)
    expected = module(*inputs)
    assert_close([found, made_here, *twin.buffers()], [expected, expected, *module.buffers()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant, device):
    module, twin = twins(name, device)
    inputs = make_inputs(device)
    checkpoint(twin, *inputs, use_reentrant=reentrant).sin().sum().backward()
    found = [each.grad for each in (*inputs, *twin.parameters())]
    assert_close(found, train_step(module, inputs)[1 : 1 + len(found)])


@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"]
)
def test_the_meta_device_gives_the_real_forms(name, layout):
    module, twin = twins(name, "cpu")
    inputs = [each.contiguous(memory_format=layout) for each in make_inputs("cpu")]
    found = train_step(twin.to("meta"), [each.to("meta") for each in inputs])
    expected = train_step(module, inputs)
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in expected]
    assert found[0].stride() == expected[0].stride()


def test_gradcheck(name):
    module = make_operator(name, "cpu").double()
    inputs = [each.detach().double().requires_grad_() for each in make_inputs("cpu", 2, 1)]
    assert torch.autograd.gradcheck(module, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(module, inputs, fast_mode=True)


class SeeingCasts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.casts = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.casts += function is torch.ops.aten._to_copy.default
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kind", "sizes"), [("LayerNorm", [8]), ("RMSNorm", [8]), ("GroupNorm", [2, 8])]
)
def test_autocast_gives_pytorchs_dtype_without_a_cast(kind, sizes, half, device):
    ours, theirs = (getattr(home, kind)(*sizes, device=device) for home in (foldnorm.nn, torch.nn))
    x = torch.randn(3, 8, 5, 8, device=device, dtype=half, requires_grad=True)
    with torch.autocast(device, half):
        with SeeingCasts() as mode:
            found = ours(x)
            torch.autograd.grad(found, (x, ours.weight), torch.ones_like(found))
        expected = theirs(x)
    assert mode.casts == 0
    torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=["jagged", "strided"])
def test_nested_input(layout, device):
    parts = [torch.randn(length, 8, device=device, requires_grad=True) for length in (3, 5)]
    nested = torch.nested.as_nested_tensor(parts, layout=layout)
    module = make_operator("LayerNorm", device).inner
    output, total = foldnorm.add_layer_norm(nested, nested, 8, module.weight, module.bias)
    found = [*(module(nested) + nested).unbind(), *(output * total).unbind()]
    expected = [module(part) + part for part in parts] + [module(2 * p) * 2 * p for p in parts]
    assert_close(found, expected)
    leaves = [*parts, module.weight]
    assert_close(
        *(torch.autograd.grad(torch.cat(ys).sin().sum(), leaves) for ys in (found, expected))
    )
    with pytest.raises(ValueError, match="regular last dimensions"):
        foldnorm.layer_norm(nested, (2, 3, 8))
