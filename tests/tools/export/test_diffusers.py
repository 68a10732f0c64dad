"""diffusers loads our exports with its own loaders, and its own forward pass then predicts as ours does."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.controlnets import controlnet_cosmos
from diffusers.models.transformers import transformer_cosmos

from kinoloom.engine.weights.building import load
from kinoloom.engine.weights.loading import empty_network
from kinoloom.families.batch import Condition, Conditioning
from kinoloom.tools.export import writing
from tests.miniatures import cosmos
from tests.tools.export.deltas import adapter, exporter, normal, tuned

pytestmark = pytest.mark.usefixtures("_no_gradients")


@pytest.fixture
def _no_gradients(monkeypatch):
    """And a stand-in for the one resize that diffusers' Cosmos takes from torchvision."""
    resize = SimpleNamespace(resize=lambda mask, size, interpolation: F.interpolate(mask, size))
    for module in transformer_cosmos, controlnet_cosmos:
        monkeypatch.setattr(module, "transforms", Mock(functional=resize), raising=False)
    with torch.no_grad():
        yield


def from_pretrained(folder):
    kind = getattr(diffusers, json.loads((folder / "config.json").read_text())["_class_name"])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def hunyuan(model, x, sigma, network):
    config = model.config
    states = {"text": config.text_embed_dim, "glyph": config.text_embed_2_dim, "vision": config.image_embed_dim}
    states = {name: normal(width, 3, width) for name, width in states.items()}
    conditioning = Conditioning("t2v", (states,))
    predicted = model(
        torch.cat([x, network.condition_channels(x[None], [conditioning])[0]], dim=1),
        1000 * sigma,
        states["text"][None],
        torch.ones(1, 3),
        encoder_hidden_states_2=states["glyph"][None],
        encoder_attention_mask_2=torch.ones(1, 3),
        image_embeds=states["vision"][None],
    )
    return predicted.sample, conditioning


def wan(model, x, sigma, network):
    text = normal(1, 512, model.config.text_dim)
    return model(x, 1000 * sigma, text[None]).sample, Conditioning("t2v", ({"text": text},))


def kandinsky(model, x, sigma, network):
    text, pooled = normal(1, 3, model.config.in_text_dim), normal(2, model.config.in_text_dim2)
    predicted = model(
        torch.cat([x, torch.zeros_like(x), torch.zeros_like(x[:, :1])], dim=1).movedim(1, -1),
        encoder_hidden_states=text[None],
        pooled_projections=pooled[None],
        timestep=1000 * sigma,
        visual_rope_pos=[torch.arange(2)] * 3,
        text_rope_pos=torch.arange(3),
        scale_factor=(1, 3.16, 3.16),
    )
    return predicted.sample.movedim(-1, 1), Conditioning("t2v", ({"text": text, "pooled": pooled},))


def transfer(model, x, sigma, network, branch=None):
    text, control = normal(1, 3, model.config.crossattn_proj_in_channels), normal(2, *x.shape)
    image_width = model.config.img_context_dim_in
    shared = {
        "timestep": sigma.expand(1, 1, 2, 1, 1),
        "encoder_hidden_states": (text[None], torch.zeros(1, 1, image_width)) if image_width else text[None],
        "condition_mask": torch.zeros_like(x[:, :1]),
        "padding_mask": torch.zeros(1, 1, 32, 32),
    }
    hints = branch and branch(controls_latents=control, latents=x, return_dict=False, **shared)[0]
    predicted = model(x, block_controlnet_hidden_states=hints, **shared).sample
    return predicted, Conditioning(
        "control", ({"text": text},), (Condition("aligned", "edge", control),) if branch else ()
    )


FORWARDS = {"nano": hunyuan, "hunyuan15": hunyuan, "omniweaving": hunyuan, "wan": wan, "kandinsky5": kandinsky}


def assert_predicts_as_ours(family, deltas, model, sigma=0.95, **more):
    x, sigma = normal(0, 1, family.channels, 2, 4, 4), torch.tensor([sigma])
    network = empty_network(family).eval()
    theirs, conditioning = FORWARDS.get(family.settings.family, transfer)(model, x, sigma, network, **more)
    ours = []
    for applied in [], deltas:
        load(network, family, applied, torch.device("cpu"))
        ours.append(network(x[None], sigma, [conditioning])[0])
    torch.testing.assert_close(theirs, ours[1], atol=1e-4, rtol=0)
    assert (ours[1] - ours[0]).abs().max() > 1e-2


