"""What a patched module keeps: its results, dtypes, strides, identity and ways to be run."""

import copy
import io
import pickle
import random
import subprocess
import sys
import threading
from functools import partial
from itertools import permutations

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import foldnorm


def randomized(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.uniform_(-0.5, 1.5)
    return module


def patched_twin(module):
    twin = copy.deepcopy(module)
    report = foldnorm.patch(twin)
    assert report.patched, report
    assert not report.skipped, report
    return twin


def kernel_calls(module, x):
    with foldnorm.plans.watch() as plans:
        module(x)
    return len(plans)


def assert_same_step(ours, theirs, x):
    results = []
    for module in (ours, theirs):
        leaf = x.detach().requires_grad_()
        output = module(leaf)
        leaves = [leaf, *module.parameters()]
        gradients = torch.autograd.grad(output.sin().sum(), leaves, allow_unused=True)
        results.append([output, *gradients, *module.buffers()])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


class Custom(nn.Module):
    """A norm of width 12 that computes `formula(self, x)`."""

    def __init__(self, formula, shape=(12,)):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))
        self.eps = 1e-6
        self.formula = formula

    def forward(self, hidden):
        return self.formula(self, hidden)


def rms(x, eps, dim=-1):
    return x * torch.rsqrt(x.square().mean(dim, keepdim=True) + eps)


def llama(self, x):
    return self.weight * rms(x.float(), self.eps).to(x.dtype)


def gemma(self, x):
    return (rms(x.float(), self.eps) * (1 + self.weight.float())).to(x.dtype)


def t5(self, x):
    return self.weight * rms(x.float(), self.eps).to(self.weight.dtype)


class Permuting(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ByRank(nn.LayerNorm):
    def forward(self, x):
        if x.dim() == 4:
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)
        return super().forward(x) * 2


class GroupNormAct(nn.GroupNorm):
    def __init__(self, act, drop=None):
        super().__init__(3, 12)
        self.drop = drop or nn.Identity()
        self.act = act

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class OwnGelu(nn.Module):
    def forward(self, x):
        return functional.gelu(x)


class EvoNorm(nn.Module):
    """S1, as timm writes it."""

    def __init__(self, act):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(12)), nn.Parameter(torch.zeros(12))
        self.act, self.groups, self.eps, self.apply_act = act, 3, 1e-5, True

    def forward(self, x):
        n, c, h, w = x.shape
        if self.apply_act:
            grouped = x.reshape(n, self.groups, c // self.groups, h, w)
            variance = grouped.float().var((2, 3, 4), unbiased=False, keepdim=True)
            deviation = variance.add(self.eps).sqrt_().to(x.dtype).expand(grouped.shape)
            x = self.act(x) / deviation.reshape(n, c, h, w)
        weight, bias = (each.view(1, -1, 1, 1).to(x.dtype) for each in (self.weight, self.bias))
        return x * weight + bias


ROWS, IMAGE = (3, 5, 12), (3, 12, 5, 7)
MATCHING = {
    "LayerNorm": (partial(nn.LayerNorm, 12), ROWS),
    "LayerNorm without a bias": (partial(nn.LayerNorm, 12, bias=False), ROWS),
    "LayerNorm without parameters": (partial(nn.LayerNorm, 12, elementwise_affine=False), ROWS),
    "LayerNorm of two dimensions": (partial(nn.LayerNorm, (5, 12)), ROWS),
    "LayerNorm with a tiny eps": (partial(nn.LayerNorm, 12, 1e-12), ROWS),
    "LayerNorm of width 1": (partial(nn.LayerNorm, 1), (3, 1)),
    "LayerNorm of width 2": (partial(nn.LayerNorm, 2), (3, 2)),
    "RMSNorm": (partial(nn.RMSNorm, 12), ROWS),
    "GroupNorm": (partial(nn.GroupNorm, 3, 12), IMAGE),
    "GroupNorm of single channels": (partial(nn.GroupNorm, 12, 12), IMAGE),
    "GroupNorm without parameters": (partial(nn.GroupNorm, 3, 12, affine=False), IMAGE),
    "GroupNorm of one bare group": (partial(nn.GroupNorm, 1, 12, affine=False), IMAGE),
    "like Llama": (partial(Custom, llama), ROWS),
    "like Gemma": (partial(Custom, gemma), ROWS),
    "like T5": (partial(Custom, t5), ROWS),
    "permuting": (partial(Permuting, 12), IMAGE),
    "by rank": (partial(ByRank, 12), IMAGE),
    "with ReLU": (lambda: GroupNormAct(nn.ReLU(inplace=True)), IMAGE),
    "with its own GELU": (lambda: GroupNormAct(OwnGelu()), IMAGE),
    "with ReLU6": (lambda: GroupNormAct(nn.ReLU6()), IMAGE),
    "with PReLU": (lambda: GroupNormAct(nn.PReLU(12)), IMAGE),
    "EvoNorm": (lambda: EvoNorm(nn.SiLU()), IMAGE),
}


@pytest.fixture(params=MATCHING)
def subject(request, device):
    make, shape = MATCHING[request.param]
    return randomized(make()).to(device), 4 * torch.randn(shape, device=device)


def test_values_and_gradients_are_kept(subject):
    module, x = subject
    twin = patched_twin(module)
    assert kernel_calls(twin, x) == 1
    assert_same_step(twin, module, x)


@pytest.mark.parametrize("autocast", [False, True])
def test_dtypes_and_refusals_are_kept(subject, autocast, dtype, device):
    module, x = subject
    twin = patched_twin(module)
    for held in (torch.float32, torch.bfloat16, torch.float64):
        found = []
        for each in (module, twin):
            try:
                with torch.autocast(device, torch.bfloat16, autocast):
                    found.append(each.to(held)(x.to(dtype)).dtype)
            except RuntimeError as error:
                found.append(str(error))
        assert found[0] == found[1]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_first_call_can_be_compiled(subject, backend, device):
    module, x = subject
    torch.compiler.reset()
    compiled = torch.compile(patched_twin(module), fullgraph=True, backend=backend)
    with torch.autocast(device, torch.float16):
        assert compiled(x.half()).dtype == module(x.half()).dtype
    assert_same_step(compiled, module, x)
    if backend == "aot_eager":  # Inductor is left the short rows
        assert kernel_calls(compiled, x.requires_grad_()) == 1


def test_a_module_stays_itself():
    shared = nn.LayerNorm(12)
    model = nn.Sequential(shared, Custom(llama), shared)
    seen = []
    shared.register_forward_pre_hook(lambda *_: seen.append("before"))
    shared.register_forward_hook(lambda *_: seen.append("after"))
    shared.weight.register_hook(lambda _: seen.append("gradient"))
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    torch_random, python_random = torch.get_rng_state(), random.getstate()

    assert foldnorm.patch(model).patched == ["0", "1"]
    assert not seen
    assert torch.equal(torch.get_rng_state(), torch_random)
    assert random.getstate() == python_random
    assert model[0] is model[2] is shared
    assert isinstance(shared, nn.LayerNorm)
    assert type(shared).__name__ == "LayerNorm"
    assert "foldnorm" in repr(shared)
    assert all(
        a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True)
    )
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    x = torch.randn(2, 12)
    model(x).sum().backward()
    assert seen == ["before", "after"] * 2 + ["gradient"]
    assert torch.equal(shared(input=x), shared(x))
    assert torch.equal(model[1](hidden=x), model[1](x))

    assert set(foldnorm.patch(model).skipped.values()) == {"it already runs on foldnorm"}
    assert foldnorm.unpatch(model) == ["0", "1"]
    assert [type(each) for each in model] == [nn.LayerNorm, Custom, nn.LayerNorm]
    assert kernel_calls(model, x) == 0
    assert foldnorm.unpatch(model) == []


