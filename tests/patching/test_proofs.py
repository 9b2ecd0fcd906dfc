"""What `patch` can prove to be a norm, and what it leaves alone."""

import random
import time

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import foldnorm

from patching.test_patch import (
    IMAGE,
    ROWS,
    Custom,
    EvoNorm,
    assert_same_step,
    gemma,
    kernel_calls,
    llama,
    patched_twin,
    randomized,
    rms,
)


def centered(x, dim=-1):
    return x - x.mean(dim, keepdim=True)


def in_place(self, x):
    scale = (x * x).sum(-1, keepdim=True)
    scale /= x.shape[-1]
    return (x * scale.add_(self.eps).rsqrt_()).mul_(self.weight)


def with_moments(self, x):
    variance, mean = torch.var_mean(x, dim=1, correction=0, keepdim=True)
    scale = self.weight[:, None, None] / torch.sqrt(variance + self.eps)
    return x * scale - mean * scale


def in_groups(self, x):
    grouped = x.reshape(x.size(0), 4, -1)
    z = centered(grouped) / (grouped.var(-1, unbiased=False, keepdim=True) + self.eps) ** 0.5
    return functional.silu(z.view_as(x) * self.weight.view(-1, 1, 1))


def checking(self, x):
    if x.shape[-1] != 12:
        raise ValueError("the width must be 12")
    with torch.autocast(x.device.type, enabled=False):
        return llama(self, x)


# (the formula, the weight's shape, the input's)
SPELLINGS = {
    "a power": (
        lambda m, x: x * torch.pow(x.pow(2).mean(-1, True) + m.eps, -0.5) * m.weight,
        12,
        ROWS,
    ),
    "a constant eps": (lambda m, x: m.weight * rms(x, 1e-2), 12, ROWS),
    "an eps of 0": (lambda m, x: m.weight * rms(x, 0), 12, ROWS),
    "an unused weight": (lambda m, x: rms(x, m.eps), 12, ROWS),
    "a sum": (
        lambda m, x: m.weight * x / ((x**2).sum(-1)[..., None] * (1 / 12) + m.eps).sqrt(),
        12,
        ROWS,
    ),
    "in place": (in_place, 12, ROWS),
    "centered": (lambda m, x: m.weight * rms(centered(x), m.eps), 12, ROWS),
    "flattened": (lambda m, x: llama(m, x.reshape(-1, x.size(-1))).view(x.shape), 12, ROWS),
    "with a check": (checking, 12, ROWS),
    "with an activation": (lambda m, x: llama(m, x).relu(), 12, ROWS),
    "moments of channels": (with_moments, 12, IMAGE),
    "groups": (in_groups, 12, IMAGE),
    "a weight of (1, 1, C)": (llama, (1, 1, 12), ROWS),
    "a weight for each head": (llama, (5, 12), ROWS),
    "a weight of (C, 1, 1)": (lambda m, x: m.weight * rms(x, m.eps, 1), (12, 1, 1), IMAGE),
    "a weight of (1, C, 1, 1)": (lambda m, x: m.weight * rms(x, m.eps, 1), (1, 12, 1, 1), IMAGE),
}


@pytest.mark.parametrize(("formula", "weight", "shape"), SPELLINGS.values(), ids=SPELLINGS)
def test_any_spelling_runs_on_the_kernels(formula, weight, shape, device):
    module, x = randomized(Custom(formula, weight)).to(device), torch.randn(shape, device=device)
    twin = patched_twin(module)
    assert kernel_calls(twin, x) == 1
    assert_same_step(twin, module, x)


@pytest.mark.parametrize(
    ("weight", "shape"), [((1, 1, 12), (5, 12)), ((12,), (5, 1)), ((1,), ROWS), ((5, 1), ROWS)]
)
def test_broadcasting_that_no_kernel_does_is_kept(weight, shape, device):
    module, twin = (Custom(llama).to(device) for _ in range(2))
    foldnorm.patch(twin)
    module.weight = twin.weight = nn.Parameter(torch.randn(weight, device=device))
    x = torch.randn(shape, device=device)
    assert torch.equal(twin(x), module(x))


def test_the_default_eps_of_rms_norm_is_pytorchs(dtype, device):
    module = nn.RMSNorm(12, device=device, dtype=dtype)
    x = 1e-3 * torch.randn(ROWS, device=device, dtype=dtype)
    torch.testing.assert_close(patched_twin(module)(x), module(x))


@pytest.mark.parametrize("act", [nn.Mish, nn.PReLU])
def test_an_evo_norm_may_have_any_activation(act, device):
    module = randomized(EvoNorm(act())).to(device)
    assert_same_step(patched_twin(module), module, torch.randn(IMAGE, device=device))


