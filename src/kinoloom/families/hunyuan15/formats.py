"""HunyuanVideo-1.5's weights in other programs."""

from typing import Any

from kinoloom.families.common.names import Names
from kinoloom.families.formats import Dialect, Formats
from kinoloom.families.hunyuan15.names import TRANSFORMER

_FUSED = Names({**TRANSFORMER.variants, **TRANSFORMER.rows}, TRANSFORMER.swapped)
"""ComfyUI's names, which are the native ones, but with one matrix for a block's query, key and value."""
_RENAMED_ON_LOADING = {
    "_attn_qkv": "_attn.qkv",
    "_attn_proj": "_attn.proj",
    "mlp.fc1": "mlp.0",
    "mlp.fc2": "mlp.2",
}
_EMBEDDERS = {
    "time_in": "time_embed.timestep_embedder",
    "txt_in.t_embedder": "context_embedder.time_text_embed.timestep_embedder",
    "txt_in.c_embedder": "context_embedder.time_text_embed.text_embedder",
}


def _comfyui_layers() -> Names:
    rows: dict[str, tuple[str, ...]] = {}
    for theirs, ours in _EMBEDDERS.items():
        rows |= {f"{theirs}.in_layer": (f"{ours}.linear_1",), f"{theirs}.out_layer": (f"{ours}.linear_2",)}
    for stream, ours in ("img", "norm1"), ("txt", "norm1_context"):
        rows[f"double_blocks.#.{stream}_mod.lin"] = (f"transformer_blocks.#.{ours}.linear",)
    for name, parts in _FUSED.rows.items():
        for old, new in _RENAMED_ON_LOADING.items():
            name = name.replace(old, new)
        rows[name] = parts
    return Names(rows, _FUSED.swapped)


def hunyuan_formats(written: dict[str, Any]) -> Formats:
    """The export formats of any model of this architecture. `written` is what is known of its native config."""
    musubi = {"ss_network_module": "networks.lora_hv_1_5", "ss_base_model_version": "hunyuan_video_1_5"}
    return Formats(
        {
            "diffusers": Dialect(),
            "kohya": Dialect(TRANSFORMER, adapts=("double_blocks.",), metadata=musubi),
            "comfyui": Dialect(_FUSED, renamed=_comfyui_layers()),
            "native": Dialect(TRANSFORMER, config=lambda _, config: _native_config(config) | written),
        }
    )


def _native_config(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "_class_name": "HunyuanVideo_1_5_DiffusionTransformer",
        "patch_size": [config["patch_size_t"], config["patch_size"], config["patch_size"]],
        "in_channels": config["in_channels"] // 2,
        "out_channels": config["out_channels"],
        "concat_condition": True,
        "hidden_size": config["num_attention_heads"] * config["attention_head_dim"],
        "heads_num": config["num_attention_heads"],
        "mlp_width_ratio": config["mlp_ratio"],
        "mm_double_blocks_depth": config["num_layers"],
        "mm_single_blocks_depth": 0,
        "rope_dim_list": config["rope_axes_dim"],
        "rope_theta": config["rope_theta"],
        "text_states_dim": config["text_embed_dim"],
        "text_pool_type": None,
        "glyph_byT5_v2": True,
        "vision_projection": "linear",
        "vision_states_dim": config["image_embed_dim"],
        "use_cond_type_embedding": True,
    }