def test_unpatch_under_a_parametrization():
    module = patched_twin(nn.LayerNorm(12))
    parametrize.register_parametrization(module, "weight", nn.Softplus())
    x = torch.randn(ROWS)
    expected = functional.layer_norm(x, (12,), module.weight)
    torch.testing.assert_close(module(x), expected)
    foldnorm.unpatch(module)
    assert torch.equal(module(x), expected)
    assert type(parametrize.remove_parametrizations(module, "weight")) is nn.LayerNorm


def test_other_input_goes_to_the_modules_own_forward():
    module = ByRank(12)
    x = torch.randn(ROWS)
    assert torch.equal(patched_twin(module)(x), module(x))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        patched_twin(nn.LayerNorm(11, elementwise_affine=False))(x)
    nested = torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged)
    assert patched_twin(nn.LayerNorm(12))(nested).is_nested


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Custom(llama)

    def forward(self, x):
        heads = x.view(3, 5, 4, 12).transpose(1, 2)
        return self.norm(heads).transpose(1, 2).view(3, 5, 48)


@pytest.mark.parametrize("compiles", [False, True])
def test_transposed_heads_can_be_merged_by_a_view(compiles, device):
    module, x = randomized(Attention()).to(device), torch.randn(3, 5, 48, device=device)
    twin = patched_twin(module)
    twin = torch.compile(twin, fullgraph=True, backend="aot_eager") if compiles else twin
    assert_same_step(twin, module, x)
    assert kernel_calls(twin, x.requires_grad_()) == 1


def layouts_of(x):
    """The same values in every order of dimensions, with gaps, and then broadcast ones."""
    for order in permutations(range(x.dim())):
        back = [order.index(dim) for dim in range(x.dim())]
        yield x.permute(order).contiguous().permute(back)
    yield torch.stack([x, x], -1)[..., 0]
    yield x[:1].expand_as(x)
    yield x.mT.contiguous().mT[:1]


