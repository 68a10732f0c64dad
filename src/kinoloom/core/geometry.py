"""The sizes, lengths and frame rates that a model accepts."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Literal, TypeVar

from kinoloom.core.errors import InputError

if TYPE_CHECKING:
    from numpy import int64
    from numpy.typing import NDArray

Size = tuple[int, int]
"""Width and height in pixels."""
Box = tuple[int, int, int, int]
"""A rectangle of a picture as displayed: x, y, width and height in pixels."""
Region = tuple[Fraction, Fraction, Fraction, Fraction]
"""A rectangle of a picture of any size: its left, top, right and bottom as shares of the width and height."""

Length = TypeVar("Length", int, "NDArray[int64]")
Resampling = Literal["area", "area_lanczos", "bilinear", "bicubic", "lanczos"]
"""A filter for scaling. `area` enlarges by bicubic, and `area_lanczos` by Lanczos."""
Fit = Literal["crop", "stretch", "pad"]
"""How a picture takes a size of another shape."""


@dataclass(frozen=True)
class AudioGeometry:
    """How a family's sound maps to latents, which are [latent_channels, tokens]."""

    rate: int
    """The samples in a second of the sound that its codec encodes."""
    channels: int
    latent_channels: int
    tokens_per_second: int
    decoded_rate: int
    """The samples in a second of the sound that its codec decodes."""
    native: bool = False
    """Whether the model makes sound as it was released, and not only after a run that trained on some."""

    def accompanies(self, frames: int, *, asked: bool) -> bool:
        """Whether a generated video of so many frames gets sound. An image never does."""
        return frames > 1 and (asked or self.native)

    def tokens(self, frames: int, fps: Fraction | float) -> int:
        """The tokens in the sound of so many frames."""
        return max(round(frames / fps * self.tokens_per_second), 1)


@dataclass(frozen=True)
class Geometry:
    """How a family's pixels map to latents. The first frame is encoded alone, then `temporal` at a time."""

    spatial: int = 16
    """Pixels along a latent pixel's side."""
    temporal: int = 4
    patch: int = 1
    """Latent pixels along a token's side."""
    multiple: int = 16
    """Pixel sides are multiples of this."""
    stretch: int = 1
    """Sides are stretched up to a multiple of this before they are encoded."""
    fps: int = 24
    resolution: Size = (848, 480)
    frames: int = 49
    """The default window length, as `fps` and `resolution` are the default rate and size."""
    audio: AudioGeometry | None = None
    """None for a model that has no sound."""

    def latent_frames(self, frames: int) -> int:
        return (frames - 1) // self.temporal + 1

    def latent_index(self, frame: int) -> int:
        """The latent frame that holds a pixel frame."""
        return -(-frame // self.temporal)

    def round_frames(self, frames: Length) -> Length:
        """The longest valid length within `frames`."""
        return frames - (frames - 1) % self.temporal

    def covering_frames(self, frames: int) -> int:
        """The shortest valid length that holds `frames`."""
        return self.latent_index(frames - 1) * self.temporal + 1

    def latent_size(self, size: Size) -> Size:
        width, height = (-(-side // self.stretch) * self.stretch // self.spatial for side in size)
        return width, height

    def tokens(self, size: Size, frames: int) -> int:
        return self.latent_frames(frames) * math.prod(side // self.patch for side in self.latent_size(size))

    def check_frames(self, frames: int, item: str) -> None:
        shorter = self.round_frames(max(frames, 1))
        if shorter != frames:
            raise InputError(
                f"{item} asks for {frames} frames, but this model takes {self.temporal}n+1; "
                f"use {shorter} or {shorter + self.temporal}."
            )

    def check_size(self, size: Size, item: str) -> None:
        if any(side <= 0 or side % self.multiple for side in size):
            width, height = (max(round(side / self.multiple), 1) * self.multiple for side in size)
            raise InputError(
                f"{item} is {size[0]}×{size[1]}, but sides must be multiples of {self.multiple}; use {width}×{height}."
            )


def region_of(box: Box, size: Size) -> Region:
    (x, y, width, height), (across, down) = box, size
    return Fraction(x, across), Fraction(y, down), Fraction(x + width, across), Fraction(y + height, down)


def exact_rate(fps: float) -> Fraction:
    """A frame rate as an exact fraction, reading 29.97 and the like as NTSC's 30000/1001."""
    ntsc = Fraction(round(fps) * 1000, 1001)
    return ntsc if abs(fps - ntsc) < 0.005 < abs(fps - round(fps)) else Fraction(fps).limit_denominator(1001)
