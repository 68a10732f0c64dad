"""A stored transformer or control branch, under either naming, and the architecture that it has."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.families.common.files import Shapes, check_one_model, read_shapes, read_weights
from kinoloom.families.common.names import Named, Names
from kinoloom.families.common.shapes import depth, renamed, within
from kinoloom.families.cosmos.names import BOOKKEEPING, BRANCH, CONTROLNET, PREFIX, TRANSFORMER, reads_images

VIEW_CHANNELS = 7
"""The width of a camera's embedding, where the checkpoint has none."""
CAMERAS = "view_embeddings.weight"
PATCHES = "patch_embed.proj.weight"
HINT_BLOCK = "input_hint_block"
"""The layers between a branch's patch embedding and its first block, which only NVIDIA's driving model has."""
DRIVING_ROPE_SCALE = (8 / 24, 3.0, 3.0)

_CONTROL_SLOTS = 8
"""The number of latents that a branch's input has room for. The control fills the first."""
_BRANCH_BLOCKS = 4
_HEAD_WIDTH, _PATCH_PIXELS = 128, 4
_AS_IN_THE_BASE = (
    *("num_attention_heads", "attention_head_dim", "mlp_ratio", "text_embed_dim", "adaln_lora_dim"),
    *("patch_size", "max_size", "rope_scale", "img_context_dim_in", "img_context_dim_out"),
    *("use_crossattn_projection", "crossattn_proj_in_channels", "encoder_hidden_states_channels"),
)


@dataclass(frozen=True)
class StoredWeights:
    """A transformer's or a branch's weights, in a folder or a file.

    Of a native file that holds both, this is the base or else the `branch`.
    """

    path: Path
    branch: bool = False
    images: bool = True
    """Whether to read the layers of the image context."""

    @property
    def names(self) -> Names:
        return CONTROLNET if self.branch else TRANSFORMER

    @cached_property
    def native(self) -> bool:
        return any(name.removeprefix(PREFIX).startswith(("x_embedder.", BRANCH[0])) for name in read_shapes(self.path))

    def stored_as(self, name: str) -> str:
        return self.names.native(name) if self.native else name

    def tensors(self) -> Iterator[Named]:
        """The tensors, under diffusers' names."""
        return ((name, tensor) for name, tensor in self._renamed() if self.images or not reads_images(name))

    def _renamed(self) -> Iterator[Named]:
        check_one_model(self.path)
        if not self.native:
            return read_weights(self.path)
        bare = ((name.removeprefix(PREFIX), tensor) for name, tensor in read_weights(self.path))
        return self.names.from_native(
            (name, tensor)
            for name, tensor in bare
            if name.startswith(BRANCH) == self.branch and not re.fullmatch(BOOKKEEPING, name)
        )

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.tensors()}

    def count(self, blocks: str) -> int:
        return len({name.split(".")[1] for name in self.shapes if name.startswith(f"{blocks}.")})


def transformer_config(shapes: Shapes) -> dict[str, Any]:
    """The config for diffusers' `CosmosTransformer3DModel`, with one view.

    The rotary tables are those of the releases.
    """
    own, block = renamed(within(shapes, PREFIX), TRANSFORMER), "transformer_blocks.0"
    if own[f"{block}.attn1.norm_q.weight"] != (_HEAD_WIDTH,):
        raise ValueError("its heads are not as wide as those of the releases")
    patch, width = own["proj_out.weight"]
    text, stacked = own["crossattn_proj.0.weight"]
    config: dict[str, Any] = {
        "in_channels": patch // _PATCH_PIXELS + 1,
        "out_channels": patch // _PATCH_PIXELS,
        "num_attention_heads": width // _HEAD_WIDTH,
        "attention_head_dim": _HEAD_WIDTH,
        "num_layers": depth(own, "transformer_blocks"),
        "mlp_ratio": own[f"{block}.ff.net.2.weight"][1] / width,
        "adaln_lora_dim": own[f"{block}.norm1.linear_1.weight"][0],
        "text_embed_dim": text,
        "encoder_hidden_states_channels": text,
        "use_crossattn_projection": True,
        "crossattn_proj_in_channels": stacked,
        "max_size": [128, 240, 240],
        "patch_size": [1, 2, 2],
        "rope_scale": [1.0, 3.0, 3.0],
        "extra_pos_embed_type": None,
    }
    if image := own.get("img_context_proj.0.weight"):  # only Transfer's base has one
        every = max(config["num_layers"] // _BRANCH_BLOCKS, 1)
        config |= {"img_context_dim_out": image[0], "img_context_dim_in": image[1], "controlnet_block_every_n": every}
    return config


def view_channels(config: dict[str, Any]) -> int:
    """The number of input channels beyond the latents and the mask of conditioning frames."""
    return config["in_channels"] - config["out_channels"] - 1


def branch_config(base: dict[str, Any], part: StoredWeights | None) -> dict[str, Any]:
    """The config for diffusers' `CosmosControlNetModel`, with the depth of any `HINT_BLOCK` under that name.

    A branch has its base's architecture, and a depth of its own. NVIDIA's multiview branch has more spare inputs.
    """
    every = base.get("controlnet_block_every_n") or max(base["num_layers"] // _BRANCH_BLOCKS, 1)
    blocks = len(range(0, base["num_layers"], every)) if part is None else part.count("control_blocks")
    if part and not blocks:
        raise InputError(f"{part.path} holds no Cosmos control branch; check the path, and model.family.")
    stored_inputs = part.shapes.get(PATCHES, (0,))[-1] // _PATCH_PIXELS if part else 0
    hint_block = {HINT_BLOCK: layers} if part and (layers := part.count(HINT_BLOCK)) else {}
    return {key: base[key] for key in _AS_IN_THE_BASE if key in base} | {
        **hint_block,
        "n_controlnet_blocks": blocks,
        "in_channels": max(_CONTROL_SLOTS * base["out_channels"] + 2 + view_channels(base), stored_inputs),
        "latent_channels": base["in_channels"] + 1,
        "model_channels": base["num_attention_heads"] * base["attention_head_dim"],
    }
