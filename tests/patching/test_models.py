"""Patched models of timm and Hugging Face, beside their originals."""

import copy
import inspect
import pickle

import pytest
import torch

import foldnorm

from patching.test_patch import assert_same_step, kernel_calls, patched_twin, randomized

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("full_precision")]

SMALL = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
# (the configuration's arguments, the number of norms)
TEXT_MODELS = {
    "gpt2": ({"vocab_size": 100, "n_embd": 64, "n_layer": 2, "n_head": 4}, 5),
    "bert": (SMALL, 5),
    "llama": (DECODER, 5),
    "qwen2": (DECODER, 5),
    "qwen3": (DECODER, 9),
    "gemma": (DECODER, 5),
    "gemma2": (DECODER, 9),
    "gemma3_text": (DECODER, 13),
    "t5": ({"vocab_size": 100, "d_model": 64, "d_ff": 96, "num_layers": 2, "num_heads": 4}, 12),
}
IMAGE_MODELS = {
    "vit_tiny_patch16_224": ({"img_size": 64}, 25),
    "convnext_atto": ({}, 17),
    "convnext_tiny": ({}, 23),
    "resnetv2_50d_gn": ({}, 51),
    "resnetv2_50d_evos": ({}, 51),
    "regnetz_c16_evos": ({}, 68),
}


def perturbed(model):
    """Fresh norms have weights of 1 and biases of 0, which hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def step(model, forward):
    torch.manual_seed(1)  # the same dropout
    output = forward(model)
    gradients = torch.autograd.grad(output.sin().sum(), list(model.parameters()), allow_unused=True)
    return output.detach(), torch.cat([each.flatten() for each in gradients if each is not None])


def step_and_exact_step(model, original, forward):
    """The second is the original's in float64. Its ReLUs open where the first one's did, since one
    input on the other side of zero would change the gradients more than all rounding does."""
    exact = copy.deepcopy(original).double()
    hooks = []
    for own, twin in zip(model.modules(), exact.modules(), strict=True):
        if isinstance(twin, torch.nn.GroupNorm) and isinstance(twin.act, torch.nn.ReLU):
            opened = []
            twin.act.inplace = False
            twin.act.register_forward_hook(lambda _, x, __, opened=opened: x[0] * opened.pop())
            hooks.append(own.register_forward_hook(lambda _, __, y, to=opened: to.append(y > 0)))
    found = step(model, forward)
    for hook in hooks:
        hook.remove()
    return found, step(exact, forward)


def assert_patched_model_matches(model, forward, norms):
    """The patched model may be as far from float64's results as the original is, with a margin."""
    ours = patched_twin(model)
    with foldnorm.plans.watch() as plans:
        found, exact = step_and_exact_step(ours, model, forward)
    assert len(plans) == 2 * norms
    expected = zip(*step_and_exact_step(model, model, forward), strict=True)
    for own, truth, (theirs, their_truth) in zip(found, exact, expected, strict=True):
        assert own.dtype == theirs.dtype
        assert (own - truth).norm() <= 3 * (theirs - their_truth).norm() + 1e-5 * truth.norm()
    assert torch.equal(step(pickle.loads(pickle.dumps(ours)), forward)[0], found[0])


def text_model(name, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **TEXT_MODELS[name][0])
    model = perturbed(transformers.AutoModel.from_config(config)).to(device).eval()
    tokens = torch.randint(1, 100, (3, 10), device=device)
    more = {"decoder_input_ids": tokens} if name == "t5" else {}
    return model, lambda model: model(tokens, **more).last_hidden_state


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models(name, device):
    assert_patched_model_matches(*text_model(name, device), TEXT_MODELS[name][1])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma", "t5"])
def test_every_module_of_a_text_model_keeps_its_dtype(name, autocast, device):
    model, forward = text_model(name, device)
    model = model if autocast else model.bfloat16()
    seen = []
    for each in (model, patched_twin(model)):
        seen.append([])
        for module in each.modules():
            module.register_forward_hook(lambda *a: seen[-1].append(getattr(a[2], "dtype", None)))
        with torch.autocast(device, torch.bfloat16, autocast):
            forward(each)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("name", ["gpt2", "gemma"])
