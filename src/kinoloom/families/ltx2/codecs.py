"""LTX-2's two codecs: the VAE of pictures, and the VAE of spectrograms with its vocoder."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLLTX2Audio, AutoencoderKLLTX2Video
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder, LTX2VocoderWithBWE
from numpy.typing import NDArray
from torch import Tensor

from kinoloom.families.base import EncodeRequest, Tensors
from kinoloom.families.common.codec import VaeCodec
from kinoloom.families.common.modules import blank
from kinoloom.families.ltx2.configs import Config
from kinoloom.families.ltx2.costs import SOUND_MARGIN, SOUND_PIECE
from kinoloom.families.ltx2.files import StoredPart
from kinoloom.families.ltx2.mel import log_mel
from kinoloom.io.tensors.quantized import values_on

_CLASSES: dict[str, Any] = {
    each.__name__: each for each in (AutoencoderKLLTX2Video, AutoencoderKLLTX2Audio, LTX2Vocoder, LTX2VocoderWithBWE)
}


def load_part(stored: StoredPart, config: Config, device: torch.device, dtype: torch.dtype) -> Any:
    """Load a part as the class of diffusers that its config names. Buffers, such as statistics, stay in float32."""
    module = blank(lambda: _CLASSES[config["_class_name"]].from_config(config))
    buffers = dict(module.named_buffers())
    values = {
        name: values_on(tensor, device, torch.float32 if name in buffers else dtype)
        for name, tensor in stored.matching(module.state_dict())
    }
    module.load_state_dict(values, assign=True)
    return module.to(device).eval()


class VideoCodec(VaeCodec):
    """The VAE of pictures. The model was trained on the posterior's mean, so its deviation is given as 0."""

    def __init__(self, vae: Any, tile: int | None) -> None:
        if tile:
            latent = vae.spatial_compression_ratio
            stride = tile - max(tile // 4 // latent, 1) * latent
            vae.enable_tiling(tile, tile, None, stride, stride)
        mean, std = (each.view(-1, 1, 1, 1) for each in (vae.latents_mean, vae.latents_std))
        super().__init__(vae, mean, vae.config.scaling_factor / std)

    def posterior(self, videos: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.vae.encode(videos).latent_dist.mean
        return mean, mean.new_zeros(len(mean), 1, 1, 1, 1)

    def render(self, z: Tensor) -> Tensor:
        return self.vae.decode(z, z.new_zeros(1) if self.vae.config.timestep_conditioning else None).sample


class SoundCodec:
    """The VAE of sound. A token is one time step of its latent picture: each channel's bands, one after another."""

    def __init__(self, vae: Any, load_vocoder: Callable[[], Any]) -> None:
        self.vae, self._load_vocoder = vae, load_vocoder

    @cached_property
    def vocoder(self) -> Any:
        """The vocoder, which only decoding needs."""
        return self._load_vocoder()

    def __call__(self, request: EncodeRequest, sounds: list[NDArray[np.float32]]) -> Tensors:
        vae, config = self.vae, self.vae.config
        waveform = torch.tensor(sounds[0], device=vae.device)
        mel = log_mel(waveform, config.sample_rate, config.mel_hop_length, config.mel_bins)
        tokens = vae.encode(mel[None].to(vae.dtype)).latent_dist.mean[0].transpose(0, 1).flatten(1)
        return {"mean": ((tokens.float() - vae.latents_mean) / vae.latents_std).T}

    def decode(self, latents: Tensor) -> NDArray[np.float32]:
        """Sound is decoded in pieces that overlap, as the vocoder would take gigabytes for each minute of it."""
        pieces, config = [], self.vae.config
        mel_frames = self.vae.temporal_compression_ratio
        per_token = mel_frames * config.mel_hop_length * self.vocoder.config.output_sampling_rate // config.sample_rate
        for start in range(0, max(latents.shape[1] - SOUND_MARGIN, 1), SOUND_PIECE):
            before, end = min(start, SOUND_MARGIN), start + SOUND_PIECE + SOUND_MARGIN
            samples = self._samples(latents[:, start - before : end])[:, before * per_token :]
            pieces.append(samples[:, : SOUND_PIECE * per_token] if end < latents.shape[1] else samples)
        return np.concatenate(pieces, axis=1)

    def _samples(self, latents: Tensor) -> NDArray[np.float32]:
        vae = self.vae
        tokens = latents.T * vae.latents_std + vae.latents_mean
        picture = tokens.unflatten(1, (vae.config.latent_channels, -1)).transpose(0, 1)
        mel = vae.decode(picture[None].to(vae.dtype)).sample
        return self.vocoder(mel.to(self.vocoder.dtype))[0].float().cpu().numpy()
