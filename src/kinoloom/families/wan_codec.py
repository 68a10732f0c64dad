"""Wan's VAE, which Cosmos shares. Only loading it imports torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kinoloom.data.scene import Pixels
from kinoloom.families.base import EncoderSpec, Job, Tensors
from kinoloom.families.names import Names, under
from kinoloom.families.parts import Parts

if TYPE_CHECKING:
    import torch

WAN_VAE = "AutoencoderKLWan"

_RESIDUAL = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}
_HALVES = ("encoder", "decoder")
_VAE_HALF = {"conv1": "conv_in", "middle.1": "mid_block.attentions.0", "head.0": "norm_out", "head.2": "conv_out"}


def wan_codec(parts: Parts, config: dict[str, Any]) -> EncoderSpec:
    weights, tile = parts.weights("vae"), parts.settings.vae_tile

    def load(device: "torch.device", dtype: "torch.dtype") -> WanCodec:
        from diffusers import AutoencoderKLWan

        from kinoloom.families.tensors import load_vae

        vae = load_vae(AutoencoderKLWan, config, weights, device, dtype, vae_names(config))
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


def vae_names(config: Mapping[str, Any]) -> Names:
    """Wan numbers residual and resampling layers in one run, so the table depends on the VAE's depth."""
    depth = config["num_res_blocks"]
    residual = {f"{half}.middle.{2 * k}": f"{half}.mid_block.resnets.{k}" for half in _HALVES for k in (0, 1)}
    others = {"conv1": "quant_conv", "conv2": "post_quant_conv"}
    if config.get("is_residual"):
        for half, way, last in (("encoder", "down", depth), ("decoder", "up", depth + 1)):
            native, level = f"{half}.{way}samples.#.{way}samples", f"{half}.{way}_blocks.#"
            residual[f"{native}.#"] = f"{level}.resnets.#"
            others[f"{native}.{last}"] = f"{level}.{way}sampler"
    else:
        residual["encoder.downsamples.#"] = others["encoder.downsamples.#"] = "encoder.down_blocks.#"
        for index in range(len(config["dim_mult"]) * (depth + 2)):
            level_index, place = divmod(index, depth + 2)
            table, module = (residual, f"resnets.{place}") if place <= depth else (others, "upsamplers.0")
            table[f"decoder.upsamples.{index}"] = f"decoder.up_blocks.{level_index}.{module}"
    tables = [
        *(under(f"{native}.", f"{ours}.", _RESIDUAL) for native, ours in residual.items()),
        *(under(f"{half}.", f"{half}.", _VAE_HALF) for half in _HALVES),
        under("", "", others),
    ]
    return Names({native: parts for table in tables for native, parts in table.items()})
