"""PyTorch's own samples, higher derivatives, transforms and tracing."""

from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.nn import functional

import foldnorm

from common.oracle import GATES, assert_accurate
from loss.oracle import exact_loss, our_loss
from row_norm.oracle import exact_norm, our_norm
from tanimoto.oracle import exact_sums, exact_tanimoto, related_pair


def _exact_added(norm, x, y, w, b):
    return exact_norm(norm, x + y, (8,), w, b if norm == "layer" else None, weight_offset=1.0) * (
        x + y
    )


def _our_added(norm, x, y, w, b):
    output, total = our_norm(norm, x, (8,), w, b, residual=y, weight_offset=1.0)
    return output * total


def _loss_of_labels(loss, x, y, w, b):
    logits = (x * w + y * b).reshape(1, -1, 8)
    labels = torch.tensor([[0, 1, 1, 9, 0, 1, 9, 0]], device=x.device)
    return loss(
        "complement", logits, labels, activation="softmax", ignore_index=9, reduction="none"
    )


def _loss_of_masks(loss, x, y, w, b):
    logits = (x + b).reshape(-1, 8)
    masks = (logits + y.reshape(-1, 8)).sigmoid()  # they depend on the logits too
    return loss("dice", logits, masks, activation="sigmoid", weight=w, batch=True)


# Ours and the formula, of (x, y, weight, bias).
OPERATORS = {
    "layer_norm": (
        lambda x, y, w, b: foldnorm.layer_norm(x, 8, w, b) * y,
        lambda x, y, w, b: exact_norm("layer", x, (8,), w, b) * y,
    ),
    "rms_norm": (
        lambda x, y, w, b: foldnorm.rms_norm(x, 8, w, 1e-5) * y + b,
        lambda x, y, w, b: exact_norm("rms", x, (8,), w) * y + b,
    ),
    "activated_layer_norm": (
        lambda x, y, w, b: sum(foldnorm.layer_norm(x, 8, w, b, activation=a) for a in GATES) * y,
        lambda x, y, w, b: sum(f(exact_norm("layer", x, (8,), w, b)) for f in GATES.values()) * y,
    ),
    "add_layer_norm": (lambda *a: _our_added("layer", *a), lambda *a: _exact_added("layer", *a)),
    "add_rms_norm": (
        lambda x, y, w, b: _our_added("rms", x, y, w, b) + b,
        lambda x, y, w, b: _exact_added("rms", x, y, w, b) + b,
    ),
    "tanimoto": (
        lambda x, y, w, b: foldnorm.tanimoto(x * w, y + b, -1),
        lambda x, y, w, b: exact_tanimoto(x * w, y + b, -1),
    ),
    "exact_tanimoto": (
        lambda x, y, w, b: foldnorm.tanimoto(x * w, y + b, -1, exact=True),
        lambda x, y, w, b: exact_tanimoto(x * w, y + b, -1),
    ),
    "broadcast_tanimoto": (
        lambda x, y, w, b: foldnorm.tanimoto(x * y + b, w, -2),
        lambda x, y, w, b: exact_tanimoto(x * y + b, w, -2),
    ),
    "tanimoto_sums": (
        lambda x, y, w, b: torch.stack(foldnorm.tanimoto_sums(x * y + b, w, -1)) / 20,
        lambda x, y, w, b: torch.stack(exact_sums(x * y + b, w, -1)) / 20,
    ),
    "pairwise_tanimoto": (
        lambda x, y, w, b: foldnorm.pairwise_tanimoto(x * w, y + b),
        lambda x, y, w, b: exact_tanimoto((x * w).unsqueeze(-2), (y + b).unsqueeze(-3), -1),
    ),
    "tanimoto_loss": (partial(_loss_of_labels, our_loss), partial(_loss_of_labels, exact_loss)),
    "dice_loss": (partial(_loss_of_masks, our_loss), partial(_loss_of_masks, exact_loss)),
}


@pytest.fixture(params=OPERATORS)
def operator(request):
    return OPERATORS[request.param]


@pytest.fixture
def inputs(device):
    x, y = related_pair((3, 5, 8), torch.float32, device)
    return x, y, 1 + torch.rand(8, device=device), torch.randn(8, device=device)


def _leaves(inputs):
    return [t.detach().requires_grad_() for t in inputs]


def _double_backward(f, inputs):
    leaves = _leaves(inputs)
    first = torch.autograd.grad(f(*leaves).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum((each**2).sum() for each in first), leaves)


