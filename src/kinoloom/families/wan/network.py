"""Wan's transformer: self-attention over the video, and cross-attention to the prompt."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from kinoloom.families.attention import SelfAttention, attend
from kinoloom.families.batch import Conditioning
from kinoloom.families.network import Network, inject_frames
from kinoloom.families.rotary import Rotation, rotate
from kinoloom.families.wan.experts import HIGH, LOW
from kinoloom.families.wan.family import TEXT_TOKENS

_MASK_CHANNELS = 4
"""The channels of the frame mask: one for each pixel frame in a latent frame."""


class WanNetwork(Network):
    """Wan's network.

    It reads the embeddings `text`, and where the model has CLIP `first` and `last`, each [tokens, width]. With two
    experts a forward pass runs one of them, and the other gets no gradient.
    """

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
                block.attn1.set_processor(_SelfAttention())
                block.attn2.set_processor(_CrossAttention())

    def blocks(self) -> list[nn.Module]:
        return [block for model in self.models.values() for block in model.blocks]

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
        cos, sin = (sequence.take(angles)[0, :, 0, ::2] for angles in model.rope(stacked))
        grid = model.patch_embedding(stacked)
        video = sequence.take(grid.flatten(2).transpose(1, 2)).contiguous()
        tokens = grid.shape[2:].numel()

        time, modulation = self._embed_time(model.condition_embedder, sigma, free, tokens)
        prompt = _embed_prompt(model, conditionings)
        attention = SelfAttention(sequence, (tokens,))
        for block in model.blocks:
            video = block(video, prompt, modulation, (attention, (cos, sin)))
        shift, scale = (model.scale_shift_table + time[:, :, None]).unbind(2)
        patches = sequence.join(model.proj_out(model.norm_out(video.float()) * (1 + scale) + shift), tokens)
        patches = patches.reshape(len(patches), *grid.shape[2:], *model.config.patch_size, -1)
        return patches.permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(noisy.shape)

    def _expert(self, sigma: Tensor) -> Any:
        if self.boundary is None or len(self.models) == 1:
            return next(iter(self.models.values()))
        return self.models[HIGH if (sigma[0] >= self.boundary).item() else LOW]  # the only wait for the device

    def _embed_time(self, embedder: Any, sigma: Tensor, free: Tensor | None, tokens: int) -> tuple[Tensor, Tensor]:
        """The time [B, 1, width] and the blocks' modulation [B, 6, width], in float32.

        Conditioning frames are at time 0, so with them both are [B, this rank's tokens, ...], though computed once a
        frame.
        """
        timestep = 1000 * sigma[:, None] * (1 if free is None else free.flatten(1).float())
        with torch.autocast(sigma.device.type, enabled=False):
            time = embedder.time_embedder(embedder.timesteps_proj(timestep.flatten())).unflatten(0, timestep.shape)
            modulation = embedder.time_proj(embedder.act_fn(time)).unflatten(2, (6, -1))
        if free is None:
            return time, modulation[:, 0]
        frame = self.sequence.take(torch.arange(tokens, device=sigma.device), 0) // (tokens // time.shape[1])
        return time.index_select(1, frame), modulation.index_select(1, frame)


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


def _heads(attn: Any, x: Tensor, norm: Any = None) -> Tensor:
    """Split `x` into heads, [B, tokens, heads, width]. Wan normalises over all heads together."""
    return (x if norm is None else norm(x.to(norm.weight.dtype)).to(x.dtype)).unflatten(2, (attn.heads, -1))


class _SelfAttention:
    """The self-attention processor. diffusers' blocks pass their rotary argument on, so it also carries our attention
    call.
    """

    def __call__(self, attn: Any, x: Tensor, _: None, mask: None, carried: tuple[SelfAttention, Rotation]) -> Tensor:
        attention, rotation = carried
        query = rotate(_heads(attn, attn.to_q(x), attn.norm_q), rotation)
        key = rotate(_heads(attn, attn.to_k(x), attn.norm_k), rotation)
        return attn.to_out[0](attention(query, key, _heads(attn, attn.to_v(x))).flatten(2))


class _CrossAttention:
    """The cross-attention processor, which attends to the text and the images apart, and adds the results."""

    def __call__(self, attn: Any, x: Tensor, prompt: Tensor, mask: None, rotation: None) -> Tensor:
        images, text = prompt[:, :-TEXT_TOKENS], prompt[:, -TEXT_TOKENS:]
        query = _heads(attn, attn.to_q(x), attn.norm_q)
        mixed = attend(query, _heads(attn, attn.to_k(text), attn.norm_k), _heads(attn, attn.to_v(text)))
        if attn.add_k_proj is not None:
            key = _heads(attn, attn.add_k_proj(images), attn.norm_added_k)
            mixed = mixed + attend(query, key, _heads(attn, attn.add_v_proj(images)))
        return attn.to_out[0](mixed.flatten(2))
