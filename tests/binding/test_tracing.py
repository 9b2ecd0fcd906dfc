"""Functionalization, compiled autograd, and sizes that only a run knows."""

import pytest
import torch
from torch.func import functional_call, functionalize

import foldnorm

from common.every_operator import OPERATORS, make_inputs, make_operator, train_step

# One for each autograd function, and for each way to reach it.
KINDS = ["add_layer_norm", "LayerNorm2d", "GroupNorm", "EvoNormB0", "tanimoto with a query"]
KINDS += ["tanimoto_sums", "pairwise_tanimoto", "TanimotoLoss", "DiceLoss"]


@pytest.mark.parametrize("name", OPERATORS)
def test_functionalize(name, device):
    module, inputs = make_operator(name, device), make_inputs(device)
    state = {key: value.clone() for key, value in module.state_dict().items()}
    with torch.no_grad():
        found = functionalize(lambda state, *inputs: functional_call(module, state, inputs))(
            state, *inputs
        )
        expected = module(*inputs)
    torch.testing.assert_close(
        [found, state], [expected, module.state_dict()], rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("transform", [functionalize, torch.vmap])
def test_in_place_under_a_transform(transform, device):
    x = torch.randn(3, 4, 8, device=device)
    expected = foldnorm.layer_norm(x, 8)
    transform(lambda x: foldnorm.layer_norm_(x, 8))(x)
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("name", KINDS)
def test_compiled_autograd(name, device):
    module, inputs = make_operator(name, device), make_inputs(device)
    leaves = [*inputs, *module.parameters()]
    expected = torch.autograd.grad(module(*inputs).sin().sum(), leaves)
    loss = module(*inputs).sin().sum()
    torch.compiler.reset()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))


class OfChosenSamples(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, y, mask):
        return self.inner(x[mask], y[mask])


def masks(device):
    return [torch.arange(3, device=device) < count for count in (2, 3, 1, 0)]


@pytest.mark.parametrize("name", KINDS)
def test_a_mask_before_an_exported_operator(name, device):
    module = OfChosenSamples(make_operator(name, device)).eval()
    inputs = [each.detach() for each in make_inputs(device)]
    program = torch.export.export(module, (*inputs, masks(device)[0]))
    exported = program.run_decompositions({}).module()
    for mask in masks(device):
        torch.testing.assert_close(exported(*inputs, mask), module(*inputs, mask), equal_nan=True)


@pytest.mark.parametrize("name", ["GroupNorm", "EvoNormB0", "DiceLoss"])
@pytest.mark.parametrize("last", [False, True])
def test_a_mask_before_an_operator_in_one_compiled_graph(name, last, device):
    module, twin = (OfChosenSamples(make_operator(name, device)) for _ in range(2))
    twin.load_state_dict(module.state_dict())
    layout = torch.channels_last if last else torch.contiguous_format
    inputs = [
        x.detach().contiguous(memory_format=layout).requires_grad_() for x in make_inputs(device)
    ]
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for mask in masks(device):
        torch.testing.assert_close(
            train_step(module, inputs, lambda x, y, mask=mask: compiled(x, y, mask)),
            train_step(twin, inputs, lambda x, y, mask=mask: twin(x, y, mask)),
            equal_nan=True,
        )
