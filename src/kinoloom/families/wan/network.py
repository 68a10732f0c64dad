"""Wan's transformer: self-attention over the video, and cross-attention to the prompt."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from kinoloom.families.attention import SelfAttention
from kinoloom.families.batch import Conditioning
from kinoloom.families.network import Network, inject_frames
from kinoloom.families.rotary import Rotation
from kinoloom.families.route import Selection
from kinoloom.families.wan.block import Block
from kinoloom.families.wan.experts import HIGH, LOW
from kinoloom.families.wan.family import TEXT_TOKENS

_MASK_CHANNELS = 4
"""The channels of the frame mask: one for each pixel frame in a latent frame."""


class WanNetwork(Network):
    """Wan's network.

    It reads the embeddings `text`, and where the model has CLIP `first` and `last`, each [tokens, width]. With two
    experts a forward pass runs one of them, and the other gets no gradient.
    """

    routes_tokens = True

    def __init__(
        self,
        configs: Mapping[str, dict[str, Any]],
        trained: Collection[str],
        boundary: float | None,
        *,
        injects_frames: bool,
    ) -> None:
        super().__init__()
        self.trained, self.boundary, self.injects_frames = trained, boundary, injects_frames
        self.models: dict[str, Any] = {name: WanTransformer3DModel.from_config(each) for name, each in configs.items()}
        self.experts = tuple(self.models) if boundary else ()
        for name, model in self.models.items():
            self.add_module(name, model)
            for block in model.blocks:
                block.__class__ = Block

    def blocks(self) -> list[nn.Module]:
        return [block for model in self.models.values() for block in model.blocks]

    def keep_less(self, lean: bool) -> None:
        for model in self.models.values():
            for block in model.blocks:
                block.lean = lean

    def frozen_modules(self, tasks: Collection[str]) -> list[nn.Module]:
        return [model for name, model in self.models.items() if name not in self.trained]

    def inject_clean_frames(
        self, latents: Tensor, conditionings: Sequence[Conditioning]
    ) -> tuple[Tensor, Tensor | None]:
        return inject_frames(latents, conditionings) if self.injects_frames else (latents, None)

    def forward(self, noisy: Tensor, sigma: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        model, sequence = self._expert(sigma), self.sequence
        injected, free = self.inject_clean_frames(noisy, conditionings)
        stacked = injected[:, 0]
        if model.config.in_channels > stacked.shape[1]:
            stacked = torch.cat([stacked, _condition_channels(stacked, conditionings)], dim=1)
        cos, sin = (angles[0, :, 0, ::2] for angles in model.rope(stacked))
        grid = model.patch_embedding(stacked)
        video = sequence.take(grid.flatten(2).transpose(1, 2)).contiguous()
        tokens = grid.shape[2:].numel()

        time, modulation = _embed_time(model.condition_embedder, sigma, free)
        prompt = _embed_prompt(model, conditionings)

        def inputs_for(seen: Selection) -> tuple[Tensor, SelfAttention, Rotation]:
            own = modulation if free is None else _for_tokens(modulation, seen)
            return own, SelfAttention(sequence, (seen.tokens,)), (seen.take(cos, 0), seen.take(sin, 0))

        route = self.route(inputs_for, len(model.blocks), (tokens,), video.device)
        for index, block in enumerate(model.blocks):
            video, inputs = route.enter(index, video)
            video = block(video, prompt, *inputs)
        time = time if free is None else _for_tokens(time, route.every)
        shift, scale = (model.scale_shift_table + time[:, :, None]).unbind(2)
        patches = sequence.join(model.proj_out(model.norm_out(video.float()) * (1 + scale) + shift), tokens)
        patches = patches.reshape(len(patches), *grid.shape[2:], *model.config.patch_size, -1)
        return patches.permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(noisy.shape)

    def _expert(self, sigma: Tensor) -> Any:
        if self.boundary is None or len(self.models) == 1:
            return next(iter(self.models.values()))
        return self.models[HIGH if (sigma[0] >= self.boundary).item() else LOW]  # the only wait for the device


def _embed_time(embedder: Any, sigma: Tensor, free: Tensor | None) -> tuple[Tensor, Tensor]:
    """The time [B, 1, width] and the blocks' modulation [B, 1, 6, width], in float32.

    Conditioning frames are at time 0, so with them both have a row for each latent frame.
    """
    timestep = 1000 * sigma[:, None] * (1 if free is None else free.flatten(1).float())
    with torch.autocast(sigma.device.type, enabled=False):
        time = embedder.time_embedder(embedder.timesteps_proj(timestep.flatten())).unflatten(0, timestep.shape)
        return time, embedder.time_proj(embedder.act_fn(time)).unflatten(2, (6, -1))


def _for_tokens(by_frame: Tensor, seen: Selection) -> Tensor:
    """The rows of `by_frame` [B, F, ...] for this rank's share of the selected tokens."""
    (tokens,) = seen.grid
    frames = seen.take(torch.arange(tokens, device=by_frame.device), 0) // (tokens // by_frame.shape[1])
    return by_frame.index_select(1, frames)


def _condition_channels(noisy: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
    """A mask of the conditioning frames, and the latents of the video that holds them. Both are 0 if there are none."""
    channels = noisy.new_zeros(len(noisy), _MASK_CHANNELS + noisy.shape[1], *noisy.shape[2:])
    for sample, conditioning in zip(channels, conditionings, strict=True):
        for condition in conditioning.conditions:
            sample[_MASK_CHANNELS:] = condition.latents[0]
            if "first" in condition.name:
                sample[:_MASK_CHANNELS, 0] = 1
            if "last" in condition.name:
                sample[_MASK_CHANNELS - 1, -1] = 1
    return channels


def _embed_prompt(model: Any, conditionings: Sequence[Conditioning]) -> Tensor:
    """CLIP's tokens, if any, and then the text's. Wan was trained attending to its padding, so that stays."""
    embedder, embeddings = model.condition_embedder, [conditioning.embeddings[0] for conditioning in conditionings]
    texts = [F.pad(each["text"].float(), (0, 0, 0, TEXT_TOKENS - len(each["text"]))) for each in embeddings]
    text = embedder.text_embedder(torch.stack(texts))
    if embedder.image_embedder is None:
        return text
    # An absent frame is all zeros. Equal keys act as one, so their number changes nothing.
    both = model.config.pos_embed_seq_len
    length = both // 2 if both else max(len(each.get("first", ())) for each in embeddings) or 1
    absent = texts[0].new_zeros(length, model.config.image_dim)
    frames = [
        each.get(end, absent).float() for each in embeddings for end in (("first", "last") if both else ("first",))
    ]
    return torch.cat([embedder.image_embedder(torch.stack(frames)).to(text.dtype), text], dim=1)
