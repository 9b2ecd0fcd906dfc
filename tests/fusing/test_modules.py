"""A fused module is still the module that it was."""

import copy
import functools
import gc
import inspect
import pickle
import random
import runpy
import threading
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foldnorm
from foldnorm._fusing import blocks, capture

from fusing.oracle import (
    Block,
    assert_same,
    fused_twin,
    kernel_calls,
    operators_in,
    perturbed,
    stack,
    step,
)
from patching import test_changes

EXAMPLES = Path(__file__).parents[2] / "examples"


def additions(model, x):
    """Each block has two, and fuses one."""
    return operators_in(model, x).count("aten::add")


@pytest.fixture
def graphs(monkeypatch):
    """An entry for each graph that is traced."""
    made, rewrite = [], capture.rewrite
    monkeypatch.setattr(capture, "rewrite", lambda *a, **k: made.append(1) or rewrite(*a, **k))
    return made


@pytest.fixture
def x(device):
    return torch.randn(2, 5, 16, device=device)


@pytest.mark.parametrize("name", ["tanimoto", "layer_norm", "evo_norm"])
def test_the_examples_run_on_one_kernel(name, device):
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    model = foldnorm.fuse(example["Model"](*example["get_init_inputs"]()).to(device))
    inputs = [each[:2].to(device) for each in example["get_inputs"]()]
    assert [kernel_calls(model, *inputs) for _ in range(2)] == [1, 1]
    found = step(model, *inputs)
    foldnorm.unpatch(model)
    assert kernel_calls(model, *inputs) == 0
    assert_same(found, step(model, *inputs))


def test_identity_state_and_signature_stay(x, device):
    model = stack(device)
    before = (list(model.modules()), list(model.parameters()), list(model.state_dict()))
    expected = step(model, x)
    assert foldnorm.fuse(foldnorm.fuse(model)) is model
    assert_same(step(model, x), expected)
    assert additions(model, x) == 3
    assert before[0] == list(model.modules())
    assert all(a is b for a, b in zip(before[1], model.parameters(), strict=True))
    assert before[2] == list(model.state_dict())
    assert inspect.signature(model[0].forward) == inspect.signature(Block().forward)
    assert len(foldnorm.unpatch(model)) == 10
    assert (type(model[0]), vars(model[0]).keys()) == (Block, vars(Block()).keys())
    assert all(map(torch.equal, step(model, x), expected))


def test_alike_blocks_and_all_lengths_share_graphs(graphs, device):
    model = stack(device, depth=12)
    fused = fused_twin(model)
    for length in range(2, 30):
        x = torch.randn(2, length, 16, device=device, requires_grad=True)
        assert_same([fused(x)], [model(x)])
    assert len(graphs) == 2
    assert additions(fused, x) == 12


def test_rates_that_differ_by_layer_have_graphs_up_to_a_limit(graphs, x, device, monkeypatch):
    model = nn.Sequential(*(Block(dropout=0.01 * (i + 1)) for i in range(10))).to(device)
    fused = fused_twin(model)
    assert_same(step(fused, x), step(model, x))
    assert len(graphs) == 10
    monkeypatch.setattr(blocks, "_MOST_NODES", 50)
    assert_same(step(fused_twin(model), x), step(model, x))
    assert len(graphs) == 12


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate, x, device):
    model = foldnorm.fuse(stack(device))
    before = model(x)
    twin = duplicate(model)
    assert torch.equal(twin(x), before)
    assert additions(twin, x) == 3
    nn.init.zeros_(twin[0].mix.weight)
    assert not torch.equal(twin(x), before)
    assert torch.equal(model(x), before)