def test_an_evo_norm_whose_activation_overwrites_the_input_is_skipped():
    assert "changes its input" in foldnorm.patch(EvoNorm(nn.ReLU(inplace=True))).skipped[""]


@pytest.mark.parametrize("length", [0, 5], ids=["empty", "part"])
@pytest.mark.parametrize(
    "make", [lambda: nn.RMSNorm(12), lambda: Custom(llama)], ids=["torch", "Llama"]
)
@pytest.mark.parametrize("patches_first", [False, True])
def test_a_sharded_weight_does_not_change_the_norm(patches_first, make, length, device):
    """FSDP1 and ZeRO-3 keep a shard in the parameter, and put the whole there for each call."""
    module, twin = randomized(make()).to(device), make().to(device)
    if patches_first:
        foldnorm.patch(twin)
    twin.weight.data = torch.empty(length, device=device)
    report = foldnorm.patch(twin)
    if not length and not patches_first:
        assert "shard" in report.skipped[""]
    twin.weight.data = module.weight.data
    x = torch.randn(ROWS, device=device) + 3
    assert_same_step(twin, module, x)
    assert kernel_calls(twin, x) == (patches_first or bool(report.patched))


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return llama(self, x)


def remembering(self, x):
    self.__dict__.setdefault("seen", []).append(x)
    return llama(self, x)


def stopping_gradients(self, x):
    return self.weight * x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + self.eps)


DIFFERING = {
    "unbiased": lambda m, x: (
        m.weight * (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + m.eps).sqrt()
    ),
    "eps outside": lambda m, x: m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps),
    "another activation": lambda m, x: llama(m, x).sigmoid(),
    "a clamp": lambda m, x: llama(m, x.clamp(-100, 100)),
    "a squared weight": lambda m, x: m.weight * llama(m, x),
    "another dimension": lambda m, x: m.weight * rms(x, m.eps, 0),
    "a slightly other scale": lambda m, x: llama(m, x) * (1 + 1e-9),
    "a weight before the statistics": lambda m, x: rms(x * m.weight, m.eps),
    "rounding by a large sum": lambda m, x: llama(m, x) + 2**20 - 2**20,
    "a division that cancels": lambda m, x: llama(m, x) * x / x,
    "a root that cancels": lambda m, x: llama(m, x.square().sqrt()),
    "a gradient of half the size": lambda m, x: llama(m, x / 2 + x.detach() / 2),
    "stopped gradients": stopping_gradients,
}


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-100, 100)


def hooking(self, x):
    output = llama(self, x)
    output.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return output


def without_gradients(self, x):
    with torch.no_grad():
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
    return self.weight * x * scale


def through_a_view(self, x):
    output = llama(self, x)
    output.view(-1).mul_(2)
    return output


def hiding_errors(self, x):
    try:
        x = x.nan_to_num()
    except Exception:
        x = x.float()
    return llama(self, x)


def twice_if(condition):
    return lambda m, x: llama(m, x) * (2 if condition(m, x) else 1)


LOOKALIKES = {name: (formula, "differs") for name, formula in DIFFERING.items()} | {
    "a clamp of the result": (lambda m, x: llama(m, x).clamp(-10, 10), "with clamp"),
    "nan_to_num": (lambda m, x: llama(m, x.nan_to_num()), "nan_to_num"),
    "hidden errors": (hiding_errors, "nan_to_num"),
    "a clipped gradient": (lambda m, x: llama(m, ClippedGradient.apply(x)), "backward pass"),
    "a hook on a tensor": (hooking, "register_hook"),
    "statistics without gradients": (without_gradients, "detach"),
    "rounding on the way": (lambda m, x: llama(m, x.half().float()), "rounds to torch.float16"),
    "dropout in training": (
        lambda m, x: functional.dropout(llama(m, x), 0.1, m.training),
        "in training, it applies dropout",
    ),
    "seldom random": (lambda m, x: llama(m, x) * (torch.rand(()) < 0.9999), "torch.rand"),
    "Python's random numbers": (lambda m, x: llama(m, x) * (random.random() < 2), "random.random"),
    "a branch on dtype": (twice_if(lambda m, x: x.dtype == torch.float16), "in torch.float16"),
    "a branch on the device": (twice_if(lambda m, x: x.is_cuda), "on a GPU"),
    "a branch on autocast": (twice_if(lambda m, x: torch.is_autocast_enabled("cpu")), "autocast"),
    "a branch on gradients": (twice_if(lambda m, x: not torch.is_grad_enabled()), "gradients"),
    "a branch on a long input": (twice_if(lambda m, x: x.shape[-2] > 4096), "size"),
    "a branch on one length": (twice_if(lambda m, x: x.size(-2) != 77), "size"),
    "a branch on values": (twice_if(lambda m, x: x.abs().sum()), "values in a tensor"),
    "a branch on a weight": (twice_if(lambda m, x: m.weight.sum().item() > 1e3), "values in a"),
    "a branch on a subclass": (twice_if(lambda m, x: isinstance(x, nn.Parameter)), "Parameter"),
    "a count": (counting, "changes the attribute calls"),
    "a record": (remembering, "__dict__"),
    "printing": (lambda m, x: print("called") or llama(m, x), "print"),
    "a changed input": (lambda m, x: llama(m, x.mul_(1 + 1e-7)), "changes its input"),
    "a changed weight": (lambda m, x: (llama(m, x), m.weight.mul_(2))[0], "changes its weight"),
    "a change through a view": (through_a_view, "in place"),
    "two results": (lambda m, x: (llama(m, x), x), "not a tensor"),
    "an error": (lambda m, x: 1 / 0, "ZeroDivisionError"),
}


