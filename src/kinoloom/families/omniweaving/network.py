"""HunyuanVideo-1.5's network with deepstack: the language model's deeper layers, added after the first blocks."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import PixArtAlphaTextProjection
from torch import Tensor, nn

from kinoloom.families.batch import Conditioning
from kinoloom.families.common.names import Named
from kinoloom.families.hunyuan15.network import HunyuanNetwork


class DeepstackNetwork(HunyuanNetwork):
    """The network that also reads `deepstack`, [layers, rows, width], added to a sample's last tokens."""

    def __init__(self, config: dict[str, Any], layers: int, *, trains_projection: bool) -> None:
        super().__init__(config)
        self.layers, self.trains_projection = layers, trains_projection
        self.transformer.mm_in = PixArtAlphaTextProjection(*_widths(config), act_fn="silu")

    def frozen_modules(self, tasks: Collection[str]) -> list[nn.Module]:
        return super().frozen_modules(tasks) + ([] if self.trains_projection else [self.transformer.mm_in])

    def text_additions(self, conditionings: Sequence[Conditioning], lengths: list[int]) -> Sequence[Tensor]:
        text = conditionings[0].embeddings[0]["text"]
        absent = text.new_zeros(self.layers, 0, text.shape[1])
        stacks = [conditioning.embeddings[0].get("deepstack", absent).float() for conditioning in conditionings]
        projected = self.transformer.mm_in(torch.cat(stacks, dim=1)).split([stack.shape[1] for stack in stacks], dim=1)
        placed = [
            F.pad(rows, (0, 0, length - rows.shape[1], max(lengths) - length))
            for rows, length in zip(projected, lengths, strict=True)
        ]
        return torch.stack(placed, dim=1).unbind()


def refiner_projections(network: HunyuanNetwork) -> list[list[str]]:
    """The query, key and value layers of each block of the token refiner, which upstream has as one layer."""
    blocks = "transformer.context_embedder.token_refiner.refiner_blocks"
    depth = len(network.get_submodule(blocks))  # type: ignore[arg-type]
    return [[f"{blocks}.{block}.attn.to_{part}" for part in "qkv"] for block in range(depth)]


def silent_projection(config: dict[str, Any]) -> Iterator[Named]:
    """An `mm_in` that adds nothing until it is trained, for weights that have none. Every rank gets the same."""
    inputs, width = _widths(config)
    generator = torch.Generator().manual_seed(0)
    yield "mm_in.linear_1.weight", torch.randn(width, inputs, generator=generator) / inputs**0.5
    yield "mm_in.linear_1.bias", torch.zeros(width)
    yield "mm_in.linear_2.weight", torch.zeros(width, width)
    yield "mm_in.linear_2.bias", torch.zeros(width)


def _widths(config: dict[str, Any]) -> tuple[int, int]:
    return config["text_embed_dim"], config["num_attention_heads"] * config["attention_head_dim"]