HOOKS = {
    "forward": lambda m: m.norm2.register_forward_hook(lambda _, __, y: y * 2),
    "before": lambda m: m.norm2.register_forward_pre_hook(lambda _, x: x[0].sin()),
    "backward": lambda m: m.mix.register_full_backward_hook(lambda _, g, __: (g[0] * 3,)),
    "own": lambda m: m.register_forward_hook(lambda _, __, y: y * 2),
    "global": lambda m: nn.modules.module.register_module_forward_hook(
        lambda called, _, y: y * 2 if called is m.norm2 else y
    ),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_later_hooks_run(kind, x, device):
    model = stack(device)
    fused = fused_twin(model)
    step(fused, x)
    with HOOKS[kind](model[1]), HOOKS[kind](fused[1]):
        assert_same(step(fused, x), step(model, x))
    assert_same(step(fused, x), step(model, x))
    assert additions(fused, x) == 3


CHANGES = {
    "eps": lambda m: setattr(m.norm2, "eps", 0.5),
    "bias": lambda m: setattr(m.norm1, "bias", None),
    "child": lambda m: setattr(m, "norm2", nn.Tanh()),
    "forward": lambda m: setattr(m.norm2, "forward", torch.cos),
    "frozen": lambda m: m.requires_grad_(False),
    "parametrization": lambda m: nn.utils.parametrize.register_parametrization(
        m.norm2, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_later_changes_are_followed(kind, x, device):
    model = stack(device)
    fused = fused_twin(model)
    step(fused, x)
    CHANGES[kind](model[1])
    CHANGES[kind](fused[1])
    assert_same(step(fused, x), step(model, x))


class Around(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x + x.sin()).relu()


@pytest.mark.parametrize("kind", test_changes.CHANGES)
def test_changes_to_a_captured_norm_are_followed(kind, device):
    make, change, _ = test_changes.CHANGES[kind]
    model, x = perturbed(Around(make())).to(device), torch.randn(test_changes.SQUARE, device=device)
    fused = fused_twin(model)
    step(fused, x)
    for each in (model, fused):
        change(each.norm)
        each.to(device)
    assert_same(step(fused, x), step(model, x))


@pytest.mark.parametrize("kind", test_changes.OUTSIDE)
def test_changes_outside_it_are_followed(kind, device, monkeypatch):
    make, *arguments = test_changes.OUTSIDE[kind]
    model, x = perturbed(Around(make())).to(device), torch.randn(test_changes.SQUARE, device=device)
    fused = fused_twin(model)
    step(fused, x)
    monkeypatch.setattr(*arguments, raising=False)
    assert_same(step(fused, x), step(model, x))


def test_a_weight_whose_data_is_replaced(device):
    model = Around(test_changes.Flexible()).to(device, torch.float16)
    fused, x = fused_twin(model), torch.randn(2, 12, device=device).half()
    for _ in range(2):
        fused(x)
    found, expected = fused.float()(x), model.float()(x)
    assert found.dtype == expected.dtype == torch.float32
    assert_same([found.half()], [expected.half()])


def test_a_call_without_arithmetic_runs_once(x):
    class Skipping(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    fused = foldnorm.fuse(Skipping())
    assert (fused(x) is x, fused.calls) == (True, 1)


def test_graphs_keep_no_tensor_alive(x, device):
    fused, x = foldnorm.fuse(stack(device)), x.clone()
    step(fused, x), fused(x)
    references = [weakref.ref(each) for each in (x, *fused.parameters())]
    gc.collect()  # what tracing left
    del fused, x
    assert [each() for each in references] == [None] * len(references)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.norm, self.reentrant = Block(dropout=0.3), nn.LayerNorm(16), reentrant

    def forward(self, x):
        return self.norm(x + checkpoint(self.block, x, use_reentrant=self.reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant, x, device):
    def gradients(model):
        torch.manual_seed(1)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            output = model(x.clone().requires_grad_())
        output.sin().sum().backward()
        return [each.grad for each in model.parameters()], len(saved)

    model = Checkpointed(reentrant).to(device)
    (found, ours), (expected, theirs) = gradients(fused_twin(model)), gradients(model)
    assert_same(found, expected)
    assert ours <= theirs


@pytest.mark.parametrize(
    "observer",
    [
        HOOKS["own"],
        lambda m: m.mix.register_forward_hook(lambda *_: None),
        lambda _: FlopCounterMode(display=False),
    ],
)
def test_checkpointing_after_a_forward_pass_that_was_observed(observer, x, device):
    block = Block().to(device)
    fused, x = fused_twin(block), x.requires_grad_()
    fused(x)
    found = []
    for each in (fused, block):
        with observer(each):
            output = checkpoint(each.forward, x, use_reentrant=False)
        found.append(torch.autograd.grad(output.sin().sum(), x))
    assert_same(*found)


class Odd(Block):
    def __init__(self, extra):
        super().__init__()
        self.extra, self.calls, self.seen = extra, 0, []

    def forward(self, x):
        return self.extra(self, super().forward(x))


def counting(module, y):
    module.calls += 1
    return y * module.calls


ODD = {
    "a branch on values": lambda _, y: y * 2 if y.sum() > 0 else y,
    "a counter": counting,
    "a list": lambda m, y: m.seen.append(1) or y * len(m.seen),
    "random": lambda _, y: y * random.random(),
    "numpy": lambda _, y: y * float(numpy.random.rand()),
    "item": lambda _, y: y * y.max().item(),
    "a mask": lambda _, y: y[y[..., 0] > 0],
    "is_compiling": lambda _, y: y * 2 if torch.compiler.is_compiling() else y,
    "a tensor's hook": lambda _, y: (y.register_hook(lambda g: g * 2), y)[1],
}


@pytest.mark.parametrize("kind", ODD)
def test_code_with_effects_and_breaks(kind, x, device, graphs):
    def run(model):
        random.seed(0)
        numpy.random.seed(0)
        return [each for _ in range(10) for each in step(model, x)]

    model = Odd(ODD[kind]).to(device)
    assert_same(run(fused_twin(model)), run(model))
    assert len(graphs) <= 8


def test_an_error_is_the_models_own_and_changes_nothing(x, device):
    fused = foldnorm.fuse(stack(device))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        fused(x[..., :8])
    assert additions(fused, x) == 3


def test_dynamos_settings_stay_and_a_reset_is_survived(x, device):
    settings = torch._dynamo.config.get_config_copy()
    fused = foldnorm.fuse(stack(device))
    before = fused(x)
    assert torch._dynamo.config.get_config_copy() == settings
    torch._dynamo.reset()
    assert torch.equal(fused(x), before)
    assert additions(fused, x) == 3


def test_transforms_tracers_and_second_derivatives(x, device):
    def second(model):
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(model(leaf).sin().sum(), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)[0]

    def inferred(model):
        with torch.inference_mode():
            return model(x)

    model = stack(device)
    fused = fused_twin(model)
    fused(x)
    for use in (
        second,
        inferred,
        lambda m: torch.vmap(m)(x),
        lambda m: torch.func.grad(lambda x: m(x).sin().sum())(x),
        lambda m: torch.func.functional_call(m, {"0.norm2.weight": x[0, 0]}, x),
        lambda m: torch.export.export(m, (x,)).module()(x),
        lambda m: torch.compile(m, backend="aot_eager", fullgraph=True)(x),
        lambda m: m[1:](x),
        lambda m: m[0](x=x, scale=2.0),
        lambda m: m.double()(x.double()).float(),
    ):
        assert_same([use(fused)], [use(model)], roundings=1000)


def test_threads(x, device):
    model = stack(device)
    fused, found = fused_twin(model), []
    threads = [threading.Thread(target=lambda: found.append(fused(x))) for _ in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert_same(found, [model(x)] * 4)


@pytest.mark.cuda
def test_cuda_graphs_and_replicas():
    model, x = stack("cuda"), torch.randn(2, 5, 16, device="cuda")
    fused = fused_twin(model)
    assert_same([nn.parallel.replicate(fused, [0])[0](x)], [model(x)])
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        fused(x)
        with torch.cuda.graph(graph):
            output = fused(x)
    x.normal_()
    graph.replay()
    assert_same([output], [model(x)])


def test_a_decorator_keeps_the_function_and_serves_methods(x):
    class Holder:
        @foldnorm.fuse
        def normalized(self, x, *, eps=0.5):
            """Words."""
            return nn.functional.layer_norm(x, (16,), eps=eps)

    assert Holder.normalized.__doc__ == "Words."
    assert kernel_calls(functools.partial(Holder().normalized, eps=0.1), x) == 1


@pytest.mark.parametrize("wrong", [3, None, "model", Block])
def test_wrong_targets(wrong):
    with pytest.raises(TypeError, match="a module, a pipeline or a function"):
        foldnorm.fuse(wrong)


def _generated_forward():
    """As code generators make it: its `__module__` is None."""
    names = {}
    exec("def forward(self, x):\n    return self.norm(x + x.flip(0))", names)
    return names["forward"]


class _CallableForward:
    def __get__(self, module, kind):
        return self if module is None else functools.partial(_generated_forward(), module)

    def __call__(self, module, x):
        return _generated_forward()(module, x)


@pytest.mark.parametrize(
    "forward",
    [_generated_forward(), functools.partialmethod(_generated_forward()), _CallableForward()],
    ids=["generated", "partial", "callable"],
)
def test_a_forward_that_no_file_defines(forward, x, device):
    model = type("Generated", (nn.Module,), {"forward": forward})()
    model.norm = nn.LayerNorm(16, device=device)
    expected = step(model, x)
    assert "norm" in str(foldnorm.explain(model, x))
    assert_same(step(foldnorm.fuse(model), x), expected)
    assert kernel_calls(model, x) == 1
