"""Tensor names in Tencent's native checkpoints and in diffusers, and the way from each to the other."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Named = tuple[str, "Tensor"]
Pair = tuple["Tensor", "Tensor"]
"""A LoRA's `down` [rank, in] and `up` [out, rank]. It adds `up @ down` to its layer's weight."""


@dataclass(frozen=True)
class Names:
    """Renames whole modules, in which `#` stands for an index. A name that no row covers is the same in both."""

    rows: Mapping[str, tuple[str, ...]]
    """Each native module, and the diffusers modules whose outputs it holds, one after another."""
    swapped: tuple[str, ...] = ()
    """Native modules whose two halves of outputs are in the other order in diffusers."""
    variants: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """More rows, which are read but never written."""

    def diffusers(self, name: str) -> tuple[str, ...]:
        """What a native module or tensor becomes."""
        for native, parts in (*self.rows.items(), *self.variants.items()):
            if match := _match(native, name):
                return tuple(_rename(match, part) for part in parts)
        return (name,)

    def native(self, name: str) -> str:
        """The native module or tensor that holds one of diffusers'."""
        for native, parts in self.rows.items():
            for part in parts:
                if match := _match(part, name):
                    return _rename(match, native)
        return name

    def from_native(self, tensors: Iterable[Named]) -> Iterator[Named]:
        for name, tensor in tensors:
            parts = self.diffusers(name)
            yield from zip(parts, self._swap(name, tensor).tensor_split(len(parts)), strict=True)

    def to_native(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """Only the parts of a fused tensor are held back, until the last of them comes."""
        import torch

        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            waiting[name] = tensor
            native = self.native(name)
            parts = self.diffusers(native)
            if all(part in waiting for part in parts):
                held = [waiting.pop(part) for part in parts]
                yield native, self._swap(native, torch.cat(held) if len(held) > 1 else tensor)
        if waiting:
            raise ValueError(f"{', '.join(waiting)} cannot be fused without the other parts")

    def pairs_from_native(self, pairs: Mapping[str, Pair]) -> dict[str, Pair]:
        """LoRA pairs by module. The parts of a fused layer each get its `down`."""
        return {
            part: (down, rows) for name, (down, up) in pairs.items() for part, rows in self.from_native([(name, up)])
        }

    def pairs_to_native(self, pairs: Mapping[str, Pair]) -> dict[str, Pair]:
        """The reverse. A fused layer's rank is the sum of its parts', so fold alpha / rank into `up` first."""
        import torch

        groups: dict[str, dict[str, Pair]] = defaultdict(dict)
        for name, pair in pairs.items():
            groups[self.native(name)][name] = pair
        fused = {}
        for native, group in groups.items():
            down, up = next(iter(group.values()))
            absent = down[:0], up[:, :0]  # of rank zero, for a part without an adapter
            downs, ups = zip(*(group.get(part, absent) for part in self.diffusers(native)), strict=True)
            fused[native] = torch.cat(downs), self._swap(native, torch.block_diag(*ups))
        return fused

    def _swap(self, native: str, tensor: "Tensor") -> "Tensor":
        return tensor.roll(len(tensor) // 2, 0) if any(_match(module, native) for module in self.swapped) else tensor


def _match(module: str, name: str) -> re.Match[str] | None:
    return re.match(module.replace(".", r"\.").replace("#", r"(\d+)") + r"(?=\.|$)", name)


def _rename(match: re.Match[str], module: str) -> str:
    return module.replace("#", "{}").format(*match.groups()) + match.string[match.end() :]


def _under(native: str, diffusers: str, rows: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Rows below a pair of prefixes. Spaces separate the parts of a fused module."""
    return {native + name: tuple(diffusers + part for part in parts.split()) for name, parts in rows.items()}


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
    _under("", "", _EMBEDDERS)
    | _under(
        "txt_in.individual_token_refiner.blocks.#.", "context_embedder.token_refiner.refiner_blocks.#.", _REFINER_BLOCK
    )
    | _under("double_blocks.#.", "transformer_blocks.#.", _BLOCK),
    swapped=("final_layer.adaLN_modulation.1",),
    variants=_under("double_blocks.#.", "transformer_blocks.#.", _FUSED_BLOCK),
)
VAE = Names(_under("encoder.", "encoder.", _VAE_HALF) | _under("decoder.", "decoder.", _VAE_HALF))
