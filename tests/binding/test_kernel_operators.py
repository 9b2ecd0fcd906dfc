"""Saved programs call the kernels' own operators, with whatever tensors they are given.

Each argument of each real call is spoiled in turn. A crash ends the test's process.
"""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foldnorm

from common.every_operator import OPERATORS, make_inputs, make_operator, train_step


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "foldnorm":
            self.calls.append(
                (operator, [a.detach().clone() if torch.is_tensor(a) else a for a in args])
            )
        return operator(*args, **(kwargs or {}))


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def never_right(tensor):
    """No operator can take these in place of any tensor."""
    if tensor.numel():
        yield freed(tensor)
    yield tensor.to(torch.complex64)
    if tensor.dim():
        yield tensor.to_sparse()


def perhaps_right(value):
    if torch.is_tensor(value):
        yield None
        yield from (
            value.to(dtype)
            for dtype in (torch.float64, torch.float16, torch.int64, torch.uint8, torch.bool)
        )
        yield from (value.flatten(), value[None], value.new_ones(()), value.to("meta"), value.cpu())
        for dim in range(value.dim()):
            yield from (value.narrow(dim, 0, min(size, value.size(dim))).clone() for size in (0, 1))
            yield torch.cat([value] * 50, dim)
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (-1, 0, 3, 1000, 2**31 + 1)
    elif isinstance(value, float):
        yield from (-1.0, 1e30, torch.nan)
    elif isinstance(value, torch.dtype):
        yield from (None, torch.int32, torch.float64, torch.float16)
    elif isinstance(value, list):
        yield from ([], value[:-1], value[::-1], value * 2)
        for i, each in enumerate(value):
            yield from ([*value[:i], other, *value[i + 1 :]] for other in perhaps_right(each))
    elif value is None:
        yield from (torch.ones(()), torch.ones(3), torch.float16)


def spoil_each_argument(calls, device):
    for operator, arguments in calls:
        for i, argument in enumerate(arguments):
            for wrong in never_right(argument) if torch.is_tensor(argument) else ():
                with pytest.raises(RuntimeError, match="foldnorm: "):
                    operator(*arguments[:i], wrong, *arguments[i + 1 :])
            for other in perhaps_right(argument):
                if torch.is_tensor(other) and argument is None:
                    other = other.to(device)
                try:
                    operator(*arguments[:i], other, *arguments[i + 1 :])
                except (RuntimeError, ValueError) as error:
                    assert re.search("foldnorm|fixed-size array", str(error)), (operator, i)  # noqa: PT017
    if device == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize("name", OPERATORS)
def test_wrong_arguments_are_refused(name, device):
    module, inputs = make_operator(name, device), make_inputs(device)
    with Recording() as recording:
        train_step(module, inputs)
    assert recording.calls or name == "EvoNormS1 with Mish"  # which has only a composite form
    spoil_each_argument(recording.calls, device)


def test_wrong_fingerprints_are_refused(device):
    packed = torch.randint(256, (9, 16), dtype=torch.uint8, device=device)
    ops = torch.ops.foldnorm
    for operator, rest in [
        (ops.fingerprint_scores, [0.0]),
        (ops.fingerprint_top_k, [2, 0.0, -1]),
        (ops._fingerprints_within, [0.5, 10, 0.0, -1]),
    ]:
        for wrong in [
            *never_right(packed),
            packed.float(),
            packed[0],
            packed[:, :3],
            packed.to("meta"),
        ]:
            for pair in [(wrong, packed), (packed, wrong)]:
                with pytest.raises(RuntimeError, match="foldnorm: "):
                    operator(*pair, *rest)
    with pytest.raises(RuntimeError, match="k is 10"):
        ops.fingerprint_top_k(packed, packed, 10, 0.0, -1)
    with pytest.raises(RuntimeError, match="first_own"):
        ops.fingerprint_top_k(packed, packed, 2, 0.0, 5)


def test_a_weight_that_does_not_fit_is_named(device):
    x = torch.ones(4, 8, device=device)
    foldnorm.layer_norm(x, 8)
    with pytest.raises(RuntimeError, match=r"weight has shape \[3\], but must have \[8\]"):
        torch.ops.foldnorm._row_norm_forward(
            x, None, x[0, :3], None, 1, True, 1e-5, 0.0, x.dtype, False
        )
