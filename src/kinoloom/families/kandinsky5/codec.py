"""Kandinsky's VAEs: HunyuanVideo's for the video models, and FLUX's for the image model."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest
from kinoloom.families.common.codec import VaeCodec, attend_to_past
from kinoloom.families.common.modules import load_vae
from kinoloom.families.kandinsky5.configs import IMAGE_VAE
from kinoloom.families.kandinsky5.names import vae_names


class KandinskyCodec(VaeCodec):
    """Kandinsky's codec, which first stretches each side up to a multiple of `stretch`."""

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
        names = vae_names(len(config["block_out_channels"]))
        vae = load_vae(getattr(diffusers, config["_class_name"]), config, weights, names, device, dtype)
        if not self.still:
            for half in (vae.encoder, vae.decoder):
                half.mid_block = _Middle(half.mid_block)
        if tile and self.still:
            vae.enable_tiling()
            vae.tile_sample_min_size, vae.tile_latent_min_size = tile, tile // 8
        elif tile:
            vae.enable_tiling(tile, tile, None, tile * 3 // 4, tile * 3 // 4)
        super().__init__(vae, 0.0, vae.config.scaling_factor)  # Kandinsky does not use the shift in FLUX's config

    def video(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensor:
        video = super().video(request, pixels)
        sides = tuple(side + -side % self.stretch for side in video.shape[3:])
        return video if sides == video.shape[3:] else F.interpolate(video[0], sides, mode="bilinear")[None]

    def posterior(self, videos: Tensor) -> tuple[Tensor, Tensor]:
        if not self.still:
            return super().posterior(videos)
        mean, std = super().posterior(videos[:, :, 0])
        return mean[:, :, None], std[:, :, None]

    def render(self, z: Tensor) -> Tensor:
        return super().render(z[:, :, 0])[:, :, None] if self.still else super().render(z)


class _Middle(nn.Module):
    """The video VAE's block at the lowest resolution, without diffusers' mask of every token against every other."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        x = self.block.resnets[0](x)
        for attention, resnet in zip(self.block.attentions, self.block.resnets[1:], strict=True):
            if attention is not None:
                normed = attention.group_norm(x).flatten(3).movedim(1, 3)
                seen = attend_to_past(attention.to_q(normed), attention.to_k(normed), attention.to_v(normed))
                x = x + attention.to_out[0](seen).movedim(3, 1).reshape(x.shape)
            x = resnet(x)
        return x
