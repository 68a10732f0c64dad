"""What a model is asked for, in training or sampling, described without reading any pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.geometry import Fit, Size
from kinoloom.core.tasks import Kind
from kinoloom.data.index.clip import MASK, Caption, Stream

Pixels = NDArray[np.uint8]
"""RGB frames, [T, H, W, 3]."""

WHITE = Stream("", MASK, digest="white", frames=1)
"""The loss mask of a clip that has none, which is read from no file. Padding is black in it, as in any mask."""


class Effect(Protocol):
    """A hashable function of decoded frames, such as finding edges."""

    def __call__(self, pixels: Pixels) -> Pixels: ...

    def stored(self) -> str:
        """The effect and its values as they go into cache keys. This text never changes, however the class does."""


@dataclass(frozen=True)
class FrameSlice:
    """Frames of a stream at a size. Frame k is shown at `start + k / fps` seconds."""

    stream: Stream
    size: Size
    frames: Sequence[int] = range(1)
    fps: Fraction = Fraction(1)
    start: Fraction = Fraction(0)
    fit: Fit = "crop"
    effect: Effect | None = None
    mask: "FrameSlice | None" = None
    """A frame slice whose black pixels black out the same pixels of this one."""
    inset: Size | None = None
    """The picture's size within its padding, where it must match another stream's."""
    hold: bool = False
    """Whether the stream's last frame is repeated past its end."""
    flip: bool = False
    """Whether the picture is mirrored from left to right, before any padding or effect."""

    @property
    def picture(self) -> Size:
        """The size before any padding."""
        if self.fit != "pad":
            return self.size
        if self.inset:
            return self.inset
        sides = self.stream.width, self.stream.height
        scale = min(map(Fraction, self.size, sides))
        width, height = (max(int(side * scale + Fraction(1, 2)), 1) for side in sides)
        return width, height

    def of(self, stream: Stream) -> "FrameSlice":
        """The same frames of another stream, pixel for pixel."""
        return replace(self, stream=stream, inset=self.picture if self.fit == "pad" else None)

    def pick(self, *positions: int) -> "FrameSlice":
        """The frame slice of only the frames at some `positions` in this one."""
        frames = tuple(self.frames[position] for position in positions)
        return replace(self, frames=frames, mask=self.mask and self.mask.pick(*positions))

    def identity(self) -> list[Any]:
        """All that the pixels depend on, as it goes into cache keys. The stream's name and location are left out."""
        timing = len(self.frames) if self.stream.still else (self.start, self.fps, list(self.frames))
        fit = (self.fit, self.stream.categorical, self.fit == "pad" and (self.picture, self.stream.role == MASK))
        changes = self.effect and self.effect.stored(), self.mask and self.mask.identity()
        amendment = [self.stream.amendment] if self.stream.amendment else []
        return [self.stream.digest, timing, self.size, *fit, *changes, *amendment, *["flip"] * self.flip]

    def unamended(self) -> "FrameSlice":
        """The frame slice as the first release knew it, which gives the cache key that it had then."""
        return replace(self, stream=replace(self.stream, amendment=""), mask=self.mask and self.mask.unamended())


@dataclass(frozen=True)
class ConditionInput:
    """One input of a task: a frame, a reference image or an aligned video."""

    kind: Kind
    name: str
    """Such as `first_frame`, `source` or `depth`."""
    slices: tuple[FrameSlice, ...]
    """The input's frames, as one frame slice for each view."""
    at: int = 0
    """The latent frame where given frames begin, or a reference's place among the references."""
    weight: float = 1.0


@dataclass(frozen=True)
class VideoSpec:
    """A video to make: its shape, prompts and inputs."""

    task: str
    size: Size
    frames: int
    fps: Fraction
    captions: tuple[str, ...]
    """The prompt of each view."""
    conditions: tuple[ConditionInput, ...] = ()
    """The task's inputs. Dropout removes some, so a family must accept any subset of them."""
    view_ids: tuple[int, ...] = (0,)
    dropped: tuple[Kind, ...] = ()
    """The kinds of condition that dropout has removed."""
    pictures: tuple[Size, ...] = ()
    """Each view's size within its padding, where the model is to learn the padding too."""

    def of_kind(self, kind: Kind) -> tuple[ConditionInput, ...]:
        return tuple(condition for condition in self.conditions if condition.kind == kind)


@dataclass(frozen=True)
class Example:
    """A video spec with the target that the model should make of it."""

    clip: str
    spec: VideoSpec
    targets: tuple[FrameSlice, ...]
    """The target's frames, as one frame slice for each view."""
    masks: tuple[FrameSlice, ...] = ()
    """The loss mask of each view, white where the loss counts; or none, if it counts everywhere."""
    repeatable: bool = True
    """Whether the same draw can come again. One that cannot is not worth caching."""
    caption: Caption | None = None
    """The caption that was drawn, before any trigger, prefix or dropout."""
    part: int = 0
    """The number of the caption window or section that it was taken from."""
