"""Adapters that other programs wrote."""

from functools import partial
from pathlib import Path

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from peft import LoHaConfig, LoKrConfig, LoraConfig, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from kinoloom.core.errors import InputError
from kinoloom.engine.weights.adapter_files import read_adapter
from kinoloom.engine.weights.deltas import stack
from kinoloom.families.wan.experts import HIGH, LOW, adapter_expert
from tests.tools.export.deltas import adapter, exporter, normal, updates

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
        (lora(**{"lora_mid.weight": torch.ones(2, 2)}), "lora_mid.weight, so it is not an adapter that can be read"),
        (lora(dora_scale=torch.ones(1, WIDTH)), "DoRA that does not scale each output"),
        (lora(diff_b=torch.ones(WIDTH)), "whole difference for .*bias.*validation.loras"),
        (lora(diff_b=torch.ones(3)), r"diff_b with \[3\], but that layer is \[32\]"),
        (lora(lokr_w1=torch.ones(4, 4)), "lacks some of the factors"),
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
    with pytest.raises(InputError, match=r"as in FILE:0\.8:high"):
        read_adapter(tmp_path / "a.safetensors:0,8", miniature("nano"))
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


@pytest.mark.parametrize(
    ("name", "expert"),
    [
        *[(name, HIGH) for name in ("Jane_HIGH", "JaneHigh", "jane-high-000010", "jane_HN_v2", "HIGH_low_angle")],
        *[(name, LOW) for name in ("Jane_LOW", "Walk-LowNoise", "high_heels_low", "wan2.2_low_jane", "jane low e40")],
        ("low_noise/epoch10/adapter_model", LOW),
        ("wan2.2_t2v_A14b_high_noise_lora_rank64_lightx2v_4step_1217", HIGH),
        *[
            (name, None)
            for name in ("jane", "high_heels", "low_angle_shot", "slow_glow", "thigh", "high_heels_low_angle")
        ],
    ],
)
def test_a_files_name_says_which_expert_it_is_for(name, expert, tmp_path):
    assert adapter_expert(tmp_path / f"{name}.safetensors") == expert


def test_an_ordinary_word_names_an_expert_beside_its_counterpart(tmp_path):
    (tmp_path / "low_jane.safetensors").touch()
    assert adapter_expert(tmp_path / "high_jane.safetensors") == HIGH


def test_each_file_goes_into_its_expert_and_an_unnamed_one_into_both(miniature, tmp_path, capsys):
    family = miniature("wan:2.2-t2v")
    width = family.heads * family.config["attention_head_dim"]
    tensors = lora("diffusion_model.blocks.0.self_attn.q", width)
    high, low, plain = (tmp_path / f"{name}.safetensors" for name in ("Jane_HIGH", "Jane_LOW", "jane"))
    save_file(tensors, high)
    save_file({name: 2 * each for name, each in tensors.items()}, low)
    save_file(tensors | lora("diffusion_model.blocks.0.cross_attn.k_img", width), plain)
    first, second = (f"{part}.blocks.0.attn1.to_q" for part in (HIGH, LOW))
    update = torch.matmul(*reversed(tensors.values()))

    torch.testing.assert_close(
        updates(read_adapter([low, high], family, announce=True)), {first: update, second: 4 * update}
    )
    torch.testing.assert_close(updates(read_adapter(plain, family, announce=True)), {first: update, second: update})
    said = capsys.readouterr().err
    assert "Jane_LOW.safetensors, a LoRA of rank 2 on 1 layer, into the low_noise expert, by its name." in said
    assert "into both experts, as its name does not say HIGH or LOW. This model lacks blocks.0.cross_attn.k_img" in said
    with pytest.raises(InputError, match="are two adapters for"):
        read_adapter([high, plain], family)


def test_our_export_of_wan_21_goes_into_both_experts(miniature, tmp_path):
    older = miniature("wan:2.1-t2v")
    delta = adapter(older, ("attn1.to_q",))
    exporter(older, "diffusers").adapter([delta], tmp_path / "jane_HIGH.safetensors")
    expected = {name.replace(HIGH, part): each for name, each in updates(delta).items() for part in (HIGH, LOW)}
    torch.testing.assert_close(updates(read_adapter(tmp_path, miniature("wan:2.2-t2v"))), expected)


@pytest.mark.parametrize(
    "config",
    [
        partial(LoraConfig, lora_alpha=3, use_dora=True, init_lora_weights=False),
        partial(LoKrConfig, alpha=3, init_weights=False),
        partial(LoKrConfig, alpha=3, init_weights=False, decompose_both=True),
        partial(LoKrConfig, alpha=3, init_weights=False, decompose_factor=16),
        partial(LoHaConfig, alpha=3, init_weights=False),
    ],
)
def test_pefts_other_methods_are_read_as_peft_merges_them(config, miniature, tmp_path):
    family = miniature("wan")
    model = WanTransformer3DModel.from_pretrained(Path(family.settings.path, "transformer"))
    model = get_peft_model(model, config(r=2, target_modules=["to_q", "ffn.net.2"]))
    for name, weight in model.named_parameters():
        if "magnitude" in name:
            weight.data *= 1 + normal(0, len(weight)) / 4
    model.save_pretrained(tmp_path)
    expected = {f"transformer.{name}": weight for name, weight in model.merge_and_unload().named_parameters()}
    torch.testing.assert_close(dict(stack(family.weights(), [read_adapter(tmp_path, family)])), expected)
