"""However a tensor lies, or changes between the passes, an operator works or names the cause."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foldnorm

from common.every_operator import OPERATORS, make_inputs, make_operator, train_step
from common.oracle import assert_accurate
from row_norm.oracle import exact_norm
from tanimoto.oracle import exact_tanimoto


def off_alignment(tensor):
    """A copy that starts one byte into its buffer, as a tensor mapped from a file can."""
    buffer = bytearray(tensor.nbytes + 1)
    moved = torch.frombuffer(buffer, dtype=tensor.dtype, offset=1).view(tensor.shape)
    assert moved.data_ptr() % tensor.element_size() != 0
    return moved.copy_(tensor.detach())


@pytest.mark.parametrize("name", OPERATORS)
def test_operands_that_are_not_aligned_to_their_elements(name):
    module, inputs = make_operator(name, "cpu"), make_inputs("cpu")
    state = {key: value.clone() for key, value in module.state_dict().items()}
    expected = train_step(module, inputs)
    module.load_state_dict({key: off_alignment(value) for key, value in state.items()}, assign=True)
    found = train_step(module, [off_alignment(each).requires_grad_() for each in inputs])
    torch.testing.assert_close(found, expected)


def test_labels_and_an_in_place_input_that_are_not_aligned():
    x, labels = torch.randn(4, 8), torch.randint(8, (4,))
    assert foldnorm.dice_loss(x, off_alignment(labels), activation="softmax") == foldnorm.dice_loss(
        x, labels, activation="softmax"
    )
    for target, weight in [(off_alignment(x), x[0]), (x.clone(), off_alignment(x[0]))]:
        assert torch.equal(foldnorm.layer_norm_(target, 8, weight), foldnorm.layer_norm(x, 8, x[0]))


# The shapes of two operands by the names that errors give them, and their call.
IMAGE = (2, 4, 3, 4)
CALLS = {
    "layer_norm": ({"input": IMAGE, "weight": (4,)}, lambda x, w: foldnorm.layer_norm(x, 4, w)),
    "layer_norm_2d": ({"input": IMAGE, "weight": (4,)}, foldnorm.layer_norm_2d),
    "group_norm": ({"input": IMAGE, "weight": (4,)}, lambda x, w: foldnorm.group_norm(x, 2, w)),
    "tanimoto": ({"x": IMAGE, "y": IMAGE}, foldnorm.tanimoto),
    "pairwise_tanimoto": ({"x": IMAGE, "y": IMAGE}, foldnorm.pairwise_tanimoto),
    "dice_loss": ({"input": IMAGE, "target": IMAGE}, foldnorm.dice_loss),
}


@pytest.fixture(params=[(name, which) for name in CALLS for which in (0, 1)], ids=str)
def call_with_a_victim(request, device):
    """A call, its operands, and one of those with its name."""
    shapes, call = CALLS[request.param[0]]
    given = {
        name: torch.rand(shape, device=device, requires_grad=True) for name, shape in shapes.items()
    }
    return call, list(given.values()), *list(given.items())[request.param[1]]


@pytest.mark.parametrize("left", [0, 8], ids=["freed", "shrunk"])
@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=["kernel", "composite"])
def test_storage_that_is_gone_before_the_forward_pass(call_with_a_victim, left, precision):
    call, operands, name, victim = call_with_a_victim
    for each in operands:
        each.data = each.data.to(precision)
    victim.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match=f"{name} has shape .* storage was freed"):
        call(*operands)


@pytest.mark.parametrize("create_graph", [False, True], ids=["kernel", "composite"])
def test_storage_that_is_gone_before_the_backward_pass(call_with_a_victim, create_graph):
    call, operands, name, victim = call_with_a_victim
    output = call(*operands).sum()
    victim.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"{name} has shape .* storage was freed"):
        torch.autograd.grad(output, operands, create_graph=create_graph)


@pytest.mark.parametrize(
    "change", [lambda t: t[..., :0], lambda t: t.repeat(3, 2, 1, 2, 2), torch.Tensor.double]
)
def test_an_operand_that_is_replaced_before_the_backward_pass(call_with_a_victim, change):
    call, operands, _, victim = call_with_a_victim
    output = call(*operands).sum()
    others = [each for each in operands if each is not victim]
    expected = torch.autograd.grad(output, others, retain_graph=True)
    victim.data = change(victim.data)
    try:
        found = torch.autograd.grad(output, others)
    except RuntimeError as error:
        assert "foldnorm: " in str(error)  # noqa: PT017
    else:
        torch.testing.assert_close(found, expected, check_dtype=False)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((4, 8), (1, 2)),
        ((2, 3, 8), (8, 8, 1)),
        ((2, 3, 8), (20, 8, 1)),
        ((3, 8), (4, 2)),
        ((4, 8), (8, 0)),
    ],
    ids=str,
)
def test_an_in_place_input_that_overlaps_itself(shape, strides, device):
    buffer = torch.randn(100, device=device)
    before = buffer.clone()
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        foldnorm.layer_norm_(buffer.as_strided(shape, strides), 8)
    assert torch.equal(buffer, before)


def test_an_in_place_input_whose_rows_interleave_without_meeting(device):
    x = torch.randn(100, device=device).as_strided((2, 8), (3, 2))
    expected = exact_norm("layer", x, (8,))
    assert_accurate(foldnorm.layer_norm_(x, 8), expected)


@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=["kernel", "composite"])
@pytest.mark.parametrize("keepdim", [False, True])
def test_each_of_the_sums_can_be_changed_alone(precision, keepdim, device):
    x, y = (torch.rand(5, 8, dtype=precision, device=device, requires_grad=True) for _ in "xy")
    xy, xx, yy = foldnorm.tanimoto_sums(x, y, keepdim=keepdim)
    product = xx * yy
    xy.mul_(2)
    assert xx._version == yy._version == 0
    found = torch.autograd.grad((product + xy).sum(), x)[0]
    assert_accurate(found, 2 * (x * (y * y).sum(1, True) + y).double())


def test_a_pairwise_result_can_be_changed_before_the_backward_pass(device):
    x = torch.rand(5, 8, device=device, requires_grad=True)
    results = [foldnorm.pairwise_tanimoto(x), exact_tanimoto(x[:, None], x, -1).clone()]
    found, expected = (torch.autograd.grad(each.fill_diagonal_(0).sum(), x)[0] for each in results)
    assert_accurate(found, expected.double())


ON_A_SMALL_STACK = """
import os, threading, torch, foldnorm
from common.every_operator import OPERATORS, make_inputs, make_operator, train_step

def run_all():
    for module in modules:
        for layout in (torch.contiguous_format, torch.channels_last):
            inputs = make_inputs("cpu", height=300)
            train_step(module, [x.contiguous(memory_format=layout) for x in inputs])
    packed = torch.randint(256, (300, 256), dtype=torch.uint8)
    foldnorm.fingerprints.pairwise(packed)
    foldnorm.fingerprints.top_k(packed, None, 3)
    foldnorm.fingerprints.within(packed, None, 0.3)
    print("finished", flush=True)

modules = [make_operator(name, "cpu") for name in OPERATORS]
run_all()  # PyTorch's own lazy imports need more
threading.stack_size(128 << 10)
thread = threading.Thread(target=run_all)
thread.start()
thread.join()
os._exit(0)  # PyTorch can abort if a thread that ran a backward pass ends while Python does
"""


def test_a_thread_with_a_small_stack():
    result = subprocess.run(
        [sys.executable, "-c", ON_A_SMALL_STACK],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stdout.split()) == (0, ["finished"] * 2), result.stderr
