"""Tensor names in Wan's own checkpoints, which musubi and ComfyUI keep, and in diffusers and transformers."""

from collections.abc import Mapping
from typing import Any

from kinoloom.families.common.names import Names, under

_EMBEDDERS = {
    "time_embedding.0": "time_embedder.linear_1",
    "time_embedding.2": "time_embedder.linear_2",
    "time_projection.1": "time_proj",
    "text_embedding.0": "text_embedder.linear_1",
    "text_embedding.2": "text_embedder.linear_2",
    "img_emb.proj.0": "image_embedder.norm1",
    "img_emb.proj.1": "image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "image_embedder.ff.net.2",
    "img_emb.proj.4": "image_embedder.norm2",
    "img_emb.emb_pos": "image_embedder.pos_embed",
}
_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_IMAGE_ATTENTION = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_BLOCK = {"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "norm3": "norm2", "modulation": "scale_shift_table"}

TRANSFORMER = Names(
    under("", "condition_embedder.", _EMBEDDERS)
    | under("blocks.#.self_attn.", "blocks.#.attn1.", _ATTENTION)
    | under("blocks.#.cross_attn.", "blocks.#.attn2.", _ATTENTION | _IMAGE_ATTENTION)
    | under("blocks.#.", "blocks.#.", _BLOCK)
    | under("head.", "", {"head": "proj_out", "modulation": "scale_shift_table"})
)

_TEXT_BLOCK = {
    "norm1": "0.layer_norm",
    "pos_embedding.embedding": "0.SelfAttention.relative_attention_bias",
    "attn": "0.SelfAttention",
    "norm2": "1.layer_norm",
    "ffn.gate.0": "1.DenseReluDense.wi_0",
    "ffn.fc1": "1.DenseReluDense.wi_1",
    "ffn.fc2": "1.DenseReluDense.wo",
}

TEXT_ENCODER = Names(
    under("", "", {"token_embedding": "shared", "norm": "encoder.final_layer_norm"})
    | under("blocks.#.", "encoder.block.#.layer.", _TEXT_BLOCK)
)

_IMAGE_EMBEDDERS = {
    "cls_embedding": "embeddings.class_embedding",
    "pos_embedding": "embeddings.position_embedding.weight",
    "patch_embedding": "embeddings.patch_embedding",
    "pre_norm": "pre_layrnorm",
    "post_norm": "post_layernorm",
}
_IMAGE_BLOCK = {
    "norm#": "layer_norm#",
    "attn.to_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attn.proj": "self_attn.out_proj",
    "mlp.0": "mlp.fc1",
    "mlp.2": "mlp.fc2",
}

IMAGE_ENCODER = Names(
    under("visual.", "vision_model.", _IMAGE_EMBEDDERS)
    | under("visual.transformer.#.", "vision_model.encoder.layers.#.", _IMAGE_BLOCK)
)

_RESIDUAL = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}
_HALVES = ("encoder", "decoder")
_VAE_HALF = {"conv1": "conv_in", "middle.1": "mid_block.attentions.0", "head.0": "norm_out", "head.2": "conv_out"}


def vae_names(config: Mapping[str, Any]) -> Names:
    """The VAE's tensor names. Wan numbers residual and resampling layers in one run, so they depend on its depth."""
    depth = config["num_res_blocks"]
    residual = {f"{half}.middle.{2 * k}": f"{half}.mid_block.resnets.{k}" for half in _HALVES for k in (0, 1)}
    others = {"conv1": "quant_conv", "conv2": "post_quant_conv"}
    if config.get("is_residual"):
        for half, way, last in (("encoder", "down", depth), ("decoder", "up", depth + 1)):
            native, level = f"{half}.{way}samples.#.{way}samples", f"{half}.{way}_blocks.#"
            residual[f"{native}.#"] = f"{level}.resnets.#"
            others[f"{native}.{last}"] = f"{level}.{way}sampler"
    else:
        residual["encoder.downsamples.#"] = others["encoder.downsamples.#"] = "encoder.down_blocks.#"
        for index in range(len(config["dim_mult"]) * (depth + 2)):
            level_index, place = divmod(index, depth + 2)
            table, module = (residual, f"resnets.{place}") if place <= depth else (others, "upsamplers.0")
            table[f"decoder.upsamples.{index}"] = f"decoder.up_blocks.{level_index}.{module}"
    tables = [
        *(under(f"{native}.", f"{ours}.", _RESIDUAL) for native, ours in residual.items()),
        *(under(f"{half}.", f"{half}.", _VAE_HALF) for half in _HALVES),
        under("", "", others),
    ]
    return Names({native: parts for table in tables for native, parts in table.items()})
