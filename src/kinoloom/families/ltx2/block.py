"""One block of LTX-2's transformer, run over diffusers' layers with our own attention calls.

diffusers' `forward` holds all nine modulations of every token at once, in float32. Here a sample has two rows of them,
for its noisy tokens and its clean ones, and a token picks its row as each is used.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers.models.transformers.transformer_ltx2 import LTX2VideoTransformerBlock
from torch import Tensor

from kinoloom.families.attention import attend

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of rotary angles, each [B, tokens, heads, half of a head's width]."""


class StreamContext(NamedTuple):
    """What every block is told of the video, or of the audio. Modulations are [B, rows, how many, width]."""

    modulation: Tensor
    cross_modulation: Tensor
    """Scale and shift for audio to video, the same for video to audio, and the gate on what this stream receives."""
    prompt_modulation: Tensor | None
    prompt: Tensor
    clean: Tensor | None
    """Which tokens take the second row of a modulation that has two, [B, tokens, 1]."""
    rotation: Rotation
    time_rotation: Rotation
    """The rotation by time alone, under which picture and sound meet."""
    attention: Kernel
    """The attention among this stream's tokens."""
    attention_from_other: Kernel
    """The attention of the other stream's queries to this stream's keys."""


class Modulation:
    """A table of learned vectors plus their offsets for the noise level, from which each token gets its own."""

    def __init__(self, table: Tensor, offsets: Tensor | None, clean: Tensor | None = None) -> None:
        self.rows, self.clean = table[None, None] if offsets is None else table + offsets, clean

    def gated(self, x: Tensor, gate: int) -> Tensor:
        return x * self._pick(self.rows[:, :, gate], x.dtype)

    def modulated(self, x: Tensor, *, shift: int, scale: int) -> Tensor:
        scales, shifts = 1 + self.rows[:, :, scale], self.rows[:, :, shift]
        return x * self._pick(scales, x.dtype) + self._pick(shifts, x.dtype)

    def _pick(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        rows = rows.to(dtype)
        return rows if self.clean is None or rows.shape[1] == 1 else torch.where(self.clean, rows[:, 1:], rows[:, :1])


class Block(LTX2VideoTransformerBlock):  # type: ignore[misc]
    """diffusers' block, whose video layers have twins with `audio_` before their names."""

    def forward(
        self,
        video: Tensor,
        audio: Tensor,
        of_video: StreamContext,
        of_audio: StreamContext,
        *,
        attends: bool = True,
        joined: bool = True,
        silent: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Both streams' tokens after the block.

        Without `attends` self-attention passes its values straight on, and without `joined` the streams do not meet.
        `silent` says that the audio is a stand-in: it meets one video token and adds nothing to it, which gives every
        weight a gradient at little cost.
        """
        video, audio = self._alone("", video, of_video, attends), self._alone("audio_", audio, of_audio, attends)
        if silent:
            to_video, to_audio = self._exchange(video[:, :1], audio, _first_token(of_video), of_audio)
            video, audio = video + 0 * to_video, audio + to_audio
        elif joined:
            to_video, to_audio = self._exchange(video, audio, of_video, of_audio)
            video, audio = video + to_video, audio + to_audio
        return self._feed_forward("", video, of_video), self._feed_forward("audio_", audio, of_audio)

    def _alone(self, stream: str, x: Tensor, context: StreamContext, attends: bool) -> Tensor:
        """A stream's attention to itself, and then to the prompt."""
        table, norm1, attn1, norm2, attn2 = self._layers(stream, "scale_shift_table norm1 attn1 norm2 attn2")
        by, rotations = Modulation(table, context.modulation, context.clean), (context.rotation, context.rotation)
        normed = by.modulated(norm1(x), shift=0, scale=1)
        x = x + by.gated(_attention(attn1, normed, normed, context.attention if attends else None, rotations), 2)
        if not self.cross_attn_adaln:
            return x + _attention(attn2, norm2(x), context.prompt, attend)
        (prompt_table,) = self._layers(stream, "prompt_scale_shift_table")
        prompt = Modulation(prompt_table, context.prompt_modulation).modulated(context.prompt, shift=0, scale=1)
        return x + by.gated(_attention(attn2, by.modulated(norm2(x), shift=6, scale=7), prompt, attend), 8)

    def _exchange(
        self, video: Tensor, audio: Tensor, of_video: StreamContext, of_audio: StreamContext
    ) -> tuple[Tensor, Tensor]:
        """What each stream gains from attending to the other."""
        video, audio = self.audio_to_video_norm(video), self.video_to_audio_norm(audio)
        by_video = Modulation(self.video_a2v_cross_attn_scale_shift_table, of_video.cross_modulation, of_video.clean)
        by_audio = Modulation(self.audio_a2v_cross_attn_scale_shift_table, of_audio.cross_modulation)
        to_video = _attention(
            self.audio_to_video_attn,
            by_video.modulated(video, scale=0, shift=1),
            by_audio.modulated(audio, scale=0, shift=1),
            of_audio.attention_from_other,
            (of_video.time_rotation, of_audio.time_rotation),
        )
        to_audio = _attention(
            self.video_to_audio_attn,
            by_audio.modulated(audio, scale=2, shift=3),
            by_video.modulated(video, scale=2, shift=3),
            of_video.attention_from_other,
            (of_audio.time_rotation, of_video.time_rotation),
        )
        return by_video.gated(to_video, 4), by_audio.gated(to_audio, 4)

    def _feed_forward(self, stream: str, x: Tensor, context: StreamContext) -> Tensor:
        table, norm, feed_forward = self._layers(stream, "scale_shift_table norm3 ff")
        by = Modulation(table, context.modulation, context.clean)
        return x + by.gated(feed_forward(by.modulated(norm(x), shift=3, scale=4)), 5)

    def _layers(self, stream: str, names: str) -> list[Any]:
        return [getattr(self, stream + name) for name in names.split()]


def _first_token(context: StreamContext) -> StreamContext:
    """The video's context for an exchange in which only this rank's first token takes part."""
    cos, sin = context.time_rotation
    return context._replace(
        cross_modulation=context.cross_modulation[:, :1],
        time_rotation=(cos[:, :1], sin[:, :1]),
        attention_from_other=attend,
    )


def _attention(
    attn: Any, x: Tensor, source: Tensor, kernel: Kernel | None, rotations: tuple[Rotation, Rotation] | None = None
) -> Tensor:
    """The attention of `x` to `source`, each with its rotation. With no `kernel`, each token takes its own value."""
    mixed = attn.to_v(source).unflatten(2, (attn.heads, -1))
    if kernel is not None:
        query, key = _heads(attn.to_q(x), attn.norm_q, attn.heads), _heads(attn.to_k(source), attn.norm_k, attn.heads)
        if rotations:
            query, key = _rotate(query, rotations[0]), _rotate(key, rotations[1])
        mixed = kernel(query, key, mixed)
    if attn.to_gate_logits is not None:
        mixed = mixed * (2 * attn.to_gate_logits(x).sigmoid())[..., None]
    return attn.to_out[0](mixed.flatten(2))


def _heads(x: Tensor, norm: Any, heads: int) -> Tensor:
    """Queries or keys as [B, tokens, heads, width], normalised over all heads together."""
    return torch.rms_norm(x, x.shape[2:], norm.weight.to(x.dtype), norm.eps).to(x.dtype).unflatten(2, (heads, -1))


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """The rotary embedding in float32. It pairs each channel of a head's first half with one of the second."""
    (cos, sin), (first, second) = rotation, x.chunk(2, dim=-1)
    halves = first * cos - second * sin, second * cos + first * sin
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1)
