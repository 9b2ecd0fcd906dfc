"""Streams, graphs, threads and memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import foldnorm

pytestmark = pytest.mark.cuda

SHAPES = [(16, 16384), (4000, 768), (40, 4099), (3, 600_000), (40, 300_000)]


def make_inputs(rows, width):
    return [
        torch.randn(shape, device="cuda") for shape in [(rows, width), (rows, width), width, width]
    ]


def step(inputs):
    x, y, weight, bias = (t.detach().requires_grad_() for t in inputs)
    output = foldnorm.layer_norm(x, x.shape[1:], weight, bias)
    similarity = foldnorm.tanimoto(output, y)
    return [
        output.detach(),
        similarity.detach(),
        *torch.autograd.grad(similarity.sum(), (x, y, weight, bias)),
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_two_side_streams_at_once(shape):
    sets = [make_inputs(*shape) for _ in range(2)]
    expected = [step(inputs) for inputs in sets]
    streams = [torch.cuda.Stream() for _ in sets]
    torch.cuda.synchronize()
    found = []
    for _ in range(5):
        for inputs, stream in zip(sets, streams, strict=True):
            with torch.cuda.stream(stream):
                late = [torch.zeros_like(t) for t in inputs]
                torch.cuda._sleep(2_000_000)  # a kernel on any other stream would see the zeros
                found.append(step([a.copy_(b) for a, b in zip(late, inputs, strict=True)]))
    torch.cuda.synchronize()
    for index, results in enumerate(found):
        assert all(map(torch.equal, results, expected[index % 2]))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_graph_replayed_on_changed_data(shape):
    inputs = make_inputs(*shape)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(inputs)
    for _ in range(3):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step(inputs)))


def test_calls_from_new_threads():
    inputs = make_inputs(16, 16384)
    expected = step(inputs)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(step, [inputs] * 8):
            assert all(map(torch.equal, results, expected))


def test_the_tensors_device_is_used_and_the_current_one_kept():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = make_inputs(16, 16384)
    for found, expected in zip(step([t.to("cuda:1") for t in inputs]), step(inputs), strict=True):
        torch.testing.assert_close(found.to("cuda:0"), expected)
    assert torch.cuda.current_device() == 0


def temporary_bytes(call):
    """The call's result, and the most memory that it used beyond what that keeps."""
    torch.cuda.reset_peak_memory_stats()
    result = call()
    return result, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


@pytest.mark.parametrize(
    "shape",
    [
        (16, 16384),
        (512, 4096),
        (1024, 4099),
        (2048, 4096),
        (16384, 768),
        (64, 131072),
        (64, 262144),
        (4, 2_000_000),
    ],
)
def test_no_temporary_of_the_inputs_size(shape):
    x, y, weight, bias = (t.bfloat16().requires_grad_() for t in make_inputs(*shape))
    for call, leaves in [
        (lambda: foldnorm.layer_norm(x, shape[1], weight, bias), (x, weight, bias)),
        (lambda: foldnorm.tanimoto(x, y), (x, y)),
    ]:
        output, temporary = temporary_bytes(call)
        assert temporary < x.nbytes / 8
        for gradient in (torch.randn_like(output), output.new_ones(()).expand_as(output)):
            _, temporary = temporary_bytes(
                partial(torch.autograd.grad, output, leaves, gradient, retain_graph=True)
            )
            assert temporary < x.nbytes * 0.6


def test_slices_of_a_qkv_tensor_are_not_copied():
    qkv = torch.randn(4, 512, 3, 8, 128, device="cuda", requires_grad=True)
    for rows in (qkv[:, :, 1], qkv[:, :, 1].flatten(2)):
        output, temporary = temporary_bytes(
            partial(foldnorm.rms_norm, rows, rows.shape[-1], out_dtype=torch.bfloat16)
        )
        assert temporary == 0
        _, temporary = temporary_bytes(
            partial(torch.autograd.grad, output, rows, torch.ones_like(output))
        )
        assert temporary < output.nbytes / 8