def test_a_patched_text_model_compiles_into_one_graph(name, device):
    model, forward = text_model(name, device)
    ours = patched_twin(model)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled, forward), step(ours, forward), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"]
)
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_models(name, layout, device):
    timm = pytest.importorskip("timm")
    options, norms = IMAGE_MODELS[name]
    model = perturbed(timm.create_model(name, num_classes=10, **options))
    model = model.to(device, memory_format=layout)
    x = torch.randn(2, 3, 64, 64).to(device, memory_format=layout)
    assert_patched_model_matches(model, lambda m: m(x.to(next(m.parameters()).dtype)), norms)


def test_pretrained_weights(device):
    transformers = pytest.importorskip("transformers")
    name = "google-t5/t5-small"
    try:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    text = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    text = text.to(device)
    expected = model.generate(**text, max_new_tokens=12)
    assert_patched_model_matches(model, lambda m: m(**text, labels=expected[:, 1:]).logits, 32)
    assert torch.equal(patched_twin(model).generate(**text, max_new_tokens=12), expected)


@pytest.mark.parametrize(
    "name",
    [
        *("GroupNorm", "GroupNorm1", "GroupNormAct", "GroupNorm1Act"),
        *("LayerNorm", "LayerNormFp32", "LayerNormAct", "LayerNormActFp32"),
        *("LayerNorm2d", "LayerNorm2dFp32", "LayerNormAct2d", "LayerNormAct2dFp32"),
        *("RmsNorm", "RmsNormFp32", "RmsNormAct", "RmsNorm2d", "RmsNorm2dFp32", "RmsNormAct2d"),
        *("RmsNormActFp32", "RmsNormAct2dFp32", "LayerNormExp2d", "FilterResponseNormAct2d"),
        *(
            f"EvoNorm2d{variant}"
            for variant in ["B0", "B1", "B2", "S0", "S0a", "S1", "S1a", "S2", "S2a"]
        ),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"apply_act": False}, {"act_layer": "gelu"}, {"act_layer": "mish"}], ids=str
)
def test_timms_layers(name, options, device):
    layers = pytest.importorskip("timm.layers")
    make = getattr(layers, name, None) or getattr(layers.norm, name)
    accepted = inspect.signature(make).parameters
    module = randomized(make(64, **{k: v for k, v in options.items() if k in accepted})).to(device)
    ours = patched_twin(module)
    x = torch.randn(3, 64, 5, 64, device=device)
    for training in (True, False):
        assert_same_step(ours.train(training), module.train(training), x)
    is_composite = "mish" in options.values() and name.startswith(("EvoNorm2dS1", "EvoNorm2dS2"))
    assert kernel_calls(ours, x) == (0 if is_composite else 1)
    with torch.autocast(device, torch.bfloat16):
        assert ours(x.bfloat16()).dtype == module(x.bfloat16()).dtype


@pytest.mark.parametrize("name", ["GroupNormAct", "LayerNorm2d", "RmsNorm", "RmsNorm2d"])
def test_timms_fast_norms(name, device):
    layers = pytest.importorskip("timm.layers")
    module = randomized(getattr(layers, name)(64)).to(device)
    ours = patched_twin(module)
    x = torch.randn(3, 64, 5, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        for is_fast in (False, True):
            ours._fast_norm = module._fast_norm = is_fast
            assert ours(x).dtype == module(x).dtype
            assert kernel_calls(ours, x) == 1


@pytest.mark.parametrize("name", ["SimpleNorm", "SimpleNorm2d", "FilterResponseNormTlu2d"])
def test_timms_other_norms_are_skipped(name):
    module = getattr(pytest.importorskip("timm.layers"), name)(64)
    assert list(foldnorm.patch(module).skipped) == [""]
