"""What a model is asked for, in training or sampling, described without reading any pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.geometry import Fit, Region, Resampling, Size
from kinoloom.core.tasks import AUDIO, TASKS, VIDEO, Kind
from kinoloom.data.index.clip import MASK, Caption, Clip, Stream
from kinoloom.io.media.samples import SAMPLES_VERSION
from kinoloom.io.media.timeline import END_ROUNDING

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
    resampling: Resampling = "area"
    region: Region | None = None
    """The part of the stream's picture that is fitted to the size, if not all of it."""
    end: Fraction | None = None
    """Where its clip ends. A frame from there on is of the next shot, and is not taken even if it is the nearest."""

    @property
    def picture(self) -> Size:
        """The size before any padding."""
        if self.fit != "pad":
            return self.size
        if self.inset:
            return self.inset
        left, top, right, bottom = self.region or (0, 0, 1, 1)
        sides = self.stream.width * (right - left), self.stream.height * (bottom - top)
        scale = min(map(Fraction, self.size, sides))
        width, height = (max(int(side * scale + Fraction(1, 2)), 1) for side in sides)
        return width, height

    def of(self, stream: Stream) -> "FrameSlice":
        """The same frames of another stream, pixel for pixel."""
        return replace(self, stream=stream, inset=self.picture if self.fit == "pad" else None)

    def fitted_alike(self, stream: Stream) -> "FrameSlice":
        """The first frame of a stream with its own shape and clock, brought to this size in the same way.

        One with exactly the size of this stream is taken for one of its frames, and is cropped as they are.
        """
        region = self.region if (stream.width, stream.height) == (self.stream.width, self.stream.height) else None
        return FrameSlice(stream, self.size, fit=self.fit, flip=self.flip, resampling=self.resampling, region=region)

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
        options = [*["flip"] * self.flip, *[self.resampling] * (self.resampling != "area")]
        bounds = [*[("region", self.region)] * bool(self.region), *[("end", self.end)] * self._reaches_end]
        return [self.stream.digest, timing, self.size, *fit, *changes, *amendment, *options, *bounds]

    @property
    def _reaches_end(self) -> bool:
        """Whether the frame nearest to the last one's time may lie past `end`. If not, `end` changes no pixel."""
        if self.end is None or self.stream.still:
            return False
        slack = min(self.stream.gap or 1, 1 / self.fps) / 2
        return self.start + self.frames[-1] / self.fps + slack > self.end - END_ROUNDING

    def unamended(self) -> "FrameSlice":
        """The frame slice as the first release knew it, which gives the cache key that it had then."""
        return replace(self, stream=replace(self.stream, amendment=""), mask=self.mask and self.mask.unamended())


@dataclass(frozen=True)
class SoundSlice:
    """The sound of a stream for `seconds` from `start`, on the clock of its frames."""

    stream: Stream
    start: Fraction
    seconds: Fraction
    rate: int | None = None
    """Samples a second. None, here and in `channels`, is the track's own."""
    channels: int | None = None
    flip: bool = False
    """Whether stereo's left and right change places, as they do in a mirrored picture."""

    @classmethod
    def during(cls, frame_slice: FrameSlice, stream: Stream) -> "SoundSlice":
        """A stream's sound from when the slice's first frame appears until its last one ends."""
        first, last, fps = frame_slice.frames[0], frame_slice.frames[-1], frame_slice.fps
        return cls(stream, frame_slice.start + first / fps, (last + 1 - first) / fps, flip=frame_slice.flip)

    @classmethod
    def of_clip(cls, clip: Clip, frame_slice: FrameSlice) -> "SoundSlice | None":
        """A clip's sound during some of its frames, or None if no track covers any of their time."""
        return cls.if_heard(frame_slice, clip.sound) if clip.sound else None

    @classmethod
    def if_heard(cls, frame_slice: FrameSlice, stream: Stream) -> "SoundSlice | None":
        """`during`, or None unless the stream has a track that covers some of that time."""
        sound = cls.during(frame_slice, stream)
        return sound if stream.track and stream.track.channels and sound.heard[0] < sound.heard[1] else None

    def at(self, rate: int, channels: int) -> "SoundSlice":
        """The same sound as a codec takes it. It decodes to `round(seconds * rate)` samples."""
        return replace(self, rate=rate, channels=channels, flip=self.flip and channels == 2)

    @property
    def heard(self) -> tuple[float, float]:
        """From when to when the track covers the slice, in seconds from its start. The rest is unknown."""
        start, seconds = float(self.start), float(self.seconds)
        if (track := self.stream.track) is None:
            return 0.0, seconds
        return min(max(track.start - start, 0.0), seconds), min(max(track.end - start, 0.0), seconds)

    def identity(self) -> list[Any]:
        """All that the samples depend on, as it goes into cache keys."""
        return [
            "sound",
            SAMPLES_VERSION,
            self.stream.digest,
            self.start,
            self.seconds,
            self.rate,
            self.channels,
            self.flip,
        ]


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
    audio: bool = False
    """Whether sound goes with the picture."""
    given_video: tuple[FrameSlice, ...] = ()
    """Each view's frames, where the task is to make their sound."""
    given_sound: SoundSlice | None = None
    """The sound, where the task is to make its picture."""
    opening_sound: SoundSlice | None = None
    """The sound of the video that is extended, with which a sample's own opens. Training has none."""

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
    sound: SoundSlice | None = None
    """The sound of the target's frames. With None, as for a clip that has no track, there is no audio loss."""

    def with_targets(self, targets: tuple[FrameSlice, ...]) -> "Example":
        """The example with these frames as its target. Its sound, and what its task gives whole, follow them."""
        sound, given = self.sound and SoundSlice.during(targets[0], self.sound.stream), TASKS[self.spec.task].given
        spec = replace(self.spec, given_video=targets * (given == VIDEO), given_sound=sound if given == AUDIO else None)
        return replace(self, spec=spec, targets=targets, sound=sound)
