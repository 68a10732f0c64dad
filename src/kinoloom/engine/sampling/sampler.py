"""Denoising with classifier-free guidance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor

from kinoloom.core import flow, rng
from kinoloom.core.tasks import AUDIO, VIDEO
from kinoloom.data.specs import FrameSlice, Pixels, VideoSpec
from kinoloom.engine.cache.encoding import Encoders, assemble, audio_latents
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.engine.weights.stacking import Stack, read_stack, stacked
from kinoloom.families.base import CODEC, Codec, EncodeRequest, Family, GuidanceStep, Tensors
from kinoloom.families.batch import Conditioning
from kinoloom.families.network import Network


@dataclass(frozen=True)
class EncodedSpec:
    """A video spec with its prompts and conditions encoded, ready to denoise."""

    conditioning: Conditioning
    negative: Conditioning
    """The same inputs under the negative prompt."""
    noise: Tensor
    """[V, C, F, H, W]"""
    other_noise: Mapping[str, Tensor] = field(default_factory=dict)
    """The noise of each latent stream beside the video. The fields below hold clean latents, also by stream."""
    start: Mapping[str, Tensor] = field(default_factory=dict)
    """What to noise and begin from, where sampling starts below pure noise."""
    held: Mapping[str, Tensor] = field(default_factory=dict)
    """An opening that replaces the stream's own at each step, as in inpainting."""
    given: Mapping[str, Tensor] = field(default_factory=dict)
    """A stream that the task gives whole, and that is never noised."""

    @property
    def noises(self) -> Tensors:
        return {VIDEO: self.noise, **self.other_noise}

    def first(self, sigma: float) -> Tensors:
        """Each stream's latents before the first step, which is at `sigma`."""
        noised = {name: flow.add_noise(clean, self.noises[name], sigma) for name, clean in self.start.items()}
        return {**self.noises, **noised, **self.given}


