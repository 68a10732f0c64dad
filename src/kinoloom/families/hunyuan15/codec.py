"""HunyuanVideo-1.5's VAE."""

from pathlib import Path

import torch
from diffusers import AutoencoderKLHunyuanVideo15
from torch import Tensor

from kinoloom.families.common.codec import VaeCodec
from kinoloom.families.common.modules import load_vae
from kinoloom.families.hunyuan15.configs import Config, latent_scaling
from kinoloom.families.hunyuan15.names import VAE


class HunyuanCodec(VaeCodec):
    def __init__(
        self, weights: Path, config: Config, tile: int | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        vae = load_vae(AutoencoderKLHunyuanVideo15, config.values, weights, VAE, device, dtype)
        for attention in vae.encoder.mid_block.attentions:
            attention.prepare_causal_attention_mask = _causal_mask
        if tile:
            latent_tile = tile // vae.spatial_compression_ratio
            vae.enable_tiling(tile, tile, latent_tile, latent_tile)
        super().__init__(vae, *latent_scaling(config))


def _causal_mask(frames: int, tokens: int, dtype: torch.dtype, device: torch.device, batch_size: int) -> Tensor:
    """diffusers' own puts the batch on the axis of heads, so it fails for more than one video."""
    frame = torch.arange(frames, device=device).repeat_interleave(tokens)
    return frame[:, None] >= frame
