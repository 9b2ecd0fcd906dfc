"""Small models with random weights, fused, beside their originals and those in float64."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

import foldnorm

from fusing.oracle import fused_twin, perturbed, step

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("full_precision")]

ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = ENCODER | {"vocab_size": 100, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
GPT = {"vocab_size": 100, "n_embd": 32, "n_layer": 2, "n_head": 4, "use_cache": False}
PAIRED = {"vocab_size": 100, "d_model": 32, "use_cache": False}
HALVES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
TRANSFORMERS = {
    **dict.fromkeys(("bert", "roberta", "electra", "modernbert", "deberta-v2"), TEXT),
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"), DECODER
    ),
    **dict.fromkeys(("olmo", "olmo2", "phi", "phi3", "starcoder2", "granite"), DECODER),
    "cohere": DECODER | {"use_qk_norm": True},
    "gpt_neox": TEXT | {"use_cache": False},
    "gpt2": GPT,
    "bloom": {"vocab_size": 100, "hidden_size": 32, "n_layer": 2, "n_head": 4, "use_cache": False},
    "falcon_mamba": {
        "vocab_size": 100,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "use_cache": False,
    },
    "mamba2": {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "use_cache": False}
    | {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4},
    "qwen3_next": DECODER
    | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    | {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
    | {f"linear_num_{side}_heads": 2 for side in ("key", "value")},
    "t5": PAIRED | {"d_ff": 48, "num_layers": 2, "num_heads": 4},
    "bart": PAIRED | HALVES,
}
TINY = {"depths": (1, 2, 1, 1), "dims": (8, 16, 24, 32)}
VIT = {"img_size": 32, "depth": 2, "embed_dim": 24, "num_heads": 3}
STAGES = {"layers": [1, 1, 1, 1], "channels": (128, 128, 128, 128)}
TIMM = {
    "vit_tiny_patch16_224": VIT | {"drop_path_rate": 0.2},
    "beit_base_patch16_224": VIT,
    "eva02_tiny_patch14_224": VIT | {"img_size": 28},
    "mixer_s32_224": {"img_size": 64},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "embed_dim": 12,
        "depths": (2, 2),
        "num_heads": (3, 6),
        "window_size": 4,
    },
    "convnext_tiny": TINY,
    "convnextv2_atto": TINY,
    "poolformer_s12": {},
    "resnetv2_50d_gn": STAGES,
    "resnetv2_50d_evos": STAGES,
    "resnet10t": {},
    "resnet26": STAGES,
    "mobilenetv2_035": {},
    "test_efficientnet": {},
}


def text_model(name):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **TRANSFORMERS[name])
    tokens = torch.randint(1, 100, (3, 10))
    more = {"decoder_input_ids": tokens} if name in ("t5", "bart") else {}
    return transformers.AutoModel.from_config(config).eval(), {"input_ids": tokens, **more}


def image_model(name):
    size = TIMM[name].get("img_size", 64)
    model = pytest.importorskip("timm").create_model(name, num_classes=10, **TIMM[name])
    return model, {"x": torch.randn(2, 3, size, size)}


TORCHVISION = ("resnet18", "mobilenet_v3_small", "densenet121")


def torchvision_model(name):
    models = pytest.importorskip("torchvision.models")
    make = (
        partial(models.DenseNet, 4, (2, 2), 8) if name == "densenet121" else getattr(models, name)
    )
    return make(num_classes=10), {"x": torch.randn(4, 3, 64, 64)}


def diffusion_model(name):
    diffusers = pytest.importorskip("diffusers")
    image, time, text = torch.randn(2, 4, 8, 8), torch.tensor([3, 500]), torch.randn(2, 5, 16)
    small = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    heads = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}
    options, inputs = {
        "UNet2DModel": (
            small
            | {
                "in_channels": 4,
                "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
                "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
            },
            {"sample": image, "timestep": time},
        ),
        "UNet2DConditionModel": (
            small
            | {
                "cross_attention_dim": 16,
                "attention_head_dim": 2,
                "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
                "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            },
            {"sample": image, "timestep": time, "encoder_hidden_states": text},
        ),
        "AutoencoderKL": (
            small
            | {
                "in_channels": 4,
                "down_block_types": ("DownEncoderBlock2D",) * 2,
                "up_block_types": ("UpDecoderBlock2D",) * 2,
            },
            {"sample": image},
        ),
        "AutoencoderKLWan": (
            {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2], "num_res_blocks": 1}
            | {"temperal_downsample": [False]},
            {"sample": torch.randn(1, 3, 1, 8, 8)},
        ),
        "DiTTransformer2DModel": (
            heads | {"sample_size": 8},
            {"hidden_states": image, "timestep": time, "class_labels": time},
        ),
        "FluxTransformer2DModel": (
            heads
            | {
                "in_channels": 16,
                "num_single_layers": 2,
                "joint_attention_dim": 16,
                "pooled_projection_dim": 16,
                "axes_dims_rope": (2, 2, 4),
            },
            {
                "hidden_states": torch.randn(1, 6, 16),
                "encoder_hidden_states": text[:1],
                "pooled_projections": text[:1, 0],
                "timestep": torch.tensor([0.25]),
                "img_ids": torch.rand(6, 3),
                "txt_ids": torch.rand(5, 3),
            },
        ),
    }[name]
    return getattr(diffusers, name)(**options).eval(), inputs


MONAI = {
    "DynUNet": ((3, 1, 3, [3] * 3, [1, 2, 2], [2] * 2), {"filters": (4, 8, 8)}),
    "UNet": ((3, 1, 3, (4, 8, 8), (2, 2)), {"num_res_units": 1}),
    "BasicUNet": ((2, 1, 3, (4, 4, 8, 8, 8, 4)), {}),
    "SegResNet": ((3, 8, 1, 3), {"blocks_down": (1, 1), "blocks_up": (1,)}),
    "AttentionUnet": ((3, 1, 3, (4, 8), (2,)), {}),
}


def medical_model(name):
    if not hasattr(torch.jit, "interface"):
        pytest.skip("MONAI needs TorchScript")
    arguments, options = MONAI[name]
    model = getattr(pytest.importorskip("monai").networks.nets, name)(*arguments, **options)
    return model, {"x": torch.randn(2, 1, *([8] * 3 if arguments[0] == 3 else [32] * 2))}


DIFFUSERS = (
    "UNet2DModel",
    "UNet2DConditionModel",
    "AutoencoderKL",
    "AutoencoderKLWan",
    "DiTTransformer2DModel",
    "FluxTransformer2DModel",
)
MODELS = {
    name: partial(make, name)
    for make, names in (
        (text_model, TRANSFORMERS),
        (image_model, TIMM),
        (torchvision_model, TORCHVISION),
        (diffusion_model, DIFFUSERS),
        (medical_model, MONAI),
    )
    for name in names
}
# Global response norms, and a normalization that has eps under its root.
OTHER_FORMULAS = {"convnextv2_atto": 5, "qwen3_next": 2}
TAKEN = {
    "qwen3": {"rotary", "add"},
    "mamba2": {"silu gate"},
    "qwen3_next": {"silu gate", "rotary"},
    "resnet26": {"residual", "relu"},
    "resnet18": {"residual", "relu"},
    "UNet2DModel": {"convolution's bias", "input's bias", "silu"},
    "AutoencoderKLWan": {"silu"},
    "DiTTransformer2DModel": {"gate", "add", "scale", "shift"},
    "FluxTransformer2DModel": {"gate", "add", "rotary"},
}


def results(model, inputs, dtype):
    """The output, and all gradients as one vector."""

    def first_output(inputs):
        output = model(**inputs)
        return output if isinstance(output, torch.Tensor) else output[0]

    inputs = tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs
    )
    output, *gradients = step(first_output, inputs, parameters=model.parameters())
    return output, torch.cat([each.flatten() for each in gradients])


def effects_of_kinks(wide, inputs, gradients):
    """How the gradients change if a ReLU's input that is within rounding of 0 has the other sign.

    One such input moves a small batch's by 0.3%, in PyTorch's float32 pass as often as in ours.
    """
    seen, flipped = [], None

    def before_relu(_, arguments):
        (z,) = arguments
        seen.append(z.detach().flatten().clone())
        if flipped is None or flipped[0] != len(seen) - 1:
            return z
        change = torch.zeros_like(seen[-1])
        change[flipped[1]] = -2 * seen[-1][flipped[1]]
        return z + change.view(z.shape)

    for each in wide.modules():
        if isinstance(each, torch.nn.ReLU):
            each.register_forward_pre_hook(before_relu)
    results(wide, inputs, torch.float64)
    near = [(i, j) for i, z in enumerate(seen) for j in (z.abs() < 2e-5).nonzero()[:, 0].tolist()]
    effects = [torch.zeros_like(gradients)]
    for flipped in near:  # noqa: B007 (the hook reads it)
        seen.clear()
        effects.append(results(wide, inputs, torch.float64)[1] - gradients)
    return torch.stack(effects, 1)


def agree(own, theirs, truth):
    their_error = (theirs - truth).norm().clamp(max=1e-4 * truth.norm())
    return (own - theirs).norm() <= 3 * their_error + 1e-5 * truth.norm()


@pytest.mark.parametrize("name", MODELS)
def test_architecture(name, device):
    model, inputs = MODELS[name]()
    model = perturbed(model).to(device)
    inputs = {key: each.to(device) for key, each in inputs.items()}
    report = foldnorm.explain(model, **inputs)
    named = {each.module for each in (*report.fused, *report.left)}
    for path, module in model.named_modules():
        if "norm" in type(module).__name__.lower():
            assert any(each == path or each.startswith(f"{path}.") for each in named), path
    assert len(report.left) == OTHER_FORMULAS.get(name, 0)
    assert TAKEN.get(name, set()) <= {step for each in report.fused for step in each.took}

    fused, wide = fused_twin(model), copy.deepcopy(model).double()
    with foldnorm.plans.watch() as plans:
        found = results(fused, inputs, torch.float32)
    assert len(plans) >= len(report.fused)
    expected, exact = results(model, inputs, torch.float32), results(wide, inputs, torch.float64)
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert agree(found[0], expected[0], exact[0])
    own, theirs, truth = (each[1].double() for each in (found, expected, exact))
    if not agree(own, theirs, truth):
        effects = effects_of_kinks(wide, inputs, truth)
        inverse = torch.linalg.pinv(effects.T @ effects)
        own, theirs = (
            each - effects @ (inverse @ (effects.T @ (each - truth))).round()
            for each in (own, theirs)
        )
    assert agree(own, theirs, truth)
