"""Kandinsky's VAEs: HunyuanVideo's for the video models, and FLUX's for the image model."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from kinoloom.data.scene import Pixels
from kinoloom.families.base import Job, Tensors
from kinoloom.families.kandinsky5.family import IMAGE_VAE
from kinoloom.families.pixels import to_pixels, to_tensor
from kinoloom.families.tensors import load_vae


class KandinskyCodec:
    """Latents are z × scale. Each side is first stretched up to a multiple of `stretch`."""

    def __init__(
        self,
        weights: Path,
        config: dict[str, Any],
        tile: int | None,
        stretch: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.stretch, self.still = stretch, config["_class_name"] == IMAGE_VAE
        vae_type = getattr(diffusers, config["_class_name"])
        self.vae = load_vae(vae_type, config, weights, device, dtype, convert=_from_flux if self.still else None)
        if tile and self.still:
            self.vae.enable_tiling()
            self.vae.tile_sample_min_size, self.vae.tile_latent_min_size = tile, tile // 8
        elif tile:
            self.vae.enable_tiling(tile, tile, None, tile * 3 // 4, tile * 3 // 4)
        self.scale = self.vae.config.scaling_factor

    def __call__(self, job: Job, pixels: list[Pixels]) -> Tensors:
        video = to_tensor(pixels[0], self.vae.device, self.vae.dtype)
        sides = tuple(side + -side % self.stretch for side in video.shape[3:])
        if sides != video.shape[3:]:
            video = F.interpolate(video[0], sides, mode="bilinear", align_corners=False)[None]
        posterior = self.vae.encode(video[:, :, 0] if self.still else video).latent_dist
        moments = {"mean": posterior.mean[0], "std": posterior.std[0]}
        return {name: self.scale * (x[:, None] if self.still else x).float() for name, x in moments.items()}

    def decode(self, latents: Tensor) -> Pixels:
        z = (latents[None] / self.scale).to(self.vae.dtype)
        return to_pixels(self.vae.decode(z[:, :, 0]).sample[:, :, None] if self.still else self.vae.decode(z).sample)


def _from_flux(tensors: Tensors, config: Any) -> Tensors:
    """FLUX's own ae.safetensors has other names, and convolutions where diffusers has linear layers."""
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    return convert_ldm_vae_checkpoint(tensors, config) if "encoder.down.0.block.0.conv1.weight" in tensors else tensors
