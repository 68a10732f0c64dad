"""Tensor names in Wan's own checkpoints, which musubi and ComfyUI keep, and in diffusers and transformers."""

from kinoloom.families.names import Names, under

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
