"""Converting between uint8 frames and latents, through one of diffusers' VAEs."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinoloom.data.specs import Pixels
from kinoloom.families.base import EncodeRequest, Tensors


class VaeCodec:
    """A codec for one of diffusers' VAEs, whose latents are (z − shift) × scale.

    `shift` and `scale` are each a number, or [C, 1, 1, 1] with one for each channel.
    """

    def __init__(self, vae: Any, shift: float | Tensor, scale: float | Tensor) -> None:
        self.vae, self.shift, self.scale = vae, shift, scale

    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        return self.many([request], [pixels])[0]

    def many(self, requests: Sequence[EncodeRequest], pixels: Sequence[list[Pixels]]) -> list[Tensors]:
        results = []
        for _, videos in groupby(map(self.video, requests, pixels), key=lambda video: video.shape):
            for mean, std in zip(*self.posterior(torch.cat(list(videos))), strict=True):
                results.append({"mean": (mean.float() - self.shift) * self.scale, "std": std.float() * self.scale})
        return results

    def decode(self, latents: Tensor) -> Pixels:
        return to_pixels(self.render((latents / self.scale + self.shift)[None].to(self.vae.dtype)))

    def video(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensor:
        """The VAE's input for a request, [1, 3, T, H, W]."""
        return torch.cat([to_tensor(frames, self.vae.device, self.vae.dtype) for frames in pixels], dim=2)

    def posterior(self, videos: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of z, each [B, C, F, H, W], for `videos` [B, 3, T, H, W]."""
        found = self.vae.encode(videos).latent_dist
        return found.mean, found.std

    def render(self, z: Tensor) -> Tensor:
        return self.vae.decode(z).sample


def attend_to_past(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention of one head, in which a frame sees itself and those before it.

    Query, key and value are each [B, frames, tokens, C]. It goes a frame at a time, because a mask would grow with the
    square of the tokens.
    """
    tokens = query.shape[2]
    query, key, value = (each.flatten(1, 2)[:, None].contiguous() for each in (query, key, value))
    frames = [
        F.scaled_dot_product_attention(query[:, :, end - tokens : end], key[:, :, :end], value[:, :, :end])
        for end in range(tokens, query.shape[2] + 1, tokens)
    ]
    return torch.cat(frames, dim=1)


def to_tensor(pixels: Pixels, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Convert frames [T, H, W, 3] in 0…255 to [1, 3, T, H, W] in −1…1. Bytes travel to the device, not floats."""
    return torch.tensor(pixels).to(device).permute(3, 0, 1, 2)[None].contiguous().float().div_(127.5).sub_(1).to(dtype)


def to_pixels(video: Tensor) -> Pixels:
    """Convert a video [1, 3, T, H, W] in −1…1 to uint8 frames [T, H, W, 3]."""
    levels = video[0].to(torch.float32, copy=True).add_(1).mul_(127.5).round_().clamp_(0, 255).byte()
    return levels.permute(1, 2, 3, 0).contiguous().cpu().numpy()
