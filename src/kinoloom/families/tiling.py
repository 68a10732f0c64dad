"""The memory that a VAE takes, and so the tile and the precision that it runs with. Nothing here loads torch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from kinoloom.core.geometry import Size
from kinoloom.core.machine import Machine

if TYPE_CHECKING:
    import torch

    from kinoloom.families.base import Family

Precision = Literal["float32", "bfloat16", "float16"]

_TILE_STEP, _SMALLEST_TILE = 64, 128
_USUAL_TILE = 256
"""The tile that diffusers uses by default. Smaller tiles see too little of the picture, and are a last resort."""
_DEVICE_SHARE = 0.5
"""The share of the device's memory that the VAE may take.

It decodes validation videos beside the network and its optimizer.
"""
_LAST_RESORT_SHARE = 0.75
_WORKSPACE = 1.15
"""A factor for the copies that convolution kernels make of their operands, which no trace shows."""
_VIDEO_COPIES = 3
"""The copies of the whole video that exist while it is converted, or joined from its tiles."""


@dataclass(frozen=True)
class CodecCost:
    """What a VAE holds in memory. The default is for a codec too small to count.

    `encoding` and `decoding` are the values held at the peak for each pixel of a tile: for one frame, and for `span`
    frames. A longer video is worked through in parts, and takes no more.
    """

    parameters: int = 0
    encoding: tuple[float, float] = (0, 0)
    decoding: tuple[float, float] = (0, 0)
    span: int = 5
    kernels: tuple[float, float] = (0, 0)
    """Parameters of the encoder's largest convolution and the decoder's, where a copy may outweigh a small tile."""
    encoding_tiles: int = 1
    """The side of the encoder's tile, as a multiple of `model.vae_tile`."""
    dtype: Precision = "float32"
    """The precision that the model's authors run the VAE in."""
    flops: tuple[float, float] = (0, 0)
    """The FLOPs of encoding a pixel of the first frame, and of each later one, without attention."""

    def widened(self, ratio: float) -> "CodecCost":
        """The cost of the same architecture with `ratio` times the channels."""
        return replace(
            self,
            parameters=round(self.parameters * ratio**2),
            encoding=(self.encoding[0] * ratio, self.encoding[1] * ratio),
            decoding=(self.decoding[0] * ratio, self.decoding[1] * ratio),
            flops=(self.flops[0] * ratio**2, self.flops[1] * ratio**2),
            kernels=(self.kernels[0] * ratio**2, self.kernels[1] * ratio**2),
        )


def owner_dtype(family: "Family", machine: Machine | None = None) -> Precision:
    """The precision in which the model's authors run its VAE. On a `machine` without a GPU it is float32."""
    return "float32" if machine and not machine.gpu_bytes else family.codec_cost().dtype


def codec_bytes(
    family: "Family", size: Size, frames: int, tile: int | None, dtype: "torch.dtype | str", decode: bool
) -> int:
    """The VAE's peak memory, with its weights, as it encodes or decodes one video. A `tile` of 0 or None is none."""
    cost = family.codec_cost()
    width, height = (side * family.geometry.spatial for side in family.geometry.latent_size(size))
    side = (tile or max(width, height)) * (1 if decode else cost.encoding_tiles)
    still, moving = cost.decoding if decode else cost.encoding
    per_pixel = still + (moving - still) * min((frames - 1) / (cost.span - 1), 1)
    activations = _WORKSPACE * per_pixel * min(width, side) * min(height, side)
    activations = max(activations, cost.kernels[decode] + activations / 2)  # the widest layers see the fewest pixels
    videos = _VIDEO_COPIES * 3 * frames * width * height
    return round((cost.parameters + activations + videos) * (4 if str(dtype).endswith("float32") else 2))


def choose_tile(
    family: "Family", shapes: Iterable[tuple[Size, int]], machine: Machine, dtype: "torch.dtype | str | None" = None
) -> int:
    """The largest tile with which every (size, frames) of `shapes` is encoded and decoded in half of the device.

    It is 0 where no tile is needed. It is below 256 only where 256 would crowd the device, and then 128 at the least.
    `dtype` is by default that of the model's authors.
    """
    shapes, precision = set(shapes), dtype or owner_dtype(family, machine)

    def fits(tile: int, share: float) -> bool:
        needs = (codec_bytes(family, *shape, tile, precision, decode) for shape in shapes for decode in (False, True))
        return max(needs, default=0) <= share * machine.device_bytes

    if fits(0, _DEVICE_SHARE) or not family.codec_cost().parameters:
        return 0
    longest = max(max(size) for size, _ in shapes)
    for tile in reversed(range(_SMALLEST_TILE, max(longest, _USUAL_TILE + 1), _TILE_STEP)):
        if fits(tile, _DEVICE_SHARE if tile > _USUAL_TILE else _LAST_RESORT_SHARE):
            return tile if tile < longest else 0
    return _SMALLEST_TILE
