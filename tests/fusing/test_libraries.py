"""Fused models in the libraries that train and run them."""

import copy
import os

import pytest
import torch
from torch import distributed, multiprocessing

import foldnorm

from fusing.oracle import Block, assert_same, fused_twin, operators_in, perturbed, stack
from fusing.test_architectures import DECODER, diffusion_model

pytestmark = pytest.mark.slow


def language_model(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model("qwen3", **DECODER)
    return perturbed(transformers.AutoModelForCausalLM.from_config(config)).to(device)


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_pretrained_model_generates_the_same_tokens(use_cache, device):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]], device=device)
    options = {"max_new_tokens": 30, "do_sample": False, "use_cache": use_cache, "pad_token_id": 0}
    expected = model.float().to(device).generate(prompt, **options)
    with foldnorm.plans.watch() as plans:
        assert torch.equal(foldnorm.fuse(model).generate(prompt, **options), expected)
    assert len(plans) == 30 * 13


def test_generate_and_hidden_states(device):
    model = language_model(device).eval()
    fused, prompt = fused_twin(model), torch.randint(1, 100, (2, 6), device=device)
    for options in ({"use_cache": True}, {"use_cache": False}, {"use_cache": True, "num_beams": 2}):
        found, expected = (m.generate(prompt, max_new_tokens=8, **options) for m in (fused, model))
        assert torch.equal(found, expected)
    assert_same(*(m(prompt, output_hidden_states=True).hidden_states for m in (fused, model)))
    assert len(foldnorm.explain(model.generate, prompt, max_new_tokens=2).fused) == 9


@pytest.mark.parametrize("is_fused_first", [True, False])
def test_trainer_with_lora_and_checkpointing(is_fused_first, device, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base = language_model("cpu")
    data = [{"input_ids": each, "labels": each} for each in torch.randint(1, 100, (8, 12))]

    def trained(before, after):
        transformers.set_seed(0)
        lora = peft.LoraConfig(
            target_modules=["q_proj", "down_proj"],
            lora_dropout=0.2,
            init_lora_weights=False,
            modules_to_save=["post_attention_layernorm"],
        )
        model = after(peft.get_peft_model(before(copy.deepcopy(base)), lora))
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            max_steps=4,
            optim="sgd",
            learning_rate=0.1,
            gradient_checkpointing=True,
            use_cpu=device == "cpu",
            report_to=[],
            save_steps=2,
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=data).train()
        return [each for each in model.parameters() if each.requires_grad]

    steps = (foldnorm.fuse, lambda model: model)
    with foldnorm.plans.watch() as plans:
        found = trained(*(steps if is_fused_first else steps[::-1]))
    assert len(plans) > 4 * 2 * 9
    assert_same(found, trained(steps[1], steps[1]))


def test_a_diffusers_pipeline(device):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusion_model("UNet2DModel")[0]
    unet = perturbed(type(unet).from_config(unet.config, sample_size=8, out_channels=4))
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).to(device)

    def image():
        options = {"num_inference_steps": 3, "output_type": "np"}
        return torch.from_numpy(pipeline(generator=torch.manual_seed(0), **options).images)

    assert foldnorm.fuse(pipeline) is pipeline
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = image()
        report = foldnorm.explain(pipeline, num_inference_steps=1, output_type="np")
        assert "unet.conv_norm_out" in foldnorm.unpatch(pipeline)
        expected = image()
    assert_same([found], [expected], roundings=1000)
    took = {each.module: each.took for each in report.fused}
    assert took["unet.down_blocks.0.resnets.0.norm1"] == ("silu",)


def _train_on_two_ranks(rank, store, wrapper):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)

    def wrapped(model):
        if wrapper == "ddp":
            return torch.nn.parallel.DistributedDataParallel(model)
        from torch.distributed.fsdp import fully_shard

        mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
        for each in (*(each for each in model if isinstance(each, Block)), model):
            fully_shard(each, mesh=mesh)
        return model

    def trained(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in x:
            model(batch[rank]).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [getattr(each, "full_tensor", each.detach)() for each in model.state_dict().values()]

    torch.manual_seed(0)
    model, x = stack(), torch.randn(3, 2, 4, 16)
    expected = trained(wrapped(copy.deepcopy(model)))
    for fused in (wrapped(fused_twin(model)), foldnorm.fuse(wrapped(copy.deepcopy(model)))):
        assert_same(trained(fused), expected)
        assert operators_in(fused, x[0, 0]).count("aten::layer_norm") == 0
        assert operators_in(fused, x[0, 0]).count("foldnorm::row_norm_of_stream") == 2
    distributed.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel_training(wrapper, tmp_path):
    multiprocessing.spawn(_train_on_two_ranks, (tmp_path / "store", wrapper), nprocs=2)
