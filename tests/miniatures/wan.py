"""Wan in diffusers' layout: the real classes, tiny and with random weights."""

import torch
from diffusers import AutoencoderKLWan


def vae(channels=4, **options):
    """Wan 2.1's, which is 8× in space and 4× in time. Seed torch first."""
    return AutoencoderKLWan(
        base_dim=4,
        z_dim=channels,
        num_res_blocks=1,
        latents_mean=torch.linspace(-0.2, 0.3, channels).tolist(),
        latents_std=torch.linspace(0.5, 1.5, channels).tolist(),
        **{"dim_mult": [1, 1, 2, 2]} | options,
    ).eval()
