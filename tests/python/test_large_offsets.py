"""Offsets past 2^31 and 2^32 elements."""

import mmap

import pytest
import torch
from oracle import (
    assert_accurate,
    check_norm,
    check_tanimoto,
    make_parameters,
    our_norm,
    related_pair,
)

import foldnorm

pytestmark = pytest.mark.xdist_group("memory")


def far_apart(rows, device):
    """A copy of three rows, 2^31 elements and a little apart. The CPU never touches the gaps."""
    stride = 2**31 + 8
    size = 2 * stride + rows.shape[1]
    if device == "cpu":
        buffer = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=torch.float16)
    else:
        need_memory(2 * size)
        buffer = torch.empty(size, dtype=torch.float16, device=device)
    return buffer.as_strided(rows.shape, (stride, 1)).copy_(rows)


def need_memory(size):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < size + (2 << 30):
        pytest.skip(f"needs {size >> 30} GiB on the card")


@pytest.mark.parametrize("width", [4096, 4099])
def test_rows_far_apart(norm, width, device):
    x, y = related_pair((3, width), torch.float16, device)
    spread = far_apart(x, device)
    check_norm(
        norm, spread, (width,), *make_parameters(norm, width, x.dtype, device), incoming=[spread]
    )
    check_tanimoto(spread, y)


@pytest.mark.cuda
@pytest.mark.parametrize(("elements", "width"), [(2**31, 4096), (2**32, 4096), (2**32, 4099)])
def test_the_last_rows_of_a_huge_tensor(norm, elements, width):
    need_memory(6 * elements)
    x = torch.randn(
        elements // width + 5, width, dtype=torch.float16, device="cuda", requires_grad=True
    )
    weight = torch.randn(width, device="cuda", requires_grad=True)

    def step(rows):
        (output,) = our_norm(norm, rows, (width,), weight)
        grad, _ = torch.autograd.grad(output, (rows, weight), rows.detach())
        return output[-4:].detach().clone(), grad[-4:].clone()

    found, alone = step(x), step(x[-4:].detach().clone().requires_grad_())
    assert torch.equal(found[0], alone[0])
    torch.testing.assert_close(found[1], alone[1])


@pytest.mark.cuda
def test_one_huge_row():
    need_memory(5 * 2**32)
    pattern = torch.randn(1024, dtype=torch.float16, device="cuda")
    x = pattern.repeat(2**22 + 1)[None]
    expected = torch.nn.functional.layer_norm(pattern.double(), (1024,))
    assert_accurate(foldnorm.layer_norm(x, x.shape[1])[0, -1024:], expected)
    y = x / 2
    assert_accurate(
        foldnorm.tanimoto(x, y), foldnorm.tanimoto(x[:, :1024].double(), y[:, :1024].double())
    )
