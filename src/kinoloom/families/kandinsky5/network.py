"""Kandinsky 5's transformer, with each sample attending to its own caption and to no padding."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from diffusers import Kandinsky5Transformer3DModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from kinoloom.families.attention import Kernel, SelfAttention, attend
from kinoloom.families.batch import Conditioning
from kinoloom.families.kandinsky5 import nabla
from kinoloom.families.network import Network, inject_frames
from kinoloom.families.projections import query_key_value
from kinoloom.families.rotary import Rotation, rotate
from kinoloom.families.route import Selection

_OPENING, _LATER = 4, 5
"""The opening latent frames, and the later ones whose statistics they take on in a video made from its first frame."""


class KandinskyNetwork(Network):
    """Kandinsky's network, which reads the embeddings `text` [tokens, width] and `pooled` [width]."""

    routes_tokens = True

    def __init__(
        self,
        config: dict[str, Any],
        *,
        text_tokens: int,
        rope_scale: float | None,
        repeats_prompt: bool,
        injects_frames: bool,
    ) -> None:
        super().__init__()
        self.text_tokens, self.rope_scale = text_tokens, rope_scale
        self.repeats_prompt, self.injects_frames = repeats_prompt, injects_frames
        self.transformer: Any = Kandinsky5Transformer3DModel.from_config(config)
        self.sparse_attention = self.transformer.config.attention_type == "nabla"
        clock = self.transformer.time_embeddings  # its table is a plain attribute, copied to the device in each pass
        clock.register_buffer("freqs", vars(clock).pop("freqs"), persistent=False)
        for block in self.transformer.visual_transformer_blocks:
            block.cross_attention.set_processor(_CrossAttention())
        for block in (*self.transformer.text_transformer_blocks, *self.transformer.visual_transformer_blocks):
            block.self_attention.set_processor(_SelfAttention())

    def blocks(self) -> list[nn.Module]:
        return [*self.transformer.text_transformer_blocks, *self.transformer.visual_transformer_blocks]

    def inject_clean_frames(
        self, latents: Tensor, conditionings: Sequence[Conditioning]
    ) -> tuple[Tensor, Tensor | None]:
        return inject_frames(latents, conditionings) if self.injects_frames else (latents, None)

    def finish(self, latents: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        samples = zip(self.inject_clean_frames(latents, conditionings)[0], conditionings, strict=True)
        return torch.stack([_even_out(x) if any(c.at == 0 for c in each.conditions) else x for x, each in samples])

    def forward(self, noisy: Tensor, sigma: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        model, sequence = self.transformer, self.sequence
        embeddings = [conditioning.embeddings[0] for conditioning in conditionings]
        with torch.autocast(sigma.device.type, enabled=False):
            pooled = model.pooled_text_embeddings(torch.stack([each["pooled"] for each in embeddings]).float())
            time = model.time_embeddings(1000 * sigma) + pooled
        copies = noisy.shape[3] if self.repeats_prompt and self.training else 1
        prompts = [each["text"][: self.text_tokens].float().repeat(copies, 1) for each in embeddings]
        text, lengths = self._embed_text(prompts, time)

        grid = self._embed_video(noisy, conditionings)
        shape = grid.shape[1:4]
        side = nabla.SIDE if self.sparse_attention else 1
        video = sequence.take(_in_squares(grid, side)).contiguous()
        cos, sin = (_in_squares(angles, side)[0] for angles in self._rotation(shape, grid.device))

        def inputs_for(seen: Selection) -> tuple[SelfAttention, Rotation]:
            kernel = self._nabla(shape, seen, grid.device) if self.sparse_attention else None
            return SelfAttention(sequence, (seen.tokens,), kernel=kernel), (seen.take(cos, 0), seen.take(sin, 0))

        blocks = model.visual_transformer_blocks
        route = self.route(inputs_for, len(blocks), (shape.numel(),), grid.device, together=side**2)
        for index, block in enumerate(blocks):
            video, carried = route.enter(index, video)
            video = block(video, (text, lengths), time, carried, None)

        head = model.out_layer
        shift, scale = head.modulation(time)[:, None].float().chunk(2, dim=-1)
        patches = sequence.join(head.out_layer(head.norm(video.float()) * (1 + scale) + shift), shape.numel())
        patches = _in_rows(patches, shape, side).unflatten(4, (-1, *model.config.patch_size))
        return patches.permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(noisy.shape)

    def _embed_text(self, texts: list[Tensor], time: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The text tokens and their counts. Captions are short, so every rank of a sequence group runs them whole."""
        model, lengths = self.transformer, tuple(map(len, texts))
        text = model.text_embeddings(pad_sequence(texts, batch_first=True))
        frequencies = model.text_rope_embeddings.args[1]  # the table itself is too short for a repeated prompt
        angles = torch.arange(text.shape[1], device=text.device)[:, None] * frequencies
        carried = partial(attend, valid=lengths), (angles.cos(), angles.sin())
        for block in model.text_transformer_blocks:
            text = block(text, time, carried)
        return text, lengths

    def _embed_video(self, noisy: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        """Tokens [B, F, H, W, width]. Conditioning frames sit in the sample or beside it, and then comes their mask."""
        x, beside = noisy, torch.zeros_like(noisy)
        if self.injects_frames:
            x, free = inject_frames(x, conditionings)
        else:
            beside, free = inject_frames(beside, conditionings)
        if self.transformer.config.visual_cond:
            mask = torch.zeros_like(x[:, :, :1]) + (0 if free is None else 1 - free)
            x = torch.cat([x, beside, mask], dim=2)
        return self.transformer.visual_embeddings(x[:, 0].permute(0, 2, 3, 4, 1).contiguous())

    def _rotation(self, shape: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [1, F, H, W, pairs]. Video models squeeze space, by less at about 480p."""
        squeeze = self.rope_scale or (2.0 if all(480 <= 16 * side <= 854 for side in shape[1:]) else 3.16)
        places = [torch.arange(length, device=device) for length in shape]
        matrices = self.transformer.visual_rope_embeddings((1, *shape), places, (1.0, squeeze, squeeze))
        return matrices[..., 0, :, 0, 0], matrices[..., 0, :, 1, 0]

    def _nabla(self, shape: torch.Size, seen: Selection, device: torch.device) -> Kernel:
        """Sparse attention among the selected tokens, which are whole squares."""
        config = self.transformer.config
        grid = shape[0], shape[1] // nabla.SIDE, shape[2] // nabla.SIDE
        near = nabla.neighbours(grid, (config.attention_wT, config.attention_wH, config.attention_wW), device)
        squares = seen.select(torch.arange(shape.numel(), device=device), 0)[:: nabla.BLOCK] // nabla.BLOCK
        return nabla.Nabla(near[squares][:, squares], config.attention_P)


def _in_squares(grid: Tensor, side: int) -> Tensor:
    """Flatten [B, F, H, W, width] to a run of tokens, square by square."""
    return grid.unflatten(3, (-1, side)).unflatten(2, (-1, side)).transpose(3, 4).flatten(1, 5)


def _in_rows(tokens: Tensor, shape: torch.Size, side: int) -> Tensor:
    """The reverse of `_in_squares`."""
    squares = tokens.unflatten(1, (shape[0], shape[1] // side, shape[2] // side, side, side))
    return squares.transpose(3, 4).flatten(4, 5).flatten(2, 3)


def _even_out(latents: Tensor) -> Tensor:
    """Move the opening's mean and standard deviation towards those of later frames, within the limits of Kandinsky's
    pipeline.
    """
    opening, rest = latents[:, :, :_OPENING], latents[:, :, _OPENING:]
    if not rest.numel():
        return latents
    (std, mean), (later_std, later_mean) = torch.std_mean(opening), torch.std_mean(rest[:, :, :_LATER])
    moved = (opening - mean) / std * later_std.clamp(std - 0.1, std + 0.25) + later_mean.clamp(mean - 0.05, mean + 0.1)
    return torch.cat([moved, rest], dim=2)


def _project(attn: Any, x: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    projected = query_key_value(x, source, attn.to_query, attn.to_key, attn.to_value)
    query, key, value = (each.unflatten(2, (attn.num_heads, -1)) for each in projected)
    precision = attn.query_norm.weight.dtype
    return attn.query_norm(query.to(precision)), attn.key_norm(key.to(precision)), value


def _round(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round rotated queries or keys to bfloat16, as Kandinsky does in any precision.

    Their gradients are not rounded.
    """
    return x.to(dtype) if dtype == torch.bfloat16 else x + (x.bfloat16() - x).detach()


class _SelfAttention:
    """The self-attention processor. diffusers' blocks pass their rotary argument on, so it also carries our attention
    call.
    """

    def __call__(self, attn: Any, x: Tensor, rotary_emb: tuple[Kernel, Rotation], **_: None) -> Tensor:
        attention, rotation = rotary_emb
        query, key, value = _project(attn, x, x)
        query, key = (_round(rotate(each, rotation), value.dtype) for each in (query, key))
        return attn.out_layer(attention(query, key, value).flatten(2))


class _CrossAttention:
    """The cross-attention processor, whose text comes with each sample's length."""

    def __call__(self, attn: Any, x: Tensor, encoder_hidden_states: tuple[Tensor, Sequence[int]], **_: None) -> Tensor:
        text, lengths = encoder_hidden_states
        return attn.out_layer(attend(*_project(attn, x, text), lengths).flatten(2))