def _dual(f, inputs):
    with forward_ad.dual_level():
        return [
            forward_ad.unpack_dual(f(*(forward_ad.make_dual(t, t.cos()) for t in inputs))).tangent
        ]


def _batched_gradients(f, inputs):
    leaves = _leaves(inputs)
    output = f(*leaves)
    return torch.autograd.grad(
        output, leaves, torch.stack([output.cos(), output.sin()]), is_grads_batched=True
    )


def _checkpointed(f, inputs):
    leaves = _leaves(inputs)
    output = torch.utils.checkpoint.checkpoint(f, *leaves, use_reentrant=False)
    return torch.autograd.grad(output.sin().sum(), leaves)


def _per_sample_gradients(f, inputs):
    gradient = torch.func.grad(lambda *a: f(*a).sin().sum(), (0, 2))
    return torch.vmap(gradient, (0, 0, None, None))(*inputs)


TRANSFORMS = {
    "double_backward": _double_backward,
    "dual": _dual,
    "batched_gradients": _batched_gradients,
    "checkpointed": _checkpointed,
    "per_sample_gradients": _per_sample_gradients,
    "jvp": lambda f, inputs: torch.func.jvp(f, inputs, tuple(t.cos() for t in inputs)),
    "vmap": lambda f, inputs: [torch.vmap(f, (1, 1, None, None))(*inputs)],
    "hessian": lambda f, inputs: [torch.func.hessian(lambda *a: f(*a).sin().sum())(*inputs)],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_equal_the_formulas(operator, transform, inputs):
    found = TRANSFORMS[transform](operator[0], inputs)
    expected = TRANSFORMS[transform](operator[1], tuple(t.double() for t in inputs))
    for ours, theirs in zip(found, expected, strict=True):
        # Several float32 operators in a row, most of them PyTorch's.
        assert (ours - theirs).norm() <= 2e-5 * theirs.norm()


def test_gradcheck(operator, inputs):
    leaves = _leaves(t.double() for t in (inputs[0][0, :2], inputs[1][0, :2], *inputs[2:]))
    assert torch.autograd.gradcheck(operator[0], leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(operator[0], leaves)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_opinfo_samples(name, dtype, device, opinfo):
    info = opinfo[f"nn.functional.{name}"]
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    assert samples
    for sample in samples:
        for each in (sample, sample.noncontiguous()):
            arguments = [each.input, *each.args]
            exact = [
                a.detach().double().requires_grad_() if torch.is_tensor(a) else a for a in arguments
            ]
            options = {"eps": torch.finfo(torch.float32).eps} if name == "rms_norm" else {}
            found = getattr(foldnorm, name)(*arguments, **each.kwargs)
            expected = getattr(functional, name)(*exact, **(options | each.kwargs))
            torch.testing.assert_close(found, expected.to(dtype), equal_nan=True)
            incoming = torch.randn_like(found)
            ours = torch.autograd.grad(found, list(filter(torch.is_tensor, arguments)), incoming)
            theirs = torch.autograd.grad(
                expected, list(filter(torch.is_tensor, exact)), incoming.double()
            )
            torch.testing.assert_close(ours, [t.to(dtype) for t in theirs], equal_nan=True)


def test_opcheck(inputs):
    x, y, w, b = _leaves(inputs)
    labels = x.argmax(1)
    ops = torch.ops.foldnorm
    for op, arguments in [
        (
            ops.row_norm,
            (x.detach().transpose(0, 1).requires_grad_(), None, [8], w, b, 1e-5, True, 0.0, None),
        ),
        (
            ops.row_norm,
            (
                x.detach().half().requires_grad_(),
                y,
                [5, 8],
                None,
                None,
                None,
                False,
                0.0,
                torch.float32,
            ),
        ),
        (ops._row_norm_forward, (x, y, w, b, 1, True, 1e-5, 1.0, torch.float32, True)),
        (ops.row_norm, (x, None, [8], w, b, 1e-5, True, 0.0, None, "silu")),
        (ops.layer_norm_, (inputs[0].clone(), [8], inputs[2], None, 1e-5)),
        (ops.tanimoto, (x, y, [0, 2], 1e-6, True)),
        (ops.tanimoto, (x, y, None, 1e-6, False, True)),
        (ops.tanimoto_sums, (x, w, [-1], False)),
        (ops._tanimoto_forward, (x, y, [1, 2], 1e-6, True, False)),
        (ops.pairwise_tanimoto, (x, y, 1e-6)),
        (
            ops.overlap_loss,
            (
                x,
                y.detach().sigmoid().requires_grad_(),
                "dice",
                "sigmoid",
                None,
                False,
                None,
                True,
                1e-6,
                "none",
            ),
        ),
        (ops.overlap_loss, (x, labels, "tanimoto", "softmax", 0, True, None, False, 1e-6, "mean")),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_permuted_input_of_any_size(backend, device):
    def model(x, y, w):
        normalized, total = foldnorm.add_rms_norm(x.transpose(0, 1), y.transpose(0, 1), w.shape, w)
        output = foldnorm.layer_norm(
            total.permute(0, 2, 1), total.shape[1], out_dtype=torch.bfloat16
        )
        return normalized, output, foldnorm.tanimoto(normalized, total)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(3, 5, 16), (7, 4, 41)]:
        leaves = _leaves(
            [*related_pair(shape, torch.float32, device), torch.randn(shape[2], device=device)]
        )
        with foldnorm.plans.watch() as plans, torch._dynamo.config.patch(error_on_recompile=True):
            found = compiled(*leaves)
        assert len(plans) == 3
        expected = model(*leaves)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
        incoming = [torch.randn_like(t) for t in found]
        torch.testing.assert_close(
            torch.autograd.grad(found, leaves, incoming),
            torch.autograd.grad(expected, leaves, incoming),
        )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_the_tanimoto_family(backend, device):
    def model(x, y, labels):
        last = x.permute(0, 2, 1)
        return (
            foldnorm.tanimoto(x, y, exact=True),
            foldnorm.tanimoto(last, y[:1].permute(0, 2, 1), 1, exact=True),
            foldnorm.tanimoto(last, y[:1].permute(0, 2, 1), 2),
            *foldnorm.tanimoto_sums(x, y, (0, 2)),
            foldnorm.pairwise_tanimoto(x, y[0]),
            foldnorm.dice_loss(last, labels, activation="softmax", ignore_index=1),
            foldnorm.tanimoto_loss(x, y > 0, activation="sigmoid", reduction="none"),
        )

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(3, 5, 16), (7, 4, 41)]:
        leaves = _leaves(related_pair(shape, torch.float32, device))
        labels = leaves[0].argmax(2)
        with torch._dynamo.config.patch(error_on_recompile=True):
            found = compiled(*leaves, labels)
        expected = model(*leaves, labels)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
        incoming = [torch.randn_like(t) for t in found]
        torch.testing.assert_close(
            torch.autograd.grad(found, leaves, incoming),
            torch.autograd.grad(expected, leaves, incoming),
        )


def test_autocast_changes_nothing_in_the_tanimoto_family(device):
    x, y = _leaves(related_pair((4, 6, 300), torch.float32, device))

    def step():
        results = [
            foldnorm.pairwise_tanimoto(x, y),
            foldnorm.tanimoto(x, y[:1], exact=True),
            foldnorm.dice_loss(x.bfloat16(), y.argmax(1), activation="softmax"),
        ]
        return [*results, *torch.autograd.grad([each.sum() for each in results], (x, y))]

    expected = step()
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(step(), expected, rtol=0, atol=0)


def test_export_and_fx_keep_the_operator(device):
    module = foldnorm.nn.LayerNorm(8, device=device)
    x = torch.randn(4, 8, device=device)
    for traced in (torch.export.export(module, (x,)).module(), torch.fx.symbolic_trace(module)):
        assert "foldnorm.row_norm" in traced.code
        assert torch.equal(traced(x), module(x))


def test_a_tensor_subclass_is_kept():
    class Tagged(torch.Tensor):
        pass

    assert type(foldnorm.layer_norm(torch.randn(2, 8).as_subclass(Tagged), 8)) is Tagged


def test_numbers_of_other_types():
    numpy = pytest.importorskip("numpy")
    x = torch.randn(2, 8)
    assert_accurate(
        foldnorm.layer_norm(x, numpy.int64(8), eps=1, weight_offset=0),
        exact_norm("layer", x, (8,), eps=1),
    )


def test_autocast_gives_pytorchs_dtype(norm, device):
    x = torch.randn(4, 8, dtype=torch.bfloat16, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert (
            our_norm(norm, x, (8,))[0].dtype == getattr(functional, f"{norm}_norm")(x, (8,)).dtype
        )


def test_backward_saves_only_the_input_parameters_and_statistics(norm, device):
    x, weight = _leaves([torch.randn(64, 100, device=device), torch.randn(100, device=device)])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        our_norm(norm, x, (100,), weight)
    assert [t.data_ptr() for t in saved[:2]] == [x.data_ptr(), weight.data_ptr()]
    assert sum(t.numel() for t in saved[2:]) <= 2 * 64