@pytest.mark.parametrize(
    "name",
    ["LayerNorm", "RMSNorm", "like Llama", "like Gemma", "permuting", "GroupNorm", "EvoNorm"],
)
def test_the_output_has_the_originals_strides(name, device):
    make, shape = MATCHING[name]
    module = randomized(make()).to(device)
    twin = patched_twin(module)
    for x in layouts_of(torch.randn(shape, device=device)):
        found, expected = twin(x), module(x)
        assert kernel_calls(twin, x) == 1
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        is_last = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
        expected = x if name == "GroupNorm" and is_last else expected
        assert found.squeeze().stride() == expected.squeeze().stride(), x.stride()


@pytest.mark.parametrize("name", ["RMSNorm", "permuting", "EvoNorm"])
@pytest.mark.parametrize("shape", [(1, 12, 3, 12), (3, 12, 1, 12)])
def test_a_dimension_of_size_1_does_not_change_the_strides(shape, name, device):
    module = MATCHING[name][0]().to(device)
    twin = patched_twin(module)
    for x in layouts_of(torch.randn(shape, device=device)):
        for stride in (1, 12, 1000):
            own = x.as_strided(
                x.shape, [s if n > 1 else stride for n, s in zip(x.shape, x.stride(), strict=True)]
            )
            assert twin(own).squeeze().stride() == module(own).squeeze().stride(), own.stride()


@pytest.mark.parametrize("last", [False, True])
def test_a_permuting_module_still_gives_channels_last(last, device):
    x = torch.randn(IMAGE, device=device)
    x = x.contiguous(memory_format=torch.channels_last) if last else x
    module = Permuting(12, device=device)
    assert patched_twin(module)(x).stride() == module(x).stride()


@pytest.mark.parametrize(
    "surroundings",
    [
        torch.inference_mode,
        torch.no_grad,
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
    ],
)
def test_patch_in_any_mode(surroundings):
    class Fresh(nn.LayerNorm):  # of which nothing is proved yet
        pass

    with surroundings():
        module = Fresh(12)
        assert foldnorm.patch(module).patched == [""]
    module = module.to_empty(device="cpu")
    with torch.inference_mode():
        assert kernel_calls(module, torch.randn(ROWS)) == 1


def test_selective_checkpointing_sees_the_same_operators_twice():
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    class Fresh(nn.LayerNorm):
        pass

    module, x = patched_twin(Fresh(12)), torch.randn(ROWS, requires_grad=True)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.ones.default])
    found = checkpoint(module, x, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (found, module(x))))


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_fx(strict):
    model = patched_twin(nn.Sequential(nn.LayerNorm(12), Custom(gemma)))
    x = torch.randn(ROWS)
    exported = torch.export.export(model, (x,), strict=strict).module()
    assert exported.code.count("foldnorm.row_norm") == 2
    assert "ones" not in exported.code
    assert torch.equal(exported(x), model(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, reloaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_are_patched_and_independent(subject, duplicate):
    module, x = subject
    model = patched_twin(nn.Sequential(module, module))
    model[0].owners = [model[0]]  # a cycle
    twin = duplicate(model)
    assert twin[0] is twin[1] is twin[0].owners[0]
    assert torch.equal(twin(x), model(x))
    assert kernel_calls(twin, x) == 2
    assert not {id(p) for p in twin.parameters()} & {id(p) for p in model.parameters()}
    foldnorm.unpatch(twin)
    assert type(twin[0]) is type(module)
    assert kernel_calls(model, x) == 2


def test_a_pickle_names_only_the_class_and_one_function():
    """Stored pickles depend on this form."""
    function, arguments, state = patched_twin(nn.LayerNorm(4)).__reduce_ex__(2)
    assert (function.__module__, function.__name__) == (
        "foldnorm._patching.classes",
        "awaiting_state",
    )
    assert arguments == (nn.LayerNorm,)
    assert state.keys() == vars(nn.LayerNorm(4)).keys()


def test_a_class_that_changed_since_pickling_loads_unpatched(monkeypatch):
    stored = pickle.dumps(patched_twin(Permuting(12)))
    monkeypatch.setattr(Permuting, "forward", lambda self, x: x)
    with pytest.warns(UserWarning, match="loaded unpatched"):
        assert type(pickle.loads(stored)) is Permuting


@pytest.mark.slow
def test_a_new_process_loads_a_pickle_and_imports_no_model_library(tmp_path):
    torch.save(patched_twin(nn.Sequential(nn.GroupNorm(2, 4))), tmp_path / "model.pt")
    script = (
        "import sys, torch; model = torch.load(sys.argv[1], weights_only=False);"
        "assert 'foldnorm' in repr(model); model(torch.randn(2, 4, 3));"
        "assert not {'timm', 'transformers', 'torch._dynamo', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


def test_a_call_works_when_no_thread_can_start(monkeypatch):
    class Fresh(nn.LayerNorm):
        pass

    def refuse(_):
        raise RuntimeError("can't start new thread")

    module, x = Fresh(12), torch.randn(ROWS)
    twin = patched_twin(module)
    with monkeypatch.context() as context:
        context.setattr(threading.Thread, "start", refuse)
        assert torch.equal(twin(x), module(x))
    assert kernel_calls(twin, x) == 1


def test_only_a_module_can_be_patched():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module or a pipeline, got dict"):
        foldnorm.patch({})