@dataclass(frozen=True)
class Sampler:
    """Generates videos in three stages: `prepare`, `denoise` and `decode`.

    They are separate so that a caller may free the encoders, or synchronize with other ranks, between them.
    """

    family: Family
    network: Network
    encoders: Encoders
    settings: SamplingSettings
    dtype: torch.dtype = torch.float32
    """The autocast dtype of the network."""

    @property
    def sharded(self) -> bool:
        """Whether FSDP shards the network, so that every rank must take part in every forward pass."""
        return hasattr(self.network, "reshard")

    def prepare(
        self,
        spec: VideoSpec,
        seed: int,
        *,
        start: Sequence[FrameSlice] = (),
        held: Sequence[FrameSlice] = (),
        prompts: dict[str, Tensors] | None = None,
    ) -> EncodedSpec:
        """Encode a video spec, and draw its noise.

        `start` and `held` have a frame slice for each view. `prompts` keeps embeddings from one call to the next.
        """
        known = {} if prompts is None else prompts

        def encode(request: EncodeRequest) -> Tensors:
            if request.slices or request.sound:
                return self.encoders.encode(request)
            if repr(request) not in known:
                known[repr(request)] = self.encoders.encode(request)
            return known[repr(request)]

        def latents(slices: Sequence[FrameSlice]) -> Tensors:
            views = [encode(self.family.latent_request(each))["mean"] for each in slices]
            return {VIDEO: torch.stack(views).float()} if views else {}

        noise = torch.from_numpy(rng.normal(self.family.latent_shape(spec), seed, "sample"))
        specs = guiding_specs(self.family, spec, self.settings)
        conditionings = [assemble(self.family, each, encode) for each in specs]
        other_noise, given, audio = {}, latents(spec.given_video), self.family.geometry.audio
        if audio and audio.accompanies(spec.frames, asked=spec.audio):
            other_noise[AUDIO] = torch.from_numpy(rng.normal(self.family.audio_shape(spec), seed, "audio sample"))
        if spec.given_sound:
            given[AUDIO] = audio_latents(self.family, spec, encode(self.family.sound_request(spec.given_sound)))
        openings = latents(held)
        if audio and (sound := spec.opening_sound):
            whole_tokens = int(sound.seconds * audio.tokens_per_second)
            openings[AUDIO] = encode(self.family.sound_request(sound))["mean"][:, :whole_tokens].float()
        return EncodedSpec(conditionings[0], conditionings[-1], noise, other_noise, latents(start), openings, given)

    def denoise(self, batch: Sequence[EncodedSpec], sigma_max: float = 1.0) -> Tensor:
        """`denoise_streams`, for the video alone: [B, V, C, F, H, W]."""
        return self.denoise_streams(batch, sigma_max)[VIDEO]

    @torch.no_grad()
    def denoise_streams(self, batch: Sequence[EncodedSpec], sigma_max: float = 1.0) -> Tensors:
        """Denoise a batch of one shape and task from `sigma_max` down to each stream's clean latents."""
        with stacked(self.network, self._stack):
            return self._denoise(batch, sigma_max)

    @cached_property
    def _stack(self) -> Stack:
        return read_stack(self.settings.loras, self.family)

    def _denoise(self, batch: Sequence[EncodedSpec], sigma_max: float) -> Tensors:
        family, settings, device = self.family, self.settings, next(self.network.parameters()).device
        conditionings = [each.conditioning.to(device) for each in batch]
        negatives = [each.negative.to(device) for each in batch]
        tokens = batch[0].noise[:, 0].numel() // family.geometry.patch**2
        made = [name for name in batch[0].noises if name not in batch[0].given]
        solvers = {name: family.solver_for(tokens, settings.steps, settings.shift, sigma_max) for name in made}
        levels = solvers[made[0]].sigmas
        starts = [each.first(levels[0]) for each in batch]
        x = {name: torch.stack([start[name] for start in starts]).to(device) for name in starts[0]}

        def predict(x: Tensors, level: float, *, negative: bool = False, **options: Any) -> Tensors:
            sigma = {name: torch.full((len(batch),), level * (name in made), device=device) for name in x}
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                velocities = self.network.velocities(x, sigma, negatives if negative else conditionings, **options)
            return {name: each.float() for name, each in velocities.items()}

        for index, level in enumerate(levels):
            x, scales = _hold(x, batch, level), settings.scales_at(level, family.boundary)
            velocities = family.guide(GuidanceStep(x, level, {n: scales[n] for n in made}, partial(predict, x, level)))
            x = x | {name: solver.step(index, x[name], velocities[name]) for name, solver in solvers.items()}
        x = _hold(x, batch, 0.0)
        return x | {VIDEO: self.network.finish(x[VIDEO], conditionings)}

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Pixels]:
        """One sample's latents [V, C, F, h, w] as frames for each view, uint8 [T, H, W, 3]."""
        codec = cast(Codec, self.encoders[CODEC])
        return [codec.decode(view.to(self.encoders.device)) for view in latents]


def guiding_specs(family: Family, spec: VideoSpec, settings: SamplingSettings) -> list[VideoSpec]:
    """A video spec, and for classifier-free guidance, the same one under the negative prompt."""
    kept = tuple(condition for condition in spec.conditions if condition.kind not in family.guided_kinds)
    negative = replace(spec, captions=(settings.negative_prompt,) * len(spec.captions), conditions=kept)
    return [spec, negative] if settings.guided else [spec]


def _hold(x: Tensors, batch: Sequence[EncodedSpec], sigma: float) -> Tensors:
    """`x` with each sample's held latents written in, at the noise level of the rest."""
    x = dict(x)
    for index, each in enumerate(batch):
        for name in each.held.keys() - each.given.keys():
            held = each.held[name]
            opening = tuple(map(slice, held.shape))
            x[name] = x[name].clone()  # a multistep solver keeps the tensors that it has seen
            x[name][index][opening] = flow.add_noise(held, each.noises[name][opening], sigma)
    return x
