"""Wan's VAE, which Cosmos shares. Each channel of its latents has its own mean and standard deviation."""

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest
from kinoloom.families.common.codec import VaeCodec
from kinoloom.families.common.modules import load_vae
from kinoloom.families.wan.names import vae_names


class WanCodec(VaeCodec):
    def __init__(
        self, weights: Path, config: dict[str, Any], tile: int | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        vae = load_vae(AutoencoderKLWan, config, weights, vae_names(config), device, dtype)
        if tile:
            vae.enable_tiling(tile, tile, tile * 3 // 4, tile * 3 // 4)
        mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=device).view(2, -1, 1, 1, 1)
        super().__init__(vae, mean, 1 / std)

    def video(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensor:
        """The VAE's input. The option `place` lists where each frame goes in a mid-grey video of `frames` frames."""
        frames = super().video(request, pixels)
        if "place" not in request.options:
            return frames
        video = frames.new_zeros(1, 3, request.options["frames"], *frames.shape[3:])
        video[:, :, request.options["place"]] = frames
        return video
