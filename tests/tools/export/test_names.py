"""Key names against the modules in other programs' sources, and the updates that those programs then apply.

The names are those of ComfyUI's `comfy/ldm/{hunyuan_video,flux,wan,kandinsky5}` and of musubi-tuner's models.
"""

import re

import pytest
import torch
from safetensors.torch import load_file

from kinoloom.tools.export.metadata import read_header
from tests.tools.export.deltas import adapter, exporter, updates


def spelled(text):
    """Each name in the text, with braces expanded as a shell does."""
    names = set()
    for name in text.split():
        choice = re.search(r"\{(.*?)\}", name)
        options = (name.replace(choice[0], each, 1) for each in choice[1].split(",")) if choice else ()
        names |= spelled(" ".join(options)) if choice else {name}
    return names


WAN_BLOCKS = "blocks.#.{self,cross}_attn.{q,k,v,o} blocks.#.cross_attn.{k,v}_img blocks.#.ffn.{0,2}"
KANDINSKY_BLOCKS = """
    {text,visual}_transformer_blocks.#.self_attention.{to_query,to_key,to_value,out_layer}
    visual_transformer_blocks.#.cross_attention.{to_query,to_key,to_value,out_layer}
    {text,visual}_transformer_blocks.#.feed_forward.{in,out}_layer
    text_transformer_blocks.#.text_modulation.out_layer visual_transformer_blocks.#.visual_modulation.out_layer
"""
MUSUBI = {
    "nano": "double_blocks.#.{img,txt}_{attn_q,attn_k,attn_v,attn_proj,mlp.fc1,mlp.fc2,mod.linear}",
    "wan:2.1-i2v": WAN_BLOCKS,
    "kandinsky5": KANDINSKY_BLOCKS,
}
COMFYUI = {
    "nano": """
        double_blocks.#.{img,txt}_{attn.qkv,attn.proj,mlp.0,mlp.2,mod.lin}
        txt_in.individual_token_refiner.blocks.#.{self_attn.qkv,self_attn.proj,mlp.0,mlp.2,adaLN_modulation.1}
        {time_in,txt_in.t_embedder,txt_in.c_embedder}.{in,out}_layer txt_in.input_embedder
        byt5_in.fc{1,2,3} vision_in.proj.{1,3} final_layer.{linear,adaLN_modulation.1}
    """,
    "wan:2.1-i2v": WAN_BLOCKS + " {text,time}_embedding.{0,2} time_projection.1 img_emb.proj.{1,3} head.head",
    "kandinsky5": KANDINSKY_BLOCKS
    + """
        time_embeddings.{in,out}_layer {text,pooled_text,visual}_embeddings.in_layer
        out_layer.{out_layer,modulation.out_layer}
    """,
}
ENDS = ".lora_down.weight", ".lora_up.weight", ".alpha"


def written(family, format, delta, folder):
    (path,) = exporter(family, format).adapter([delta], folder / "lora.safetensors").paths
    return load_file(path)


def without_block_numbers(keys):
    return {re.sub(r"(?<=blocks[._])\d+", "#", key) for key in keys}


@pytest.mark.parametrize(
    ("name", "module"), list(zip(MUSUBI, ["lora_hv_1_5", "lora_wan", "lora_kandinsky"], strict=True))
)
def test_kohya_keys_are_musubis_modules(name, module, miniature, tmp_path):
    family = miniature(name)
    keys = written(family, "kohya", adapter(family, "blocks"), tmp_path)
    layers = ("lora_unet_" + layer.replace(".", "_") for layer in spelled(MUSUBI[name]))
    assert without_block_numbers(keys) == {layer + end for layer in layers for end in ENDS}
    header = read_header(tmp_path / "lora.safetensors")
    assert [header[f"ss_network_{key}"] for key in ("module", "dim", "alpha")] == [f"networks.{module}", "2", "1.5"]


@pytest.mark.parametrize("name", COMFYUI)
def test_comfyui_keys_are_its_modules(name, miniature, tmp_path):
    family = miniature(name)
    keys = written(family, "comfyui", adapter(family), tmp_path)
    expected = {f"diffusion_model.{layer}{end}" for layer in spelled(COMFYUI[name]) for end in ENDS}
    assert without_block_numbers(keys) == expected


def test_comfyuis_update_of_fused_and_swapped_layers_is_the_trained_one(miniature, tmp_path):
    family = miniature("nano")
    delta = adapter(family, ("0.attn.to_q", "0.attn.to_v", "1.attn.add_", "transformer.norm_out"))
    ours, tensors = updates(delta), written(family, "comfyui", delta, tmp_path)

    def theirs(name):
        down, up, alpha = (tensors[f"diffusion_model.{name}{end}"] for end in ENDS)
        return alpha / len(down) * up @ down

    query, value = (ours[f"transformer.transformer_blocks.0.attn.to_{name}"] for name in "qv")
    text = [ours[f"transformer.transformer_blocks.1.attn.add_{name}_proj"] for name in "qkv"]
    scale, shift = ours["transformer.norm_out.linear"].chunk(2)
    torch.testing.assert_close(theirs("double_blocks.0.img_attn.qkv"), torch.cat([query, 0 * query, value]))
    torch.testing.assert_close(theirs("double_blocks.1.txt_attn.qkv"), torch.cat(text))
    torch.testing.assert_close(theirs("final_layer.adaLN_modulation.1"), torch.cat([shift, scale]))


def test_comfyuis_whole_weights_have_a_fused_projection_and_musubis_do_not(miniature, tmp_path):
    family = miniature("nano")
    ours = dict(family.weights())
    comfyui, kohya = (
        load_file(exporter(family, format).weights([], tmp_path / format).paths[0]) for format in ("comfyui", "kohya")
    )
    parts = [ours[f"transformer.transformer_blocks.1.attn.to_{name}.weight"] for name in "qkv"]
    assert torch.equal(comfyui["double_blocks.1.img_attn_qkv.weight"], torch.cat(parts))
    assert torch.equal(kohya["double_blocks.1.img_attn_k.weight"], parts[1])
    assert "double_blocks.1.img_attn_k.weight" not in comfyui
