"""Streams, graphs, threads and memory."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import foldnorm

from common.forcing import has_clusters
from common.oracle import channels_last
from image_norm.oracle import FAMILIES, make_image, make_module
from loss.oracle import logits_and_labels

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
    others = [
        foldnorm.tanimoto(x, y, 0),
        foldnorm.tanimoto(x, y, exact=True),
        foldnorm.dice_loss(output[None, :12], y[None, :12].argmax(1), activation="softmax"),
    ]
    return [
        *(each.detach() for each in (output, similarity, *others)),
        *torch.autograd.grad([each.sum() for each in (similarity, *others)], (x, y, weight, bias)),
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
    step(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(inputs)
    for _ in range(3):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step(inputs)))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(2, 64, 64, 64), (1, 32, 512, 512)], ids=str)
def test_image_norms_in_a_graph_on_a_side_stream(shape, last):
    model = torch.nn.Sequential(
        *(make_module(f, shape[1], 4, torch.float32, "cuda") for f in FAMILIES)
    )
    twin = copy.deepcopy(model)
    x = make_image(shape, torch.float32, "cuda", last)

    def train(module):
        leaves = [x.detach().requires_grad_(), *module.parameters()]
        output = module(leaves[0])
        return [output.detach(), *torch.autograd.grad(output, leaves, x), *module.buffers()]

    train(copy.deepcopy(model))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = train(twin)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, found, train(model)))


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
    gc.collect()  # or an earlier test's garbage could be freed during the call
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
            # Without clusters, few wide rows need partial sums, up to the manual's 2.25 MiB.
            assert temporary < max(x.nbytes * 0.6, 0 if has_clusters() else 2.25 * 2**20)


@pytest.mark.parametrize(
    ("left", "right", "dim", "last"),
    [
        ((8, 64, 56, 56), (8, 64, 56, 56), 1, False),
        ((8, 64, 56, 56), (8, 64, 56, 56), (0, 2, 3), False),
        ((8, 64, 56, 56), (8, 64, 56, 56), (2, 3), True),
        ((8, 64, 56, 56), (8, 64, 56, 56), None, True),
        ((8, 256, 56, 56), (1, 256, 1, 1), 1, True),
        ((20_000, 512), (1, 512), None, False),
        ((1, 1001), (20_000, 1001), None, False),
        ((100, 1, 512), (1, 200, 512), -1, False),
    ],
)
def test_tanimoto_neither_copies_nor_expands(left, right, dim, last):
    x, y = (torch.randn(shape, device="cuda").bfloat16() for shape in (left, right))
    leaves = [(channels_last(t) if last else t).requires_grad_() for t in (x, y)]
    expanded = 2 * torch.broadcast_shapes(left, right).numel()
    output, temporary = temporary_bytes(partial(foldnorm.tanimoto, *leaves, dim))
    assert temporary < expanded / 4
    _, temporary = temporary_bytes(
        partial(torch.autograd.grad, output, leaves, torch.ones_like(output))
    )
    assert temporary < expanded / 4


@pytest.mark.parametrize("last", [False, True])
def test_a_loss_allocates_only_its_gradient(last):
    logits, labels = logits_and_labels((2, 14, 96, 96, 96), torch.bfloat16, "cuda")
    logits = (channels_last(logits) if last else logits).requires_grad_()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    foldnorm.tanimoto_loss(logits, labels, activation="softmax").backward()
    assert torch.cuda.max_memory_allocated() - before < 1.03 * logits.nbytes


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("formula", FAMILIES)
@pytest.mark.parametrize("shape", [(16, 64, 56, 56), (1, 32, 512, 512), (32, 2048, 7, 7)], ids=str)
def test_an_image_norm_needs_no_temporary_and_no_synchronization(shape, formula, last):
    module = make_module(formula, shape[1], 32, torch.float32, "cuda")
    x = make_image(shape, torch.float32, "cuda", last).requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        output, forward = temporary_bytes(lambda: module(x))
        leaves = [x, *module.parameters()]
        _, backward = temporary_bytes(lambda: torch.autograd.grad(output, leaves, x.detach(), True))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert max(forward, backward) <= x.nbytes / 2


def test_a_stray_label_needs_no_synchronization():
    logits, labels = logits_and_labels((2, 3, 50), torch.float32, "cuda")
    labels[1, 7] = 2**40
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = foldnorm.dice_loss(logits.requires_grad_(), labels, activation="softmax")
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isnan()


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
