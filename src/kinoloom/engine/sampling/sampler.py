"""Denoising with classifier-free guidance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from kinoloom.core import flow, rng
from kinoloom.data.specs import FrameSlice, Pixels, VideoSpec
from kinoloom.engine.cache.encoding import Encoders, assemble
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.engine.weights.stacking import Stack, read_stack, stacked
from kinoloom.families.base import CODEC, Codec, EncodeRequest, Family, Tensors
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
    start: Tensor | None = None
    """Clean latents [V, C, F, H, W] to noise and begin from, where sampling starts below pure noise."""
    held: Tensor | None = None
    """Clean latents [V, C, f, H, W] that replace the first f frames at each step, as in inpainting."""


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
            if request.slices:
                return self.encoders.encode(request)
            if repr(request) not in known:
                known[repr(request)] = self.encoders.encode(request)
            return known[repr(request)]

        def latents(slices: Sequence[FrameSlice]) -> Tensor | None:
            return (
                torch.stack([encode(self.family.latent_request(each))["mean"] for each in slices]).float()
                if slices
                else None
            )

        noise = torch.from_numpy(rng.normal(self.family.latent_shape(spec), seed, "sample"))
        specs = guiding_specs(self.family, spec, self.settings)
        conditionings = [assemble(self.family, each, encode) for each in specs]
        return EncodedSpec(conditionings[0], conditionings[-1], noise, latents(start), latents(held))

    @torch.no_grad()
    def denoise(self, batch: Sequence[EncodedSpec], sigma_max: float = 1.0) -> Tensor:
        """Denoise a batch of one shape from `sigma_max` down to clean latents, [B, V, C, F, H, W]."""
        with stacked(self.network, self._stack):
            return self._denoise(batch, sigma_max)

    @cached_property
    def _stack(self) -> Stack:
        return read_stack(self.settings.loras, self.family)

    def _denoise(self, batch: Sequence[EncodedSpec], sigma_max: float) -> Tensor:
        device = next(self.network.parameters()).device
        conditionings = [each.conditioning.to(device) for each in batch]
        negatives = [each.negative.to(device) for each in batch]
        solver = self.family.solver(self.settings.steps, self.settings.shift, sigma_max)
        starts = [
            each.noise if each.start is None else flow.add_noise(each.start, each.noise, solver.sigmas[0])
            for each in batch
        ]
        x = torch.stack(starts).to(device)
        for index, level in enumerate(solver.sigmas):
            x = _hold(x, batch, level)
            sigma = torch.full((len(batch),), level, device=device)
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                velocity = self.network(x, sigma, conditionings).float()
                if (guidance := self.settings.guidance_at(level, self.family.boundary)) != 1:
                    velocity = self.network(x, sigma, negatives).float().lerp(velocity, guidance)
            x = solver.step(index, x, velocity)
        return self.network.finish(_hold(x, batch, 0.0), conditionings)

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


def _hold(x: Tensor, batch: Sequence[EncodedSpec], sigma: float) -> Tensor:
    """`x` with each sample's held latents written in, at the noise level of the rest."""
    for index, each in enumerate(batch):
        if each.held is not None:
            x, frames = x.clone(), each.held.shape[2]  # a multistep solver keeps the tensors that it has seen
            x[index, :, :, :frames] = flow.add_noise(each.held, each.noise[:, :, :frames], sigma)
    return x
