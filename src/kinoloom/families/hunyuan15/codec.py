"""HunyuanVideo-1.5's VAE, run one latent frame at a time.

No layer looks ahead, so a layer that remembers its last frames gives what it would for the whole video. diffusers
holds every frame at full resolution at once, which takes 36 GB for 49 frames of 848×480.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLHunyuanVideo15
from diffusers.models.autoencoders.autoencoder_kl_hunyuanvideo15 import HunyuanVideo15CausalConv3d
from torch import Tensor, nn

from kinoloom.families.common.codec import VaeCodec, attend_to_past
from kinoloom.families.common.modules import load_vae
from kinoloom.families.hunyuan15.configs import Config, latent_scaling
from kinoloom.families.hunyuan15.names import VAE

Layer = Callable[[Tensor], Tensor]
"""A layer of the VAE, from one tensor [B, C, T, H, W] to another."""


class HunyuanCodec(VaeCodec):
    def __init__(
        self, weights: Path, config: Config, tile: int | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        vae = load_vae(AutoencoderKLHunyuanVideo15, config.values, weights, VAE, device, dtype)
        vae.encoder = _Encoder(vae.encoder, vae.temporal_compression_ratio)
        vae.decoder = _Decoder(vae.decoder)
        if tile:
            latent_tile = tile // vae.spatial_compression_ratio
            vae.enable_tiling(tile, tile, latent_tile, latent_tile)
        super().__init__(vae, *latent_scaling(config))


class _Encoder(nn.Module):
    def __init__(self, layers: Any, span: int) -> None:
        super().__init__()
        self.layers, self.span = layers, span

    def forward(self, video: Tensor) -> Tensor:
        layers = self.layers
        chunks = video.tensor_split(list(range(1, video.shape[2], self.span)), dim=2)
        x = _middle(layers.mid_block, _in_turn([layers.conv_in, *layers.down_blocks], chunks))
        shortcut = x.unflatten(1, (-1, layers.group_size)).mean(2)
        return layers.conv_out(layers.conv_act(layers.norm_out(x))) + shortcut


class _Decoder(nn.Module):
    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, z: Tensor) -> Tensor:
        layers = self.layers
        x = _middle(layers.mid_block, layers.conv_in(z) + z.repeat_interleave(layers.repeat, dim=1))
        return _in_turn([*layers.up_blocks, layers.norm_out, layers.conv_act, layers.conv_out], x.split(1, dim=2))


def _middle(block: Any, x: Tensor) -> Tensor:
    """The block at the lowest resolution, where each frame attends to all before it."""
    x = block.resnets[0](x)
    for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
        normed = attention.norm(x)
        tokens = (each(normed).flatten(3).movedim(1, 3) for each in (attention.to_q, attention.to_k, attention.to_v))
        x = resnet(attention.proj_out(attend_to_past(*tokens).movedim(3, 1).reshape(x.shape)) + x)
    return x


def _in_turn(layers: list[nn.Module], chunks: Iterable[Tensor]) -> Tensor:
    """Run `layers` over a video in chunks: its first frame, and then the rest."""
    chain = nn.Sequential(*layers)
    with _remembering(chain):
        return torch.cat([chain(chunk) for chunk in chunks], dim=2)


@contextmanager
def _remembering(chain: nn.Module) -> Iterator[None]:
    """A context in which each call of `chain` continues the video of the call before."""
    forwards = dict(_continuing(chain))
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def _continuing(module: nn.Module) -> Iterator[tuple[nn.Module, Layer]]:
    """The layers within `module` that look back in time, each with a forward that remembers."""
    if isinstance(module, HunyuanVideo15CausalConv3d):
        yield module, partial(_convolve, module, [])
    elif getattr(module, "add_temporal_downsample", False):
        yield module, partial(_resample, module.forward, 3, 0.5, [])
    elif getattr(module, "add_temporal_upsample", False):
        yield module, partial(_resample, module.forward, 2, 2, [])
    else:
        for child in module.children():
            yield from _continuing(child)


def _convolve(layer: Any, past: list[Tensor], x: Tensor) -> Tensor:
    """A causal convolution, padded with the frames that came before, or else with copies of the first."""
    *sides, reach, _ = layer.time_causal_padding
    x = torch.cat([past.pop() if past else x[:, :, :1].expand(-1, -1, reach, -1, -1), x], dim=2)
    past.append(x[:, :, -reach:].clone())
    x = F.pad(x, (*sides, 0, 0), mode=layer.pad_mode)
    return layer.conv(x)


def _resample(forward: Layer, reach: int, rate: float, past: list[Tensor], x: Tensor) -> Tensor:
    """Change the frame rate of a chunk.

    The layer treats its first frame apart, so `reach` earlier frames are put first, and their results dropped.
    """
    frames = max(int(x.shape[2] * rate), 1)
    x = torch.cat([past.pop(), x], dim=2) if past else x
    past.append(x[:, :, -reach:].clone())
    return forward(x)[:, :, -frames:]
