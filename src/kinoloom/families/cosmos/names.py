"""Tensor names in NVIDIA's native checkpoints, and in diffusers."""

from kinoloom.families.common.names import Names, under

PREFIX = "net."
"""The prefix of every name in NVIDIA's checkpoints."""
BRANCH = ("control_embedder.", "control_blocks.", "input_hint_block.")
"""The prefixes of the control branch's names, in a native file that holds it together with the base."""
BOOKKEEPING = r"accum_\w+|pos_embedder(_options)?\..*|.*\._extra_state"
"""Counters, rotary tables and kernel state, which a native file holds beside its weights."""
IMAGE_MATCHING = ("q_img", "k_img", "q_img_norm", "k_img_norm")
"""The cross-attention layers that have no effect while the image context is blank."""
_IMAGE_LAYERS = {"img_context_proj", "v_img", *IMAGE_MATCHING}

SHARED = {
    "patch_embed_base": "patch_embed",
    "time_embed": "time_embed",
    "crossattn_proj": "crossattn_proj",
    "img_context_proj": "img_context_proj",
}
"""Modules of diffusers' control network that are copies of the base's. NVIDIA's network and ours have only one."""

_EMBEDDERS = {
    "x_embedder.proj.1": "patch_embed.proj",
    "t_embedder.1": "time_embed.t_embedder",
    "t_embedding_norm": "time_embed.norm",
    "final_layer.adaln_modulation.#": "norm_out.linear_#",
    "final_layer.linear": "proj_out",
}
_ATTENTION = {
    "q_proj": "to_q",
    "k_proj": "to_k",
    "v_proj": "to_v",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
    "output_proj": "to_out.0",
}
_BLOCK = {
    **{f"self_attn.{native}": f"attn1.{ours}" for native, ours in _ATTENTION.items()},
    **{f"cross_attn.{native}": f"attn2.{ours}" for native, ours in _ATTENTION.items()},
    **{f"cross_attn.{name}": f"attn2.{name}" for name in ("q_img", "k_img", "v_img", "q_img_norm", "k_img_norm")},
    "adaln_modulation_self_attn.#": "norm1.linear_#",
    "adaln_modulation_cross_attn.#": "norm2.linear_#",
    "adaln_modulation_mlp.#": "norm3.linear_#",
    "mlp.layer1": "ff.net.0.proj",
    "mlp.layer2": "ff.net.2",
}

TRANSFORMER = Names(under("", "", _EMBEDDERS) | under("blocks.#.", "transformer_blocks.#.", _BLOCK))
CONTROLNET = Names(
    {"control_embedder.proj.1": ("patch_embed.proj",)} | under("control_blocks.#.", "control_blocks.#.", _BLOCK)
)


def reads_images(name: str) -> bool:
    """Whether a module or tensor, under either naming, serves only the image context."""
    return not _IMAGE_LAYERS.isdisjoint(name.split("."))
