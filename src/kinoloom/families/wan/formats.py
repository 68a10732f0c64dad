"""Wan's weights in other programs. musubi and ComfyUI keep its own names."""

from typing import Any

from kinoloom.families.formats import Dialect, Formats
from kinoloom.families.wan.experts import HIGH, LOW, adapter_expert
from kinoloom.families.wan.names import TRANSFORMER
from kinoloom.families.wan.tokenizer import TEXT_TOKENS

_MUSUBI = {"ss_network_module": "networks.lora_wan", "ss_base_model_version": "wan"}
_FOR_CLIP = ("k_img", "v_img", "img_emb", "add_k_proj", "add_v_proj", "norm_added_k", "image_embedder")
"""The layers that only Wan 2.1's image-to-video models have, in its own names and in diffusers'."""
_MODEL_TYPES = {("t2v",): "t2v", ("t2v", "i2v"): "ti2v", ("key_frames_to_v",): "flf2v"}


def wan_formats(tasks: tuple[str, ...], parts: tuple[str, ...], *, has_experts: bool) -> Formats:
    def native_config(part: str, config: dict[str, Any]) -> dict[str, Any]:
        return {
            "_class_name": "WanModel",
            "model_type": _MODEL_TYPES.get(tasks, "i2v"),
            "dim": config["num_attention_heads"] * config["attention_head_dim"],
            "num_heads": config["num_attention_heads"],
            "in_dim": config["in_channels"],
            "out_dim": config["out_channels"],
            "text_len": TEXT_TOKENS,
            **{key: config[key] for key in ("num_layers", "ffn_dim", "freq_dim", "text_dim", "patch_size", "eps")},
        }

    return Formats(
        {
            "diffusers": Dialect(),
            "kohya": Dialect(TRANSFORMER, adapts=("blocks.",), metadata=_MUSUBI),
            "comfyui": Dialect(TRANSFORMER),
            "native": Dialect(TRANSFORMER, config=native_config),
        },
        parts,
        {HIGH: "high_noise", LOW: "low_noise"} if has_experts else {},
        absent=tuple(part for part in (HIGH, LOW) if has_experts and part not in parts),
        optional_layers=_FOR_CLIP,
        named_part=adapter_expert if has_experts else None,
    )
