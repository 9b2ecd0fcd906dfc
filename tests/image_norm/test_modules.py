"""The image norms beside timm's and PyTorch's modules, under tracing, and in wrong use."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
from torch.nn import functional

import foldnorm

from common.oracle import assert_accurate, terms_like, widened
from image_norm.oracle import (
    EVO_NORMS,
    FAMILIES,
    FORMULAS,
    exact_image_norm,
    make_image,
    make_module,
)


def assert_twins(ours, theirs, x):
    """`theirs` runs in float64."""
    with torch.no_grad():
        for tensor in theirs.state_dict().values():
            tensor.uniform_(0.5, 1.5)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    incoming = torch.randn_like(x)
    results = []
    for module, image in ((ours, x.clone()), (theirs.double(), x.double())):
        output = module(image.requires_grad_() * 1)
        leaves = [image, *module.parameters()]
        gradients = torch.autograd.grad(output, leaves, incoming.to(output.dtype))
        results.append([output, *module.buffers(), *gradients])
    for index, (found, expected) in enumerate(zip(*results, strict=True)):
        # A parameter's gradient is a sum of terms as large as the incoming ones, which may cancel.
        is_sum = index >= len(results[0]) - len(leaves) + 1
        assert_accurate(found, expected, terms=terms_like(incoming, found) if is_sum else 0)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("apply_act", [True, False])
@pytest.mark.parametrize("variant", EVO_NORMS)
def test_a_twin_of_timms_evo_norm(variant, apply_act, training, last, device):
    ours, theirs = (
        getattr(library, f"EvoNorm2d{variant}")(64, apply_act=apply_act).to(device).train(training)
        for library in (foldnorm.nn, pytest.importorskip("timm.layers"))
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert_twins(ours, theirs, make_image((3, 64, 9, 8), torch.float32, device, last))


@pytest.mark.parametrize("variant", EVO_NORMS)
def test_timms_constructors(variant):
    ours, theirs = (
        [
            (each.name, each.default)
            for each in inspect.signature(
                getattr(library, f"EvoNorm2d{variant}")
            ).parameters.values()
            if each.name not in ("device", "dtype")
        ]
        for library in (foldnorm.nn, pytest.importorskip("timm.layers"))
    )
    assert ours == theirs


@pytest.mark.parametrize(
    "act_layer",
    ["relu", "hard_swish", torch.nn.GELU, torch.nn.PReLU, partial(torch.nn.GELU, "tanh")],
    ids=str,
)
@pytest.mark.parametrize("variant", ["S1", "S2a"])
def test_other_activations_of_evo_norm(variant, act_layer, device):
    ours, theirs = (
        getattr(library, f"EvoNorm2d{variant}")(12, group_size=3, act_layer=act_layer).to(device)
        for library in (foldnorm.nn, pytest.importorskip("timm.layers"))
    )
    assert_twins(ours, theirs, make_image((2, 12, 5, 4), torch.float32, device, last=True))


def test_an_evo_norm_takes_a_module_as_well_as_its_class():
    x = torch.randn(2, 4, 3, 3)
    found, expected = (
        foldnorm.nn.EvoNorm2dS1(4, 2, act_layer=layer)(x)
        for layer in (torch.nn.ELU(), torch.nn.ELU)
    )
    assert torch.equal(found, expected)


def test_an_activation_made_from_its_class_is_trained():
    module = foldnorm.nn.GroupNorm(2, 4, activation=torch.nn.PReLU, dtype=torch.float64)
    module(torch.randn(2, 4, 3, dtype=torch.float64)).sum().backward()
    assert dict(module.named_parameters())["activation.weight"].grad is not None


def test_a_hook_on_an_activation_is_called():
    act, x = torch.nn.SiLU(), torch.randn(2, 4, 3, 3)
    modules = [foldnorm.nn.GroupNorm(2, 4, activation=act), foldnorm.nn.EvoNorm2dS1(4, 2)]
    modules[1].act = act
    expected = [2 * module(x) for module in modules]
    act.register_forward_hook(lambda _, __, output: 2 * output)
    torch.testing.assert_close([module(x) for module in modules], expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: foldnorm.group_norm(IMAGE, 2, activation=torch.nn.PReLU), "Pass an instance"),
        (lambda: foldnorm.group_norm(IMAGE, 2, activation=True), "must be a name.*got True"),
        (lambda: foldnorm.nn.GroupNorm(2, 6, activation=1), "must be a name.*got 1"),
        (lambda: foldnorm.nn.EvoNorm2dS1(6, act_layer=torch.relu), "act_layer must be"),
        *(
            (
                partial(getattr(foldnorm.nn, f"EvoNorm2d{each}"), 6, activation=torch.nn.SiLU),
                "act_layer",
            )
            for each in EVO_NORMS
        ),
    ],
)
def test_what_is_no_activation_is_named(call, cause):
    with pytest.raises(TypeError, match=cause):
        call()


def test_an_in_place_activation_leaves_the_input_alone():
    x = torch.randn(2, 4, 3, 3)
    found, expected = (
        foldnorm.nn.EvoNorm2dS1(4, 2, act_layer=partial(torch.nn.ELU, inplace=inplace))(x)
        for inplace in (True, False)
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("ours", "theirs"), [("LayerNorm2d",) * 2, ("RMSNorm2d", "RmsNorm2d")])
def test_a_twin_of_timms_channel_norm(ours, theirs, device):
    theirs = getattr(pytest.importorskip("timm.layers"), theirs)(20).to(device)
    x = make_image((2, 20, 5, 4), torch.float32, device)
    assert_twins(getattr(foldnorm.nn, ours)(20, device=device), theirs, x)


@pytest.mark.parametrize("affine", [True, False])
def test_a_twin_of_torchs_group_norm(affine, device):
    ours, theirs = (nn.GroupNorm(3, 12, 1e-3, affine, device) for nn in (foldnorm.nn, torch.nn))
    assert isinstance(ours, torch.nn.GroupNorm)
    assert repr(ours) == repr(theirs)
    assert_twins(ours, theirs, make_image((2, 12, 5, 4), torch.float32, device))


@pytest.mark.parametrize(
    ("activation", "function", "kernel_is_enough"),
    [
        ("mish", functional.mish, False),
        ("swish", functional.silu, True),
        (torch.nn.ReLU(inplace=True), torch.relu, True),
        (torch.nn.GELU("tanh"), partial(functional.gelu, approximate="tanh"), False),
        (torch.tanh, torch.tanh, False),
        (torch.nn.SiLU, functional.silu, True),
        (partial(torch.nn.ELU, 2.0), partial(functional.elu, alpha=2.0), False),
    ],
    ids=["name", "other name", "module", "unfused module", "function", "class", "partial class"],
)
def test_other_activations_of_group_norm(activation, function, kernel_is_enough, device):
    x = make_image((2, 12, 5, 4), torch.float32, device).requires_grad_()
    module = foldnorm.nn.GroupNorm(3, 12, activation=activation, device=device)
    for output in (module(x), foldnorm.group_norm(x, 3, activation=activation)):
        assert_accurate(output, function(functional.group_norm(x.double(), 3)))
        assert ("FusedImageNorm" in output.grad_fn.name()) == kernel_is_enough


@pytest.mark.parametrize("formula", ["gn silu", "S0", "S1 relu", "B0", "B2", "layer", "rms"])
def test_meta_pickle_and_deepcopy(formula, device):
    x = make_image((2, 8, 4, 4), torch.float32, device)
    fresh, late = (make_module(formula, 8, 2, x.dtype, where) for where in (device, "meta"))
    assert late(x.to("meta")).shape == x.shape
    for module in (fresh, late.to_empty(device=device)):
        module.reset_parameters()
    torch.testing.assert_close(late.state_dict(), fresh.state_dict())
    module = make_module(formula, 8, 2, x.dtype, device)
    for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert torch.equal(twin(x), module(x))


def as_functions(formula, device, dtype=torch.float32):
    """Ours and the formula, of the input and the parameters; and values for those."""
    module = make_module(formula, 6, 2, dtype, device)
    names = [name for name, _ in module.named_parameters()]

    def state_of(parameters):
        buffers = {name: t.to(parameters[0].dtype, copy=True) for name, t in module.named_buffers()}
        return dict(zip(names, parameters, strict=True)) | buffers

    return (
        lambda x, *p: torch.func.functional_call(module, state_of(p), x),
        lambda x, *p: exact_image_norm(formula, module, x, state_of(p))[0],
        [
            make_image((2, 6, 3, 2), dtype, device, last=True),
            *(p.data for p in module.parameters()),
        ],
    )


def double_backward(f, inputs):
    leaves = [t.clone().requires_grad_() for t in inputs]
    first = torch.autograd.grad(f(*leaves).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)


def batched_gradients(f, inputs):
    leaves = [t.clone().requires_grad_() for t in inputs]
    incoming = torch.stack([inputs[0], inputs[0].cos()])
    return torch.autograd.grad(f(*leaves), leaves, incoming, is_grads_batched=True)


TRANSFORMS = {
    "double backward": double_backward,
    "batched gradients": batched_gradients,
    "jvp": lambda f, inputs: torch.func.jvp(f, tuple(inputs), tuple(t.cos() for t in inputs)),
    "grad": lambda f, inputs: [torch.func.grad(lambda *a: f(*a).sin().sum())(*inputs)],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("formula", FORMULAS)
def test_transforms_equal_the_formulas(formula, transform, device):
    ours, exact, inputs = as_functions(formula, device)
    found = TRANSFORMS[transform](ours, inputs)
    expected = TRANSFORMS[transform](exact, [t.double() for t in inputs])
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() <= 1e-4 * b.norm()


@pytest.mark.parametrize("formula", ["gn silu", "S0", "B0 eval", "layer"])
def test_vmap(formula, device):
    module = make_module(formula, 6, 2, torch.float32, device)
    images = torch.randn(3, 2, 6, 4, 5, device=device)
    torch.testing.assert_close(torch.vmap(module)(images), torch.stack([*map(module, images)]))


@pytest.mark.parametrize("formula", [*FAMILIES, "B1 eval"])
def test_gradcheck(formula):
    ours, _, inputs = as_functions(formula, "cpu", torch.float64)
    leaves = [t.requires_grad_() for t in inputs]
    assert torch.autograd.gradcheck(ours, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, leaves)


def test_opinfo_samples(dtype, device, opinfo):
    info = opinfo["nn.functional.group_norm"]
    samples = list(info.reference_inputs(device, dtype, requires_grad=True))
    assert samples
    for each in (form for sample in samples for form in (sample, sample.noncontiguous())):
        leaves = {"input": each.input} | {
            name: value for name, value in each.kwargs.items() if torch.is_tensor(value)
        }
        exact = {
            name: leaf.detach().cpu().double().requires_grad_() for name, leaf in leaves.items()
        }
        options = each.kwargs | {"num_groups": each.args[0]}
        found = foldnorm.group_norm(**(options | leaves))
        # PyTorch's own backward pass fails on a bias without a weight.
        ones = {"weight": torch.ones(found.shape[1]).double()} if "weight" not in exact else {}
        expected = torch.group_norm(**(options | ones | exact))
        assert_accurate(found, expected)
        incoming = torch.randn_like(found)
        ours = torch.autograd.grad(found, list(leaves.values()), incoming)
        theirs = torch.autograd.grad(expected, list(exact.values()), incoming.cpu().double())
        for a, b in zip(ours, theirs, strict=True):
            assert_accurate(
                a, b if found.numel() else torch.zeros_like(b), terms=terms_like(incoming, a)
            )


def test_opcheck(device):
    x = make_image((2, 6, 3, 4), torch.float32, device, last=True).requires_grad_()
    planes = x.detach().contiguous().requires_grad_()
    w, b, v = (torch.randn(6, device=device, requires_grad=True) for _ in range(3))
    variance = torch.ones(6, device=device)
    ops = torch.ops.foldnorm
    for op, arguments in [
        (ops.group_norm, (x, 2, w, None, 1e-5, "silu", None)),
        (ops.evo_norm_s, (planes, 3, w, b, v, 1e-5, "silu", "std", None)),
        (ops.evo_norm_b, (x, "B0", w, b, v, variance, True, 0.1, 1e-3)),
        (ops.evo_norm_b, (x, "B1", w, b, None, variance, False, 0.1, 1e-3)),
        (ops.channel_norm, (x, w, b, 1e-6, True)),
        (ops.channel_norm, (planes, w, None, 1e-6, False)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_images_of_any_size(backend, last, device):
    formulas = [*FAMILIES, "S1 gelu", "B1 eval", "S0 plain", "rms"]
    model = torch.nn.Sequential(*(make_module(f, 12, 3, torch.float32, device) for f in formulas))
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    compiled = torch.compile(twin, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(2, 12, 5, 8), (4, 12, 7, 3)]:
        x = make_image(shape, torch.float32, device, last).requires_grad_()
        with foldnorm.plans.watch() as plans, torch._dynamo.config.patch(error_on_recompile=True):
            found = compiled(x)
        assert len(plans) == len(formulas)
        expected = model(x)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(
            torch.autograd.grad(found, [x, *twin.parameters()], x.detach()),
            torch.autograd.grad(expected, [x, *model.parameters()], x.detach()),
        )


def test_export(device):
    model = torch.nn.Sequential(*(make_module(f, 8, 2, torch.float32, device) for f in FAMILIES))
    x = make_image((2, 8, 4, 4), torch.float32, device)
    assert torch.equal(torch.export.export(model.eval(), (x,)).module()(x), model(x))


def test_autocast_gives_the_dtypes_of_pytorch_and_timm(device):
    x = make_image((2, 8, 4, 4), torch.bfloat16, device)
    ours = {f: make_module(f, 8, 2, torch.float32, device) for f in FAMILIES}
    with torch.autocast(device, torch.bfloat16):
        found = {formula: module(x) for formula, module in ours.items()}
        assert found["gn silu"].dtype == functional.group_norm(x, 2).dtype
        assert found["layer"].dtype == functional.layer_norm(x, (4,)).dtype
        assert found["S0"].dtype == found["B0"].dtype == x.dtype
    for formula, module in ours.items():
        state = {name: widened(tensor) for name, tensor in module.state_dict().items()}
        assert_accurate(found[formula], exact_image_norm(formula, module, widened(x), state)[0])


IMAGE = torch.ones(2, 6, 3, 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: foldnorm.group_norm(IMAGE, 4), r"\[2, 6, 3, 3\].* 4 groups.*divide the 6"),
        (lambda: foldnorm.group_norm(IMAGE, 0), "0 groups.*positive"),
        (lambda: foldnorm.group_norm(torch.ones(6), 2), r"\[6\], but must be \(N, C"),
        (lambda: foldnorm.group_norm(IMAGE, 2, torch.ones(5)), r"weight has shape \[5\].*\[6\]"),
        (lambda: foldnorm.group_norm(IMAGE, 2, None, torch.ones(6, device="meta")), "bias is on"),
        (lambda: foldnorm.group_norm(IMAGE.long(), 2), "input must be float32.*Long"),
        (lambda: foldnorm.group_norm(IMAGE.cfloat(), 2), "input must be float32.*Complex"),
        (lambda: foldnorm.group_norm(IMAGE.to_sparse(), 2), "input must be a dense"),
        (lambda: foldnorm.group_norm(IMAGE, 2, out_dtype=torch.int8), "out_dtype must be"),
        (lambda: foldnorm.group_norm(IMAGE, 2, activation="sulu"), "'sulu' is unknown.*silu"),
        (lambda: foldnorm.nn.GroupNorm(2, 6, activation="sulu"), "'sulu' is unknown"),
        (lambda: foldnorm.nn.EvoNorm2dS0(6)(IMAGE), "32 groups.*divide the 6"),
        (lambda: foldnorm.nn.EvoNorm2dS0(6, group_size=4), "group_size is 4.*6"),
        (lambda: foldnorm.nn.EvoNorm2dB0(6)(IMAGE[0]), r"\[6, 3, 3\], but must be \(N, C, H, W"),
        (lambda: foldnorm.nn.EvoNorm2dB1(5)(IMAGE), r"weight has shape \[5\].*\[6\]"),
        (lambda: foldnorm.nn.LayerNorm2d(3)(IMAGE), r"weight has shape \[3\].*each channel"),
    ],
)
def test_wrong_use_names_its_cause(call, cause):
    with pytest.raises((RuntimeError, ValueError), match=cause):
        call()
