"""Wan's weights in other programs. musubi and ComfyUI keep its own names."""

from typing import TYPE_CHECKING, Any

from kinoloom.families.formats import Dialect, Formats, Noise
from kinoloom.families.wan.experts import HIGH, LOW
from kinoloom.families.wan.family import TEXT_TOKENS, Wan
from kinoloom.families.wan.names import TRANSFORMER

if TYPE_CHECKING:
    from torch import Tensor

    from kinoloom.families.batch import Conditioning

_MUSUBI = {"ss_network_module": "networks.lora_wan", "ss_base_model_version": "wan"}
_MODEL_TYPES = {("t2v",): "t2v", ("t2v", "i2v"): "ti2v", ("key_frames_to_v",): "flf2v"}


def describe(family: Wan) -> Formats:
    def native_config(part: str, config: dict[str, Any]) -> dict[str, Any]:
        return {
            "_class_name": "WanModel",
            "model_type": _MODEL_TYPES.get(family.tasks, "i2v"),
            "dim": config["num_attention_heads"] * config["attention_head_dim"],
            "num_heads": config["num_attention_heads"],
            "in_dim": config["in_channels"],
            "out_dim": config["out_channels"],
            "text_len": TEXT_TOKENS,
            **{key: config[key] for key in ("num_layers", "ffn_dim", "freq_dim", "text_dim", "patch_size", "eps")},
        }

    def probe(network: Any, latents: "Tensor", noise: Noise) -> "Conditioning":
        from kinoloom.families.batch import Condition, Conditioning

        config = family.config
        states = {"text": noise(4, config["text_dim"])}
        if width := config.get("image_dim"):
            states["first"] = noise((config.get("pos_embed_seq_len") or 8) // 2, width)
        if config["in_channels"] == family.channels:
            return Conditioning("t2v", (states,))
        return Conditioning("i2v", (states,), (Condition("frames", "first", noise(*latents.shape)),))

    return Formats(
        {
            "diffusers": Dialect(),
            "kohya": Dialect(TRANSFORMER, adapts=("blocks.",), metadata=_MUSUBI),
            "comfyui": Dialect(TRANSFORMER),
            "native": Dialect(TRANSFORMER, config=native_config),
        },
        probe,
        tuple(family.configs),
        {HIGH: "high_noise", LOW: "low_noise"} if family.boundary else {},
    )
