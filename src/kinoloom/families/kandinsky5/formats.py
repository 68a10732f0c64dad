"""Kandinsky 5's weights in other programs, which all use the same names."""

from typing import TYPE_CHECKING, Any

from kinoloom.families.formats import Dialect, Formats, Noise
from kinoloom.families.kandinsky5.family import NABLA_SIDE, Kandinsky

if TYPE_CHECKING:
    from torch import Tensor

    from kinoloom.families.batch import Conditioning

_MUSUBI = {"ss_network_module": "networks.lora_kandinsky", "ss_base_model_version": "kandinsky5"}
_BLOCKS = ("text_transformer_blocks.", "visual_transformer_blocks.")


def describe(family: Kandinsky) -> Formats:
    return Formats(
        {
            "diffusers": Dialect(),
            "kohya": Dialect(adapts=_BLOCKS, metadata=_MUSUBI),
            "comfyui": Dialect(),
            "native": Dialect(),
        },
        _probe,
        probe_side=NABLA_SIDE // family.geometry.spatial if family.config["attention_type"] == "nabla" else 4,
    )


def _probe(network: Any, latents: "Tensor", noise: Noise) -> "Conditioning":
    from kinoloom.families.batch import Conditioning

    config = network.transformer.config
    return Conditioning("t2v", ({"text": noise(4, config.in_text_dim), "pooled": noise(config.in_text_dim2)},))