@pytest.mark.parametrize(("formula", "reason"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_what_only_resembles_a_norm_is_skipped(formula, reason):
    model = nn.Sequential(Custom(formula)).eval()
    before = dict(vars(model[0]))
    report = foldnorm.patch(model)
    assert not report.patched
    assert reason in report.skipped["0"]
    assert report.skipped["0"] in str(report)
    assert type(model[0]) is Custom
    assert vars(model[0]).keys() == before.keys()


def test_an_unbiased_variance_is_noticed_in_wide_rows():
    module = Custom(DIFFERING["unbiased"])
    module.weight = nn.Parameter(torch.ones(32768))
    assert not foldnorm.patch(module).patched


def test_each_module_that_cannot_be_patched_has_its_reason():
    class GatedNorm(nn.RMSNorm):
        def forward(self, x, gate=None):
            return super().forward(x)

    class NormWithChild(nn.LayerNorm):
        def __init__(self):
            super().__init__(4)
            self.inner = nn.LayerNorm(4, bias=False)

    model = nn.ModuleDict(
        {
            "(x, gate)": GatedNorm(4),
            "inner": NormWithChild(),
            "on the instance": nn.LayerNorm(4),
            "parametrizations": nn.LayerNorm(4),
            "across ranks": nn.SyncBatchNorm(4),
            "values in a tensor": nn.BatchNorm1d(4, momentum=None),
            "already": foldnorm.nn.LayerNorm(4),
        }
    )
    model["on the instance"].forward = torch.sin
    parametrize.register_parametrization(model["parametrizations"], "weight", nn.Softplus())
    if hasattr(torch.jit, "script"):  # which PyTorch 2.16 no longer has
        model["TorchScript"] = torch.jit.script(nn.LayerNorm(4))
    model["others"] = nn.Sequential(nn.Linear(4, 4), nn.CosineSimilarity())
    report = foldnorm.patch(model)
    assert report.patched == ["inner.inner"]
    assert list(report.skipped) == list(model)[:-1]
    assert all(name in reason for name, reason in report.skipped.items())


def test_settings_that_differ_within_a_class_are_told_apart():
    model = nn.Sequential(Custom(llama), Custom(DIFFERING["a clamp"]), Custom(gemma))
    assert foldnorm.patch(model).patched == ["0", "2"]


def test_an_unusual_case_is_proved_before_it_runs(device):
    def is_unusual(module, x):
        return x.dim() == 2 or (module.training and x.dtype == torch.bfloat16)

    module = Custom(twice_if(is_unusual)).to(device)
    twin = patched_twin(module)
    x = torch.randn(ROWS, device=device)
    for each in (x[0], x.bfloat16()):
        assert torch.equal(twin(each), module(each))
    assert kernel_calls(twin.eval(), x.bfloat16()) == kernel_calls(twin.train(), x) == 1


def test_a_proof_has_no_effect(capsys):
    seen = []
    module = Custom(lambda m, x: seen.append(x) or llama(m, x))
    own = Custom(lambda m, x: m.seen.append(1) or llama(m, x))
    own.seen = []
    assert not foldnorm.patch(nn.Sequential(module, own, Custom(LOOKALIKES["printing"][0]))).patched
    assert not seen
    assert not own.seen
    assert not capsys.readouterr().out


def numbered(index):
    module = Custom(llama, 4096)
    module.layer_idx = index
    return module


@pytest.mark.parametrize(
    "make",
    [lambda: [nn.LayerNorm((64, 256, 256))], lambda: [numbered(i) for i in range(100)]],
    ids=["huge", "many"],
)
def test_patch_is_quick(make):
    model = nn.Sequential(*make())
    start = time.process_time()
    assert len(foldnorm.patch(model).patched) == len(model)
    assert time.process_time() - start < 1
