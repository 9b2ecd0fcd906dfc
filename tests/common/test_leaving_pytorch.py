"""A trace and an ONNX file hold the plain formulas, and serve other sizes."""

import copy
import io

import pytest
import torch

import foldnorm

from common.every_operator import OPERATORS, make_inputs, make_operator
from fusing.oracle import assert_same, fused_twin, perturbed, stack

pytestmark = [
    pytest.mark.usefixtures("full_precision"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]

needs_tracer = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch has removed it")


def assert_traces(module, inputs, other_inputs):
    traced = torch.jit.trace(copy.deepcopy(module), tuple(inputs), check_trace=False)
    assert "foldnorm::" not in str(traced.inlined_graph)
    torch.jit.save(traced, file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    loaded.load_state_dict(module.state_dict())
    found, expected = ([each(*other_inputs), *each.buffers()] for each in (loaded, module))
    assert_same(found, expected)


def assert_exports(module, inputs, other_inputs, tmp_path, dynamo=True):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    path, names = tmp_path / "model.onnx", list("xy"[: len(inputs)])
    batch = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * len(inputs)}
    batch = batch if dynamo else {"dynamic_axes": {name: [0] for name in names}}
    torch.onnx.export(module.eval(), tuple(inputs), path, input_names=names, dynamo=dynamo, **batch)
    session = runtime.InferenceSession(path)
    given = {name: x.detach().numpy() for name, x in zip(names, other_inputs, strict=True)}
    assert_same([torch.from_numpy(session.run(None, given)[0])], [module(*other_inputs)])
    return {node.op_type for node in pytest.importorskip("onnx").load(path).graph.node}


@needs_tracer
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("samples", [1, 4])
def test_an_operator_traces(name, samples, device):
    module = make_operator(name, device)
    assert_traces(module, make_inputs(device), make_inputs(device, samples, height=7))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_exports_to_onnx(name, tmp_path):
    module = make_operator(name, "cpu")
    assert_exports(module, make_inputs("cpu"), make_inputs("cpu", samples=4), tmp_path)


# It cannot export PyTorch's RMSNorm either.
@pytest.mark.parametrize("name", [name for name in OPERATORS if not name.startswith("RMSNorm")])
def test_an_operator_exports_with_the_older_exporter(name, tmp_path):
    module = make_operator(name, "cpu")
    assert_exports(module, make_inputs("cpu"), make_inputs("cpu", 4), tmp_path, dynamo=False)


@needs_tracer
def test_a_fused_model_that_has_run_traces(device):
    model, x = fused_twin(stack(device)), torch.randn(2, 3, 16, device=device)
    model(x)
    assert_traces(model, [x], [torch.randn(5, 4, 16, device=device)])


@needs_tracer
def test_in_place_traces(device):
    def function(x):
        return foldnorm.layer_norm_(x * 2, x.shape[-1:])

    traced = torch.jit.trace(function, torch.randn(2, 8, device=device))
    x = torch.randn(3, 8, device=device)
    assert "foldnorm::" not in str(traced.graph)
    assert_same([traced(x)], [function(x)])


def test_onnx_gets_its_own_norms(tmp_path):
    model = torch.nn.Sequential(
        fused_twin(stack(depth=1)), foldnorm.nn.LayerNorm(16), foldnorm.nn.BatchNorm1d(3)
    )
    x = torch.randn(2, 3, 16)
    perturbed(model).eval()(x)
    kinds = assert_exports(model, [x], [torch.randn(5, 3, 16)], tmp_path)
    assert {"LayerNormalization", "BatchNormalization"} <= kinds
    assert "ReduceMean" not in kinds


def test_a_program_that_was_exported_before_goes_to_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    module, x = perturbed(foldnorm.nn.EvoNorm2dS0(8, 2)), torch.randn(2, 8, 3, 3)
    program = torch.export.export(module, (x,))
    assert "foldnorm" in program.graph_module.code
    torch.onnx.export(program, (), tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_same([torch.from_numpy(found)], [module(x)])
