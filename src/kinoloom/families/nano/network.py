"""The Hunyuan network, told where each latent is, and with weights that are the same on every machine."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kinoloom.core import rng
from kinoloom.families.batch import Conditioning, move
from kinoloom.families.hunyuan15.network import HunyuanNetwork
from kinoloom.families.nano import PLACE_CHANNELS


class NanoNetwork(HunyuanNetwork):
    def frozen_modules(self, tasks: Collection[str]) -> list[nn.Module]:
        return [*super().frozen_modules(tasks), self.transformer.image_embedder, self.transformer.context_embedder_2]

    def condition_channels(self, noisy: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        """The condition channels, with each latent's position and camera.

        A small model is slow to learn those from rotary angles.
        """
        places = torch.from_numpy(
            np.stack([_places(conditioning.view_ids, noisy.shape[3:]) for conditioning in conditionings])
        )
        return torch.cat([super().condition_channels(noisy, conditionings), move(places, noisy.device)], dim=2)


@lru_cache(256)
def _places(view_ids: tuple[int, ...], grid: tuple[int, ...]) -> np.ndarray:
    """Position channels, [V, PLACE_CHANNELS, F, H, W]: four cosine waves along each axis, and a code for the camera."""
    along = np.meshgrid(*((np.arange(side) + 0.5) / side for side in grid), indexing="ij")
    waves = [np.cos(np.pi * pace * place) for place in along for pace in (1, 2, 3, 4)]
    codes = (rng.generator("nano", "view", view).standard_normal(PLACE_CHANNELS - len(waves)) for view in view_ids)
    views = [
        [*waves, *(np.full(grid, value * (view > 0)) for value in code)]
        for view, code in zip(view_ids, codes, strict=True)
    ]
    return 2 * np.array(views, np.float32)


def initial_weights(config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Random weights as torch would draw them, but seeded by name: a LoRA's checkpoints rely on getting the same base
    back.
    """
    with torch.device("meta"):
        network = NanoNetwork(config)
    for name, weight in network.named_parameters():
        if weight.ndim == 1:
            yield name, _vector(name, len(weight))
        else:
            bound = 1 / math.sqrt(weight[0].numel())
            uniform = rng.generator("nano", name).random(tuple(weight.shape), np.float32)
            yield name, torch.from_numpy((2 * uniform - 1) * np.float32(bound))


def _vector(name: str, width: int) -> Tensor:
    """A bias or a norm's gain. Blocks begin with their gates open, and most heads attending to neighbours."""
    vector = torch.full((width,), float(name.endswith("weight")))
    if ".transformer_blocks." not in name:
        return vector
    if name.endswith(("to_q.bias", "to_k.bias")):  # under rotary angles, equal queries and keys meet best when near
        vector.view(-1, 32)[:3] = torch.tensor([[2.0], [2.0], [0.7]])[: width // 32]
    elif name.endswith(("norm_q.weight", "norm_k.weight")):
        vector *= 1.5
    elif name.endswith("norm1.linear.bias"):
        vector.view(6, -1)[[2, 5]] = 1
    return vector
