"""HunyuanVideo-1.5's VAE."""

from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import AutoencoderKLHunyuanVideo15
from torch import Tensor

from kinoloom.data.scene import Pixels
from kinoloom.families.base import Job, Tensors
from kinoloom.families.hunyuan15.configs import Config, latent_scaling
from kinoloom.families.hunyuan15.names import VAE
from kinoloom.families.pixels import to_pixels, to_tensor
from kinoloom.families.tensors import load_vae


class HunyuanCodec:
    """Latents are (z − shift) × scale."""

    def __init__(
        self, weights: Path, config: Config, tile: int | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.vae = load_vae(AutoencoderKLHunyuanVideo15, config.values, weights, device, dtype, VAE)
        for attention in self.vae.encoder.mid_block.attentions:
            attention.prepare_causal_attention_mask = _causal_mask
        if tile:
            latent_tile = tile // self.vae.spatial_compression_ratio
            self.vae.enable_tiling(tile, tile, latent_tile, latent_tile)
        self.shift, self.scale = latent_scaling(config)

    def __call__(self, job: Job, pixels: list[Pixels]) -> Tensors:
        return self.many([job], [pixels])[0]

    def many(self, jobs: Sequence[Job], pixels: Sequence[list[Pixels]]) -> list[Tensors]:
        videos = torch.cat([to_tensor(cuts[0], self.vae.device, self.vae.dtype) for cuts in pixels])
        posterior = self.vae.encode(videos).latent_dist
        pairs = zip(posterior.mean.float(), posterior.std.float(), strict=True)
        return [{"mean": (mean - self.shift) * self.scale, "std": std * self.scale} for mean, std in pairs]

    def decode(self, latents: Tensor) -> Pixels:
        return to_pixels(self.vae.decode((latents[None] / self.scale + self.shift).to(self.vae.dtype)).sample)


def _causal_mask(frames: int, tokens: int, dtype: torch.dtype, device: torch.device, batch_size: int) -> Tensor:
    """diffusers' own puts the batch on the axis of heads, so it fails for more than one video."""
    frame = torch.arange(frames, device=device).repeat_interleave(tokens)
    return frame[:, None] >= frame
