"""A card that other streams, contexts and allocators have a say in."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import foldnorm

from image_norm.oracle import FAMILIES, check_image
from row_norm.oracle import check_rows
from tanimoto.oracle import check_pairwise, check_tanimoto, eager_tanimoto, related_pair

pytestmark = pytest.mark.cuda


def takes_the_whole_card(rows, width, card=""):
    with foldnorm.plans.watch(card, card) as plans:
        check_rows("layer", rows, width, torch.bfloat16, "cuda")
    assert len(plans) == 2
    return any("grid_reduction=1" in plan for plan in plans)


@pytest.mark.parametrize("card", ["", "hopper=0", "hopper=0 shared=99"])
@pytest.mark.parametrize("width", [16384, 40_001, 65536])
def test_no_width_of_a_model_waits_for_the_whole_card(width, card):
    assert not takes_the_whole_card(2**25 // width, width, card)


def test_no_width_waits_for_the_whole_card_under_torch_distributed(tmp_path, monkeypatch):
    assert takes_the_whole_card(40, 2**20)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        assert not takes_the_whole_card(40, 2**20)
    finally:
        dist.destroy_process_group()


def check_large_problems():
    """On a whole H100 they take clusters of 16, grid reductions and all shared memory."""
    assert not takes_the_whole_card(4, 65536)
    assert not takes_the_whole_card(40, 2**20)
    check_tanimoto(*related_pair((4, 65536), torch.float32, "cuda"))
    x, y = related_pair((8, 2**21), torch.float32, "cuda")
    assert torch.equal(foldnorm.tanimoto(x, y, exact=True), eager_tanimoto(x, y, 1))
    for formula in FAMILIES:
        check_image(formula, (2, 320, 64, 64), 32, torch.bfloat16, "cuda", last=True)


def in_a_new_process(source):
    result = subprocess.run(
        [sys.executable, "-c", source],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]


# The part comes first, so that nothing was prepared on the whole card, which must then work too.
IN_A_GREEN_CONTEXT = """
import torch
from torch.cuda.green_contexts import GreenContext
from common.test_cuda_shared_card import check_large_problems, takes_the_whole_card

torch.zeros(1, device="cuda")
current, other = GreenContext.create(16, 0), GreenContext.create(8, 0)
current.set_context()
with torch.autograd.set_multithreading_enabled(False):  # only this thread has that context
    check_large_problems()
current.pop_context()
with torch.cuda.stream(torch.cuda.ExternalStream(other.Stream().native_handle)):
    check_large_problems()
assert takes_the_whole_card(40, 2**20)
"""


def test_a_green_context():
    if not pytest.importorskip("torch.cuda.green_contexts").SUPPORTED:
        pytest.skip("this PyTorch has no green contexts")
    in_a_new_process(IN_A_GREEN_CONTEXT)


UNDER_ANOTHER_ALLOCATOR = """
import ctypes, torch
from ctypes import c_int, c_size_t, c_void_p
from common.every_operator import OPERATORS, make_inputs, make_operator, train_step

driver, context, handed_out = ctypes.CDLL("libcuda.so.1"), c_void_p(), set()

@ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def allocate(size, device, stream):
    pointer = c_void_p()
    driver.cuCtxSetCurrent(context)  # a new thread has none
    driver.cuMemAlloc_v2(ctypes.byref(pointer), c_size_t(max(size, 1)))
    handed_out.add(pointer.value)
    return pointer.value

never_free = ctypes.CDLL(None).getpid  # a Python function could not be called at exit
addresses = [ctypes.cast(each, c_void_p).value for each in (allocate, never_free)]
allocator = torch.cuda.memory._CUDAAllocator(torch._C._cuda_customAllocator(*addresses))
torch.cuda.memory.change_current_allocator(allocator)
torch.cuda.synchronize()
driver.cuCtxGetCurrent(ctypes.byref(context))
for name in OPERATORS:
    module, inputs = make_operator(name, "cpu"), make_inputs("cpu")
    twin = make_operator(name, "cuda")
    twin.load_state_dict(module.state_dict())
    found = train_step(twin, [each.detach().cuda().requires_grad_() for each in inputs])
    expected = train_step(module, inputs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_device=False)
import foldnorm
assert foldnorm.layer_norm(torch.ones(4, 8, device="cuda"), 8).data_ptr() in handed_out
"""


def test_a_pluggable_allocator():
    in_a_new_process(UNDER_ANOTHER_ALLOCATOR)


@pytest.mark.parametrize("shape", [(64, 256), (3, 64, 256)], ids=str)
def test_pairs_where_float16_products_are_added_in_float16(shape, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    x = torch.rand(shape, device="cuda", dtype=torch.float16)
    check_pairwise(x, 2 + x.flip(-1))


@pytest.mark.parametrize(("card", "is_narrow"), [("", True), ("ampere=0", False)])
def test_bfloat16_pairs_are_multiplied_as_they_are_only_on_tensor_cores(card, is_narrow):
    x = torch.rand(64, 256, device="cuda", dtype=torch.bfloat16)
    with foldnorm.plans.watch(card, card):
        check_pairwise(x, 2 + x.flip(-1))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            foldnorm.pairwise_tanimoto(x)
    names = {event.name for event in profile.events()}
    assert ("aten::_to_copy" not in names) == (is_narrow and torch.cuda.is_bf16_supported(False))
