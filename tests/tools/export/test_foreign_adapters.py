"""Adapters that other programs wrote."""

from pathlib import Path

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from kinoloom.core.errors import InputError
from kinoloom.tools.export.adapters import read_adapter
from tests.tools.export.deltas import normal, updates

WIDTH = 32
"""Of the nano that these tests use."""


@pytest.mark.parametrize("saver", ["peft", "model", "pipeline"])
def test_peft_and_diffusers_adapters_keep_their_scale(saver, miniature, tmp_path):
    family = miniature("wan")
    model = WanTransformer3DModel.from_pretrained(Path(family.settings.path, "transformer"))
    config = LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=["to_q", "to_v", "proj_out"],
        rank_pattern={"to_v": 2},
        alpha_pattern={"attn2.to_v": 5, "^proj_out": 1},
        use_rslora=saver == "peft",
        init_lora_weights=False,
    )
    if saver == "peft":
        get_peft_model(model, config).save_pretrained(tmp_path)
    elif saver == "model":
        model.add_adapter(config)
        model.save_lora_adapter(tmp_path)
    else:
        model.add_adapter(config)
        WanPipeline.save_lora_weights(
            tmp_path, get_peft_model_state_dict(model), transformer_lora_adapter_metadata=config.to_dict()
        )
    adapted = ((name, module) for name, module in model.named_modules() if isinstance(module, LoraLayer))
    expected = {f"transformer.{name}": module.get_delta_weight("default") for name, module in adapted}
    torch.testing.assert_close(updates(read_adapter(tmp_path, family)), expected)


def test_an_omniweaving_checkpoint_gives_its_adapter(miniature, tmp_path):
    down, up = normal(0, 2, WIDTH), normal(1, 3 * WIDTH, 2)
    layers = {
        "txt_in.individual_token_refiner.blocks.0.self_attn_qkv": up,
        "double_blocks.0._checkpoint_wrapped_module.img_attn_proj": up[:WIDTH],
        "double_blocks.1.txt_attn_proj": 0 * up[:WIDTH],  # it never has a gradient
    }
    tensors = {
        f"{name}.lora_{half}.weight": each.clone()
        for name in layers
        for half, each in zip("AB", (down, layers[name]), strict=True)
    }
    (tmp_path / "lora/default").mkdir(parents=True)
    header = {"lora_adapter_metadata": '{"r": 2, "lora_alpha": 16, "alpha_pattern": {}}'}
    save_file(tensors, tmp_path / "lora/default/pytorch_lora_weights.safetensors", header)
    refiner = "transformer.context_embedder.token_refiner.refiner_blocks.0.attn.to_"
    expected = {refiner + name: 8 * rows @ down for name, rows in zip("qkv", up.chunk(3), strict=True)}
    expected["transformer.transformer_blocks.0.attn.to_out.0"] = expected[refiner + "q"]
    for path in tmp_path, tmp_path / "lora/default":
        torch.testing.assert_close(updates(read_adapter(path, miniature("nano"))), expected)


def lora(name="lora_unet_double_blocks_0_img_attn_q", width=WIDTH, **more):
    tensors = {"lora_down.weight": normal(0, 2, width), "lora_up.weight": normal(1, width, 2), **more}
    return {f"{name}.{key}": tensor for key, tensor in tensors.items() if tensor is not None}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (lora() | lora("lora_unet_single_blocks_0_linear1"), "adapts single_blocks_0_linear1, which this nano"),
        (lora(width=48), r"\[48, 2\] by \[2, 48\], but that layer is \[32, 32\]"),
        (lora(dora_scale=torch.ones(WIDTH)), "dora_scale, so it is not a plain LoRA"),
        (lora(**{"lora_up.weight": None}), "lacks one of the two matrices of double_blocks_0_img_attn_q"),
        (lora(alpha=torch.tensor(float("nan"))), "bad alpha"),
        (lora() | lora("transformer.transformer_blocks.0.attn.to_q"), "two adapters for"),
        ({}, "holds nothing"),
    ],
)
def test_a_faulty_adapter_is_refused_by_name(tensors, message, miniature, tmp_path):
    save_file(tensors, tmp_path / "lora.safetensors")
    with pytest.raises(InputError, match=message):
        read_adapter(tmp_path / "lora.safetensors", miniature("nano"))


def test_a_path_with_no_adapter_is_refused(miniature, tmp_path):
    (tmp_path / "lora.pt").write_bytes(b"not tensors")
    for name, message in ("gone", "does not exist"), ("", "holds no .safetensors"), ("lora.pt", "not a whole"):
        with pytest.raises(InputError, match=message):
            read_adapter(tmp_path / name, miniature("nano"))


@pytest.mark.parametrize("prefix", ["pipe.dit.", "module.pipe.dit."])
def test_diffsynths_prefix_is_passed_over(prefix, miniature, tmp_path):
    family = miniature("wan:2.1-t2v")
    width = family.heads * family.config["attention_head_dim"]
    pair = {"lora_A.default.weight": normal(0, 2, width), "lora_B.default.weight": normal(1, width, 2)}
    save_file({f"{prefix}blocks.0.cross_attn.k.{key}": each for key, each in pair.items()}, tmp_path / "a.safetensors")
    expected = {"transformer.blocks.0.attn2.to_k": pair["lora_B.default.weight"] @ pair["lora_A.default.weight"]}
    torch.testing.assert_close(updates(read_adapter(tmp_path / "a.safetensors", family)), expected)


@pytest.mark.parametrize("loaded", [True, False])
def test_an_adapter_for_the_expert_that_does_not_train_is_refused_by_its_name(loaded, miniature, tmp_path):
    family = miniature("wan:2.2-t2v", trains="low", load_other_expert=loaded)
    tensors = lora("diffusion_model.blocks.0.self_attn.q", family.heads * family.config["attention_head_dim"])
    for name in "high", "low":
        save_file(tensors, tmp_path / f"walk_{name}_noise.safetensors")
    assert read_adapter(tmp_path / "walk_low_noise.safetensors", family).tensors
    with pytest.raises(InputError, match="the high_noise expert, which this"):
        read_adapter(tmp_path / "walk_high_noise.safetensors", family)


def test_a_files_name_says_which_expert_it_is_for(miniature, tmp_path):
    family = miniature("wan:2.2-t2v")
    tensors = lora("diffusion_model.blocks.0.self_attn.q", family.heads * family.config["attention_head_dim"])
    for name in "walk", "Walk-LowNoise":
        save_file(tensors, tmp_path / f"{name}.safetensors")
    read = read_adapter(tmp_path / "Walk-LowNoise.safetensors", family)
    assert list(updates(read)) == ["transformer_2.blocks.0.attn1.to_q"]
    with pytest.raises(InputError, match="put high_noise or low_noise in its name"):
        read_adapter(tmp_path / "walk.safetensors", family)
