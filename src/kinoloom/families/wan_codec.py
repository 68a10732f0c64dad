"""Wan's VAE, which Cosmos shares. Only loading it imports torch."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kinoloom.data.scene import Pixels
from kinoloom.families.base import EncoderSpec, Job, Tensors
from kinoloom.families.hub import read_tensors
from kinoloom.families.names import Named

if TYPE_CHECKING:
    import torch

Reader = Callable[[Path], Iterable[Named]]


def wan_codec(
    weights: Path, config: dict[str, Any], tile: int | None = None, read: Reader = read_tensors
) -> EncoderSpec:
    """`config` is in diffusers' keys, and `read` gives the tensors under diffusers' names."""

    def load(device: "torch.device", dtype: "torch.dtype") -> WanCodec:
        from accelerate import init_empty_weights
        from diffusers import AutoencoderKLWan

        from kinoloom.families.tensors import fill, matched

        with init_empty_weights(include_buffers=False):
            vae: Any = AutoencoderKLWan.from_config(config)
        fill(vae, matched(vae, read(weights), weights), device, dtype)
        if tile:
            vae.enable_tiling(tile, tile, tile * 3 // 4, tile * 3 // 4)
        return WanCodec(vae)

    return EncoderSpec(load, (weights,), {"tile": tile, "config": config})


class WanCodec:
    """Latents are (z − mean) / std, with each channel's own statistics.

    A job's option `place` lists where in a video each frame of its cuts goes, and `frames` is that video's length.
    Its other frames are mid-grey, which is how Wan is given a first and a last frame.
    """

    def __init__(self, vae: Any) -> None:
        import torch

        self.vae = vae
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)
        self.mean, self.std = statistics[..., None, None, None]

    def __call__(self, job: Job, pixels: list[Pixels]) -> Tensors:
        import torch

        from kinoloom.families.pixels import to_tensor

        video = torch.cat([to_tensor(frames, self.vae.device, self.vae.dtype) for frames in pixels], dim=2)
        if "place" in job.options:
            given, video = video, video.new_zeros(1, 3, job.options["frames"], *video.shape[3:])
            video[:, :, job.options["place"]] = given
        posterior = self.vae.encode(video).latent_dist
        return {"mean": (posterior.mean[0].float() - self.mean) / self.std, "std": posterior.std[0].float() / self.std}

    def decode(self, latents: "torch.Tensor") -> Pixels:
        from kinoloom.families.pixels import to_pixels

        return to_pixels(self.vae.decode((latents * self.std + self.mean)[None].to(self.vae.dtype)).sample)
