"""HunyuanVideo-1.5's weights in other programs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kinoloom.families.formats import Dialect, Formats, Noise
from kinoloom.families.hunyuan15.configs import Config
from kinoloom.families.hunyuan15.family import Hunyuan
from kinoloom.families.hunyuan15.names import TRANSFORMER, Names

if TYPE_CHECKING:
    from kinoloom.families.batch import Context

_FUSED = Names({**TRANSFORMER.variants, **TRANSFORMER.rows}, TRANSFORMER.swapped)
"""ComfyUI's files have the native names, but one matrix for a block's query, key and value."""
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


def describe(family: Hunyuan) -> Formats:
    return hunyuan_formats(native_config(family.transformer_config))


def hunyuan_formats(config: Mapping[str, Any]) -> Formats:
    """For any model of this architecture, given its config in native keys."""
    musubi = {"ss_network_module": "networks.lora_hv_1_5", "ss_base_model_version": "hunyuan_video_1_5"}
    return Formats(
        {
            "diffusers": Dialect(),
            "kohya": Dialect(TRANSFORMER, adapts=("double_blocks.",), metadata=musubi),
            "comfyui": Dialect(_FUSED, renamed=_comfyui_layers()),
            "native": Dialect(TRANSFORMER, config=config),
        },
        _probe,
    )


def native_config(config: Config) -> dict[str, Any]:
    """The config as it was read, or else diffusers' in Tencent's keys. Defaults are the released model's."""
    if config.native:
        return config.native
    values = config.values
    heads, side = values["num_attention_heads"], values.get("patch_size", 1)
    return {
        "_class_name": "HunyuanVideo_1_5_DiffusionTransformer",
        "patch_size": [values.get("patch_size_t", 1), side, side],
        "in_channels": values.get("in_channels", 65) // 2,
        "out_channels": values.get("out_channels", 32),
        "concat_condition": True,
        "hidden_size": heads * values["attention_head_dim"],
        "heads_num": heads,
        "mlp_width_ratio": values.get("mlp_ratio", 4.0),
        "mm_double_blocks_depth": values.get("num_layers", 54),
        "mm_single_blocks_depth": 0,
        "rope_dim_list": list(values.get("rope_axes_dim", (16, 56, 56))),
        "rope_theta": values.get("rope_theta", 256),
        "text_states_dim": values["text_embed_dim"],
        "text_pool_type": None,
        "glyph_byT5_v2": True,
        "vision_projection": "linear",
        "vision_states_dim": values.get("image_embed_dim", 1152),
        "use_cond_type_embedding": True,
    }


def _probe(network: Any, noise: Noise) -> "Context":
    from kinoloom.families.batch import Context

    config = network.transformer.config
    widths = {"text": config.text_embed_dim, "glyph": config.text_embed_2_dim, "vision": config.image_embed_dim}
    return Context("t2v", ({name: noise(4, width) for name, width in widths.items()},))