@pytest.mark.parametrize("name", FORWARDS)
def test_from_pretrained_loads_tuned_weights_with_a_lora_merged_in(name, miniature, tmp_path):
    family = miniature(name, **{"deepstack": "off"} if name == "omniweaving" else {})
    deltas = [tuned(family), adapter(family)]
    exporter(family, "diffusers").weights(deltas, tmp_path)
    assert_predicts_as_ours(family, deltas, from_pretrained(tmp_path / "transformer"))


def test_from_pretrained_loads_shards(miniature, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SHARD_BYTES", 30_000)
    family = miniature("wan")
    deltas = [tuned(family)]
    exporter(family, "diffusers").weights(deltas, tmp_path)
    assert len(list(tmp_path.glob("transformer/*-of-*.safetensors"))) > 2
    assert_predicts_as_ours(family, deltas, from_pretrained(tmp_path / "transformer"))


@pytest.mark.parametrize("trained", ["controlnet.", ""])
def test_a_control_branch_comes_with_its_copies_of_the_base(trained, miniature, tmp_path):
    family = miniature("cosmos")
    deltas = [tuned(family, trained)]
    base, branch = (from_pretrained(path) for path in exporter(family, "diffusers").weights(deltas, tmp_path).paths)
    assert_predicts_as_ours(family, deltas, base, branch=branch)


def test_a_branch_that_was_grown_on_predict_runs_in_diffusers(miniature, tmp_path):
    cosmos.transformer(transfer=False).save_pretrained(tmp_path / "predict")
    family = miniature("cosmos", transformer=str(tmp_path / "predict"), fresh_controlnet=True)
    deltas = [tuned(family, "controlnet."), adapter(family, ("controlnet.",))]
    base, branch = (from_pretrained(path) for path in exporter(family, "diffusers").weights(deltas, tmp_path).paths)
    assert_predicts_as_ours(family, deltas, base, branch=branch)


def stock(family, part="transformer"):
    return from_pretrained(Path(family.settings.path, part))


COSMOS_LOADS_LORAS = pytest.mark.skipif(
    not hasattr(diffusers.CosmosTransformer3DModel, "load_lora_adapter"), reason="diffusers has this since 0.39"
)


@pytest.mark.parametrize("name", ["hunyuan15", pytest.param("cosmos", marks=COSMOS_LOADS_LORAS)])
def test_load_lora_adapter_loads_stacked_adapters_of_mixed_rank(name, miniature, tmp_path):
    """These families' pipelines have no LoRA loader, but their transformers do."""
    family = miniature(name)
    deltas = [
        adapter(family, ("transformer.",)),
        adapter(family, ("transformer_blocks.1.attn",), rank=3, scale=2, seed=1),
    ]
    exporter(family, "diffusers").adapter(deltas, tmp_path)
    model = stock(family)
    model.load_lora_adapter(str(tmp_path), weight_name="pytorch_lora_weights.safetensors")
    assert_predicts_as_ours(family, deltas, model)


def test_kandinskys_pipeline_loads_a_lora(miniature, tmp_path):
    family = miniature("kandinsky5")
    deltas = [adapter(family)]
    exporter(family, "diffusers").adapter(deltas, tmp_path)
    pipeline = diffusers.Kandinsky5T2VPipeline(stock(family), *[None] * 6)
    pipeline.load_lora_weights(str(tmp_path), weight_name="pytorch_lora_weights.safetensors")
    assert_predicts_as_ours(family, deltas, pipeline.transformer)


@pytest.mark.parametrize("format", ["diffusers", "kohya", "comfyui"])
def test_wans_pipeline_loads_each_experts_lora(format, miniature, tmp_path):
    """diffusers has its own converters from the other two formats, so this checks their names and alpha as well."""
    family = miniature("wan:2.2-t2v")
    deltas = [adapter(family, "blocks")]
    exporter(family, format).adapter(deltas, tmp_path)
    pipeline = diffusers.WanPipeline(None, None, None, None, stock(family), stock(family, "transformer_2"))
    pipeline.load_lora_weights(str(tmp_path), weight_name="high_noise.safetensors")
    pipeline.load_lora_weights(str(tmp_path), weight_name="low_noise.safetensors", load_into_transformer_2=True)
    assert_predicts_as_ours(family, deltas, pipeline.transformer)
    assert_predicts_as_ours(family, deltas, pipeline.transformer_2, sigma=0.3)
