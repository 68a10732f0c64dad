"""The Hunyuan network, told where each latent is, and with weights that are the same on every machine."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kinoloom.core import rng
from kinoloom.core.tasks import AUDIO, VIDEO
from kinoloom.families.batch import Conditioning, move
from kinoloom.families.hunyuan15.network import HunyuanNetwork
from kinoloom.families.nano import CHANNELS, PLACE_CHANNELS, Nano
from kinoloom.families.network import JointNetwork
from kinoloom.families.rotary import Rotation


class NanoNetwork(JointNetwork, HunyuanNetwork):
    """Sound has no weights of its own. Its tokens join the video's, so a run can take up sound from one without."""

    def forward_streams(
        self,
        noisy: Mapping[str, Tensor],
        sigma: Mapping[str, Tensor],
        conditionings: Sequence[Conditioning],
        **options: Any,
    ) -> dict[str, Tensor]:
        if AUDIO not in noisy or not noisy[AUDIO].numel():
            return {**noisy, VIDEO: HunyuanNetwork.forward(self, noisy[VIDEO], sigma[VIDEO], conditionings)}
        model, shape, timestep = self.transformer, noisy[VIDEO].shape, 1000 * sigma[VIDEO]
        times = model.time_embed(timestep), model.time_embed(1000 * sigma[AUDIO])
        video, (cos, sin) = self.embed_video(noisy[VIDEO], conditionings)
        audio, (audio_cos, audio_sin) = self._embed_audio(noisy[AUDIO], shape[3:])
        # The blocks are modulated by the video's noise level alone, so the tokens of sound carry their own.
        tokens = torch.cat([video, audio + times[1][:, None]], dim=1)
        rotation = torch.cat([cos, audio_cos]), torch.cat([sin, audio_sin])
        own = self.run_blocks(tokens, rotation, timestep, times[0], conditionings, spared=audio.shape[1])
        parts = self.sequence.join(own, tokens.shape[1]).split([video.shape[1], audio.shape[1]], dim=1)
        video, audio = (model.proj_out(model.norm_out(part, time)) for part, time in zip(parts, times, strict=True))
        return {VIDEO: self._unpatch(video, shape), AUDIO: audio.transpose(1, 2)}

    def _embed_audio(self, noisy: Tensor, grid: Sequence[int]) -> tuple[Tensor, Rotation]:
        """Tokens [B, T, width] and their rotary angles: at their time in the video's `grid`, and in its middle."""
        rope, (samples, _, length) = self.transformer.rope, noisy.shape
        span, (frames, height, width) = Nano.geometry.temporal, grid
        along = (torch.arange(length) + 0.5) / length
        latent_frame = (along * (span * (frames - 1) + 1) + span - 1) / span - 0.5
        places = latent_frame, torch.full_like(along, (height - 1) / 2), torch.full_like(along, (width - 1) / 2)
        paces = (rope.theta ** -(torch.arange(0, size, 2) / size) for size in rope.rope_dim)
        angles = move(torch.cat(list(map(torch.outer, places, paces)), dim=1), noisy.device)
        # Where a picture has its conditions and place, sound has waves that tell its tokens apart.
        waves = torch.cos(torch.pi * torch.outer(torch.arange(CHANNELS + 1 + PLACE_CHANNELS) // 4, along))
        stacked = torch.cat([noisy, move(waves, noisy.device).expand(samples, -1, -1)], dim=1)
        return self.transformer.x_embedder(stacked[..., None, None]), (angles.cos(), angles.sin())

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
