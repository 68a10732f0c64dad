"""`Clip`, `Stream` and `Caption`: what every source format is read into."""

from dataclasses import dataclass, replace
from fractions import Fraction

from kinoloom.core.geometry import Box, Region, Size, region_of
from kinoloom.core.sound import Track

TARGET = "target"
MASK = "mask"
CONTROL = "control"
AUDIO = "audio"
"""The role of a file whose sound takes the place of the target's own."""
EMBEDDING = "embedding"
"""The role of stored text embeddings. Like `RLE`, it is not media and is never probed."""
RLE = "rle"
"""The role of a target's objects, as run-length coded masks."""


@dataclass(frozen=True)
class Stream:
    """One file, or byte range of a file, that belongs to a clip. A source gives its place and a scan adds the rest."""

    location: str
    role: str = TARGET
    """`target`, `mask`, or the role of a task's condition, such as `source`, `reference` or `control`."""
    name: str = ""
    """Tells streams of one role apart, such as the control `depth`."""
    view: str = ""
    """The camera, in a clip that has several."""
    at_seconds: float | None = None
    """When a key frame is shown."""
    offset: int = 0
    length: int | None = None
    """With `offset`, the byte range. None is the whole file."""

    stamp: str = ""
    """The file's size and times, or its ETag, at the scan. A change in it is noticed on reading."""
    digest: str = ""
    """A hash of the content, which goes into cache keys."""
    checksum: str = ""
    """A hash of a remote shard member's bytes, if the scan learnt it. Such a member's `digest` comes from an ETag."""
    width: int = 0
    height: int = 0
    frames: int = 0
    fps: Fraction = Fraction(0)
    duration: Fraction = Fraction(0)
    gap: float = 0.0
    """The longest time from one frame to the next, in seconds."""
    amendment: str = ""
    """What the first release read wrongly in it, in the names of `io.media.amendments`. It goes into cache keys."""
    fault: str = ""
    """Why it cannot be read. A clip still serves the tasks that do not need it."""
    track: Track | None = None
    """Its sound, or None if the scan did not listen to it."""

    @property
    def still(self) -> bool:
        return self.frames == 1

    @property
    def categorical(self) -> bool:
        """Whether its colours are class labels, which scaling must not blend."""
        return self.role == CONTROL and self.name == "seg"


@dataclass(frozen=True)
class Caption:
    """One text that describes a clip, or a window or view of it."""

    text: str
    weight: float = 1.0
    """Its chance of being drawn, against the clip's other captions."""
    style: str = ""
    view: str = ""
    """The camera that it describes, or all of them."""
    start_frame: int | None = None
    end_frame: int | None = None
    """The source frames that it describes, the end excluded, or the whole clip. In a rig, the first view's."""

    @property
    def window(self) -> tuple[int, int] | None:
        return None if self.start_frame is None or self.end_frame is None else (self.start_frame, self.end_frame)


@dataclass(frozen=True)
class Clip:
    """A target with its captions and conditions, or a rejection. An image is a clip of one frame."""

    id: str
    streams: tuple[Stream, ...] = ()
    captions: tuple[Caption, ...] = ()
    start: Fraction = Fraction(0)
    end: Fraction | None = None
    """With `start`, the seconds of the streams to use."""
    fault: str = ""
    """A few words that clips rejected for the same cause share. Empty for a usable clip."""
    reason: str = ""
    """The rejection in full, with its remedy."""
    crop: Box | None = None
    """The part of the target's picture to use. Streams that line up with the target lose the same share."""
    group: str = ""
    """Clips that share this are held out together. Without one, the clips of one file are."""
    scores: tuple[tuple[str, float], ...] = ()
    """Named measures that a recipe may filter on."""

    def __post_init__(self) -> None:
        """Make the times exact, as a format may give a float such as 2.1, or None for no start."""
        if type(self.start) is not Fraction:
            object.__setattr__(self, "start", Fraction(str(self.start or 0)))
        if self.end is not None and type(self.end) is not Fraction:
            object.__setattr__(self, "end", Fraction(str(self.end)))

    def having(self, role: str) -> tuple[Stream, ...]:
        """The streams of a role."""
        return tuple(stream for stream in self.streams if stream.role == role)

    def seen_from(self, view: str) -> "Clip":
        """The clip with one camera's streams, and those that belong to none. With no camera named, all of it."""
        return replace(self, streams=tuple(each for each in self.streams if not view or each.view in ("", view)))

    @property
    def target(self) -> Stream:
        return self.having(TARGET)[0]

    @property
    def sound(self) -> Stream | None:
        """The stream that gives the clip's sound: its sound file, or else the first view that has a track."""
        own = (each for each in self.having(TARGET) if each.track and (each.track.channels or each.track.fault))
        return None if self.target.still else next(iter((*self.having(AUDIO), *own)), None)

    @property
    def size(self) -> Size:
        """The target's size after any crop."""
        return self.crop[2:] if self.crop else (self.target.width, self.target.height)

    @property
    def region(self) -> Region | None:
        """The crop, for a stream of any size."""
        return self.crop and region_of(self.crop, (self.target.width, self.target.height))

    @property
    def shortest_view(self) -> Stream:
        return min(self.having(TARGET), key=lambda stream: stream.duration)

    @property
    def duration(self) -> Fraction:
        """Seconds that every view of the target covers."""
        shortest = self.shortest_view.duration
        return max(min(shortest, shortest if self.end is None else self.end) - self.start, Fraction(0))


@dataclass(frozen=True)
class ClipInFrames(Clip):
    """A clip as it is listed when its `start` and `end` count frames, which only a scan can turn into seconds."""

    def in_seconds(self) -> Clip:
        rate = self.target.fps
        return replace(Clip(**vars(self)), start=self.start / rate, end=self.end and self.end / rate)


def rejection(name: str, location: str, fault: str, reason: str) -> Clip:
    """The index entry of something that cannot be used. `fault` is a few words, and `reason` a full message."""
    return Clip(name, (Stream(location),), fault=fault, reason=reason)
