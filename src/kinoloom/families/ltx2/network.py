"""LTX-2's transformer: a stream of video tokens and one of audio tokens, which attend to each other in every block.

Under sequence parallelism the ranks share the video's tokens. The audio's are few, so every rank has them all.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers import LTX2VideoTransformer3DModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from kinoloom.core.tasks import AUDIO, VIDEO
from kinoloom.families.attention import SelfAttention, SequenceGroup, attend
from kinoloom.families.batch import Condition, Conditioning
from kinoloom.families.ltx2.block import Block, Modulation, Rotation, StreamContext
from kinoloom.families.ltx2.configs import Config, version_of
from kinoloom.families.network import JointNetwork, inject_frames
from kinoloom.families.route import Selection


class _Tokens(NamedTuple):
    """One stream's input."""

    values: Tensor
    """[B, tokens, channels]"""
    spans: Tensor
    """Where each token starts and ends, [B, axes, tokens, 2]: in seconds, and for video in rows and columns too."""
    clean: Tensor | None = None
    """Which tokens are given, [B, tokens, 1]. None if no sample has any."""


@dataclass(frozen=True)
class _GatheredKeys:
    """The attention of queries that every rank has, to keys that the ranks share."""

    sequence: SequenceGroup
    valid: tuple[int, ...]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.sequence.size == 1:
            return attend(query, key, value, self.valid)
        return self._across_ranks(query, key, value)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _across_ranks(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (self.sequence.join(each, max(self.valid)) for each in (key, value))
        return attend(query, key, value, self.valid)


class Ltx2Network(JointNetwork):
    """LTX-2's network. It reads the embeddings `video_text` and `audio_text`, each [tokens, width].

    Given frames that open the video take the place of its noisy ones. Later key frames and aligned videos are further
    tokens, at the times and places that they stand for. All given tokens are at a noise level of 0.
    """

    routes_tokens = True

    def __init__(self, config: Config, *, marks_first_frame: bool = False) -> None:
        super().__init__()
        self.transformer: Any = LTX2VideoTransformer3DModel.from_config(config)
        self.marks_first_frame = marks_first_frame
        self.crosses_sigmas = version_of(config) != "2.0"
        """Whether the exchange is modulated by the other stream's noise level, and not by each token's own."""
        for block in self.blocks():
            block.__class__ = Block

    def blocks(self) -> list[nn.Module]:
        return list(self.transformer.transformer_blocks)

    def frozen_modules(self, tasks: Collection[str]) -> list[nn.Module]:
        marker = getattr(self.transformer, "keyframes_abs_pos_embedding", None)
        return [] if marker is None or self.marks_first_frame else [nn.ParameterList([marker])]

    def inject_clean_frames(
        self, latents: Tensor, conditionings: Sequence[Conditioning]
    ) -> tuple[Tensor, Tensor | None]:
        openings = [replace(each, conditions=tuple(filter(_opens, each.conditions))) for each in conditionings]
        return inject_frames(latents, openings)

    def forward_streams(
        self,
        noisy: Mapping[str, Tensor],
        sigma: Mapping[str, Tensor],
        conditionings: Sequence[Conditioning],
        *,
        skipped: Collection[int] = (),
        isolated: bool = False,
        denoised: bool = False,
        **options: Any,
    ) -> dict[str, Tensor]:
        """Each stream's velocity, or with `denoised` the clean latents that it points to.

        Guidance runs weakened passes: with self-attention `skipped` in some blocks, or with the streams `isolated`.
        """
        model, sequence = self.transformer, self.sequence
        latents, free = self.inject_clean_frames(noisy[VIDEO], conditionings)
        silent = AUDIO not in noisy or not noisy[AUDIO].shape[2]
        sound = latents.new_zeros(len(latents), model.config.audio_in_channels, 1) if silent else noisy[AUDIO]
        video_sigma, audio_sigma = sigma[VIDEO], sigma[VIDEO if silent else AUDIO]

        whole, valid = self._video_tokens(latents[:, 0], free, conditionings)
        sounds = _Tokens(sound.mT, model.audio_rope.prepare_audio_coords(len(sound), sound.shape[2], sound.device))
        told, video_time = self._told(VIDEO, whole, (video_sigma, audio_sigma), conditionings)
        heard, audio_time = self._told(AUDIO, sounds, (audio_sigma, video_sigma), conditionings)
        of_audio = heard(None, *self._rotations(AUDIO, sounds.spans), attend, attend)

        def inputs_for(seen: Selection) -> StreamContext:
            counts = tuple(count - max(valid) + seen.tokens for count in valid)
            kernels = SelfAttention(sequence, (seen.tokens,), counts), _GatheredKeys(sequence, counts)
            clean = None if whole.clean is None else seen.take(whole.clean)
            return told(clean, *self._rotations(VIDEO, seen.take(whole.spans, 2)), *kernels)

        blocks, own_tokens = model.transformer_blocks, latents.shape[3:].numel()
        route = self.route(inputs_for, len(blocks), (max(valid),), latents.device, spared=max(valid) - own_tokens)
        video, audio = model.proj_in(sequence.take(whole.values)), model.audio_proj_in(sounds.values)
        if self.marks_first_frame:
            first = sequence.take(torch.arange(max(valid), device=video.device), 0) < latents.shape[4:].numel()
            video = video + first[:, None] * model.keyframes_abs_pos_embedding.to(video.dtype)
        for index, block in enumerate(blocks):
            video, of_video = route.enter(index, video)
            video, audio = block(
                video, audio, of_video, of_audio, attends=index not in skipped, joined=not isolated, silent=silent
            )
        video = sequence.join(self._output("", video, video_time, of_video.clean), max(valid))
        audio = self._output("audio_", audio, audio_time, None).mT

        results = {VIDEO: video[:, :own_tokens].mT.reshape(latents.shape), AUDIO: audio}
        if silent:
            results = {VIDEO: results[VIDEO] + 0 * audio.mean(), AUDIO: audio[:, :, :0]}
        if denoised:
            inputs = {**noisy, VIDEO: latents}
            return {name: x - sigma[name].view(-1, *[1] * (x.ndim - 1)) * results[name] for name, x in inputs.items()}
        return {name: results[name] for name in noisy}

    def _video_tokens(
        self, latents: Tensor, free: Tensor | None, conditionings: Sequence[Conditioning]
    ) -> tuple[_Tokens, tuple[int, ...]]:
        """Each sample's own tokens, then those of its conditions, then padding; and how many come before that."""
        values, spans, device = [], [], latents.device
        for own, conditioning in zip(latents, conditionings, strict=True):
            added = [each for each in conditioning.conditions if not _opens(each)]
            grids = [own, *(each.latents[0].to(own.dtype) for each in added)]
            places = [self._spans(own.shape[1:], device), *(self._condition_spans(each, own) for each in added)]
            values.append(torch.cat([grid.flatten(1).T for grid in grids]))
            in_frames = torch.cat(places)
            spans.append(torch.cat([in_frames[:, :1] / conditioning.fps, in_frames[:, 1:]], dim=1))
        valid, count = tuple(map(len, values)), latents.shape[2:].numel()
        clean = None
        if free is not None or max(valid) > count:
            clean = (torch.arange(max(valid), device=device) >= count).expand(len(latents), -1)[..., None]
        if clean is not None and free is not None:
            opening = (free == 0).flatten(1).repeat_interleave(latents.shape[3:].numel(), dim=1)
            clean = torch.cat([opening[..., None], clean[:, count:]], dim=1)
        padded = pad_sequence(values, batch_first=True), pad_sequence(spans, batch_first=True).transpose(1, 2)
        return _Tokens(*padded, clean), valid

    def _spans(self, grid: Sequence[int], device: torch.device) -> Tensor:
        """The frames and pixels at which each token of a video [F, H, W] starts and ends, [tokens, 3, 2]."""
        return self.transformer.rope.prepare_video_coords(1, *grid, device, fps=1.0)[0].transpose(0, 1)

    def _condition_spans(self, condition: Condition, target: Tensor) -> Tensor:
        """A key frame lies at the one frame that it shows. A smaller aligned video is spread over the whole picture."""
        spans = self._spans(condition.latents.shape[2:], target.device)
        if condition.kind == "frames":
            spans[:, 0] += condition.at * self.transformer.config.vae_scale_factors[0]
        spans[:, 1:] *= target.shape[-1] / condition.latents.shape[-1]
        return spans

    def _told(
        self, stream: str, tokens: _Tokens, sigmas: tuple[Tensor, Tensor], conditionings: Sequence[Conditioning]
    ) -> tuple[Callable[..., StreamContext], Tensor]:
        """A stream's context, less the fields that depend on which tokens a block sees; and its embedded time.

        `sigmas` are its own and the other stream's.
        """
        model, config = self.transformer, self.transformer.config
        audio, gate = ("audio_", "v2a") if stream == AUDIO else ("", "a2v")
        own, other = (config.timestep_scale_multiplier * each[:, None] for each in sigmas)
        rows = own if tokens.clean is None else torch.cat([own, torch.zeros_like(own)], dim=1)
        cross = other if self.crosses_sigmas else rows
        gate_scale = config.cross_attn_timestep_scale_multiplier / config.timestep_scale_multiplier
        modulation, time = _embed_time(getattr(model, f"{audio}time_embed"), rows)
        scales, _ = _embed_time(getattr(model, f"av_cross_attn_{stream}_scale_shift"), cross)
        gates, _ = _embed_time(getattr(model, f"av_cross_attn_{stream}_{gate}_gate"), cross * gate_scale)
        for_prompt = getattr(model, f"{audio}prompt_adaln", None)

        prompt = torch.stack([each.embeddings[0][f"{stream}_text"] for each in conditionings]).float()
        if config.use_prompt_embeddings:
            prompt = getattr(model, f"{audio}caption_projection")(prompt)
        if torch.is_autocast_enabled(prompt.device.type):
            prompt = prompt.to(torch.get_autocast_dtype(prompt.device.type))
        prompt_modulation = None if for_prompt is None else _embed_time(for_prompt, own)[0]
        return partial(StreamContext, modulation, torch.cat([scales, gates], dim=2), prompt_modulation, prompt), time

    def _rotations(self, stream: str, spans: Tensor) -> tuple[Rotation, Rotation]:
        """The rotation of tokens within their stream, and the one by time alone."""
        audio = "audio_" if stream == AUDIO else ""
        rope, time_rope = (getattr(self.transformer, name) for name in (f"{audio}rope", f"cross_attn_{audio}rope"))
        return _rotation(rope, spans), _rotation(time_rope, spans[:, :1])

    def _output(self, audio: str, x: Tensor, time: Tensor, clean: Tensor | None) -> Tensor:
        table, norm, projection = (
            getattr(self.transformer, audio + name) for name in ("scale_shift_table", "norm_out", "proj_out")
        )
        return projection(Modulation(table, time[:, :, None], clean).modulated(norm(x.float()), shift=0, scale=1))


def _opens(condition: Condition) -> bool:
    return condition.kind == "frames" and condition.at == 0


def _embed_time(embedder: Any, timesteps: Tensor) -> tuple[Tensor, Tensor]:
    """For timesteps [B, rows], the modulation [B, rows, how many, width] and the time [B, rows, width], in float32."""
    with torch.autocast(timesteps.device.type, enabled=False):
        modulation, time = embedder(timesteps.flatten(), hidden_dtype=torch.float32)
    return modulation.view(*timesteps.shape, -1, time.shape[1]), time.view(*timesteps.shape, -1)


def _rotation(rope: Any, spans: Tensor) -> Rotation:
    cos, sin = rope(spans)
    return cos.transpose(1, 2), sin.transpose(1, 2)
