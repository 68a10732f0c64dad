"""Tensor names in Tencent's native checkpoints, and in diffusers."""

from kinoloom.families.common.names import Names, under

_EMBEDDERS = {
    "img_in": "x_embedder",
    "cond_type_embedding": "cond_type_embed",
    "time_in.mlp.0": "time_embed.timestep_embedder.linear_1",
    "time_in.mlp.2": "time_embed.timestep_embedder.linear_2",
    "byt5_in.layernorm": "context_embedder_2.norm",
    "byt5_in.fc#": "context_embedder_2.linear_#",
    "vision_in.proj.0": "image_embedder.norm_in",
    "vision_in.proj.1": "image_embedder.linear_1",
    "vision_in.proj.3": "image_embedder.linear_2",
    "vision_in.proj.4": "image_embedder.norm_out",
    "txt_in.input_embedder": "context_embedder.proj_in",
    "txt_in.c_embedder": "context_embedder.time_text_embed.text_embedder",
    "txt_in.t_embedder.mlp.0": "context_embedder.time_text_embed.timestep_embedder.linear_1",
    "txt_in.t_embedder.mlp.2": "context_embedder.time_text_embed.timestep_embedder.linear_2",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    "final_layer.linear": "proj_out",
}
_REFINER_BLOCK = {
    "norm#": "norm#",
    "self_attn_qkv": "attn.to_q attn.to_k attn.to_v",
    "self_attn_proj": "attn.to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
    "adaLN_modulation.1": "norm_out.linear",
}
_BLOCK = {
    "img_mod": "norm1",
    "img_attn_q": "attn.to_q",
    "img_attn_k": "attn.to_k",
    "img_attn_v": "attn.to_v",
    "img_attn_q_norm": "attn.norm_q",
    "img_attn_k_norm": "attn.norm_k",
    "img_attn_proj": "attn.to_out.0",
    "img_mlp.fc1": "ff.net.0.proj",
    "img_mlp.fc2": "ff.net.2",
    "txt_mod": "norm1_context",
    "txt_attn_q": "attn.add_q_proj",
    "txt_attn_k": "attn.add_k_proj",
    "txt_attn_v": "attn.add_v_proj",
    "txt_attn_q_norm": "attn.norm_added_q",
    "txt_attn_k_norm": "attn.norm_added_k",
    "txt_attn_proj": "attn.to_add_out",
    "txt_mlp.fc1": "ff_context.net.0.proj",
    "txt_mlp.fc2": "ff_context.net.2",
}
_FUSED_BLOCK = {
    "img_attn_qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn_qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
}
_VAE_HALF = {
    "down.#.block.#.nin_shortcut": "down_blocks.#.resnets.#.conv_shortcut",
    "down.#.block": "down_blocks.#.resnets",
    "down.#.downsample": "down_blocks.#.downsamplers.0",
    "up.#.block.#.nin_shortcut": "up_blocks.#.resnets.#.conv_shortcut",
    "up.#.block": "up_blocks.#.resnets",
    "up.#.upsample": "up_blocks.#.upsamplers.0",
    "mid.block_1": "mid_block.resnets.0",
    "mid.block_2": "mid_block.resnets.1",
    "mid.attn_1.q": "mid_block.attentions.0.to_q",
    "mid.attn_1.k": "mid_block.attentions.0.to_k",
    "mid.attn_1.v": "mid_block.attentions.0.to_v",
    "mid.attn_1": "mid_block.attentions.0",
}

TRANSFORMER = Names(
    under("", "", _EMBEDDERS)
    | under(
        "txt_in.individual_token_refiner.blocks.#.", "context_embedder.token_refiner.refiner_blocks.#.", _REFINER_BLOCK
    )
    | under("double_blocks.#.", "transformer_blocks.#.", _BLOCK),
    swapped=("final_layer.adaLN_modulation.1",),
    variants=under("double_blocks.#.", "transformer_blocks.#.", _FUSED_BLOCK),
)
VAE = Names(under("encoder.", "encoder.", _VAE_HALF) | under("decoder.", "decoder.", _VAE_HALF))

_T5_STACK = {"embed_tokens": "shared", "block": "encoder.block", "final_layer_norm": "encoder.final_layer_norm"}

GLYPH_ENCODER = Names(under("module.text_tower.encoder.", "", _T5_STACK) | under("", "", _T5_STACK))
"""The names in Glyph-SDXL's checkpoint, which holds byT5's encoder inside a larger model, or by itself."""
