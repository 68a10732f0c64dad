"""The Hunyuan network, with views and with weights that are the same on every machine."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kinoloom import rng
from kinoloom.families.batch import Context, move
from kinoloom.families.hunyuan15.network import HunyuanNetwork, Rotation


class NanoNetwork(HunyuanNetwork):
    def idle(self, tasks: Collection[str]) -> list[nn.Module]:
        return [*super().idle(tasks), self.transformer.image_embedder, self.transformer.context_embedder_2]

    def embed_video(self, noisy: Tensor, contexts: Sequence[Context]) -> tuple[Tensor, Rotation]:
        """Cameras after the first are marked by fixed vectors, so the weights stay those of the plain model."""
        tokens, rotation = super().embed_video(noisy, contexts)
        if not any(any(context.view_ids) for context in contexts):
            return tokens, rotation
        marks = np.array([[_mark(view, tokens.shape[2]) for view in context.view_ids] for context in contexts])
        marked = tokens.unflatten(1, (noisy.shape[1], -1)) + move(torch.from_numpy(marks), tokens.device)[:, :, None]
        return marked.flatten(1, 2), rotation


def _mark(view: int, width: int) -> np.ndarray:
    return rng.generator("nano", "view", view).standard_normal(width, np.float32) * (view > 0)


def initial_weights(config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """As torch would draw them, but keyed by name: a LoRA's checkpoints rely on getting the same base back."""
    with torch.device("meta"):
        network = NanoNetwork(config)
    for name, weight in network.named_parameters():
        if weight.ndim == 1:
            yield name, torch.full(weight.shape, float(name.endswith("weight")))
        else:
            bound = 1 / math.sqrt(weight[0].numel())
            uniform = rng.generator("nano", name).random(tuple(weight.shape), np.float32)
            yield name, torch.from_numpy((2 * uniform - 1) * np.float32(bound))
