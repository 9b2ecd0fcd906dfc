"""A launch overlaps the end of the caller's previous kernel, and must still see its results."""

import copy

import pytest
import torch

import foldnorm

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _needs_overlap():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a card that overlaps launches")


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("width", [4096, 4099, 4104, 16384])
def test_a_chain_of_calls(width, in_graph):
    first, weight = torch.randn(2, 64, width, device="cuda")

    def chain(settle):
        x, results = first, []
        for _ in range(20):
            scale = weight[0] + x[-1]
            settle()
            x = foldnorm.layer_norm(x, width, scale, scale)
            settle()
            x = foldnorm.group_norm(x.view(1, 64, width), 32).view(64, width)
            settle()
            x, _ = foldnorm.add_rms_norm(x.bfloat16(), x, width)
            results.append(x := x.float())
        return torch.stack(results)

    expected = chain(torch.cuda.synchronize)
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = chain(lambda: None)
        graph.replay()
    else:
        torch.cuda._sleep(20_000_000)  # so that the launches queue up
        found = chain(lambda: None)
    assert torch.equal(found, expected)


@triton.jit
def copy_late(source, target, count):
    """Lets the next kernel start at once, and writes half a millisecond later."""
    tl.extra.cuda.gdc_launch_dependents()
    zero = tl.inline_asm_elementwise(
        "nanosleep.u32 500000; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
    )
    at = tl.program_id(0) * 8192 + tl.arange(0, 8192) + zero
    tl.store(target + at, tl.load(source + at, at < count), at < count)


def written_late(source):
    target = torch.full_like(source, torch.nan)
    copy_late[(triton.cdiv(source.numel(), 8192),)](source, target, source.numel())
    return target


FOLLOWERS = {
    "layer_norm": lambda x: foldnorm.layer_norm(x, x.shape[-1]),
    "add_rms_norm": lambda x: foldnorm.add_rms_norm(x, x, x.shape[-1])[0],
    "channel_norm": foldnorm.nn.LayerNorm2d(8),
    "group_norm": foldnorm.nn.GroupNorm(2, 8),
    "evo_norm_b": foldnorm.nn.EvoNorm2dB0(8),
    "evo_norm_b_evaluating": foldnorm.nn.EvoNorm2dB0(8).eval(),
    "tanimoto": lambda x: foldnorm.tanimoto(x[:1], x[1:], -1),
    "tanimoto_of_columns": lambda x: foldnorm.tanimoto(x[:1], x[1:], 1),
    "tanimoto_with_a_query": lambda x: foldnorm.tanimoto(x[0, 0, 0], x, -1),
    "exact_tanimoto": lambda x: foldnorm.tanimoto(x[:1], x[1:], -1, exact=True),
    "softmax_loss": lambda x: foldnorm.tanimoto_loss(x, x.detach() > 0, activation="softmax"),
    "sigmoid_loss": lambda x: foldnorm.tanimoto_loss(x, x.detach() > 0, activation="sigmoid"),
}


@pytest.mark.parametrize("side", [4, 37, 256])
@pytest.mark.parametrize("name", FOLLOWERS)
def test_every_operator_waits_for_a_kernel_that_lets_it_start_early(name, side):
    follower = copy.deepcopy(FOLLOWERS[name])
    if isinstance(follower, torch.nn.Module):
        follower.cuda()
    source = torch.randn(2, 8, side, side, device="cuda")
    incoming = torch.randn_like(follower(source))

    def train(produce):
        x = produce(source).requires_grad_()
        output = follower(x)
        return output.detach(), torch.autograd.grad(output, x, produce(incoming))[0]

    expected = train(torch.clone)
    train(written_late)  # compiles it
    torch.cuda._sleep(20_000_000)  # so that the launches queue up
    assert all(map(torch.equal, train(written_late), expected))
