"""`Format`: one way of keeping data, such as a folder, a manifest or tar shards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry, Size
from kinoloom.data.formats.remote import reachable
from kinoloom.data.formats.sound_files import with_sound_files, without_sound_files
from kinoloom.data.index.clip import Clip, Stream
from kinoloom.data.index.remarks import not_unicode
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.index.streams import open_stream, stream_label
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings
from kinoloom.data.specs import FrameSlice, Pixels
from kinoloom.io.media import Fit, read_frames
from kinoloom.io.media.timeline import Timeline
from kinoloom.io.storage.redaction import split_secrets
from kinoloom.io.text import decoding

Part = tuple[DataSettings, Index]
"""One data set of a source: its index, and the settings to train on it with."""


@dataclass(frozen=True)
class Latents:
    """Latents that a source has already encoded: [C, F, H, W], scaled as the network takes them."""

    values: NDArray[np.float32]
    item: str
    """What messages call them."""

    def checked(self, channels: int) -> NDArray[np.float32]:
        """The values, if they have the model's channels. A scan cannot check this, as it knows no model."""
        if len(self.values) != channels:
            raise InputError(f"{self.item} has {len(self.values)} channels, not this model's {channels}; use its VAE.")
        return self.values


class Format(ABC):
    """A format recognises a source, declares the keys that it reads, indexes its clips and reads their streams.

    Most formats only name media files, and subclass `FileFormat`. A format is made with no arguments and has no state.
    """

    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()
    """The `[[data]]` keys, besides `source`, that decide which clips it lists. Each set of values has its own index."""
    order: ClassVar[int] = 0
    """Formats are asked about a source from the lowest `order` up. Those that come with Kinoloom have 10 to 60."""
    sets_shapes: ClassVar[bool] = False
    """Whether `index` sets sizes and window lengths, so that `kinoloom init` should choose none."""
    is_config: ClassVar[bool] = False
    """Whether a source is another trainer's config. It is never taken for a recipe, and `scan` counts its windows."""
    runs_code: ClassVar[bool] = False
    """Whether indexing runs the user's code, which is done only for a recipe that the user names."""
    scheme: ClassVar[str] = ""
    """How the locations of its streams begin, such as `dataset://`, if it reads them by the last four methods."""

    @abstractmethod
    def recognises(self, settings: DataSettings) -> bool:
        """Whether `settings.source` is in this format. It is any URL or path, and may not exist."""

    @abstractmethod
    def index(self, settings: DataSettings, scanner: Scanner, geometry: Geometry) -> list[Part]:
        """Scan a source, on every rank. Most sources are one part; one that lists data sets has a part for each."""

    def implied_keys(self, source: str) -> dict[str, Any]:
        """The `[[data]]` keys that a source's layout implies, for `kinoloom init` and for a scan with no recipe.

        Every format is asked, as it may take these keys to recognise the source.
        """
        return {}

    def has_pixels(self, stream: Stream) -> bool:
        """Whether `read_pixels` can read a stream. If not, its latents are decoded where pixels are needed."""
        return True

    def read_pixels(self, frame_slice: FrameSlice, frames: Sequence[int], size: Size, fit: Fit) -> Pixels:
        """Some frames of a frame slice, [T, H, W, 3]. Frame k is shown at `start + k / fps` seconds."""
        stream = frame_slice.stream
        return read_frames(
            open_stream(stream),
            fps=frame_slice.fps,
            indices=frames,
            size=size,
            start_seconds=frame_slice.start,
            fit=fit,
            resampling=frame_slice.resampling,
            nearest=stream.categorical,
            hold=frame_slice.hold,
            region=frame_slice.region,
            end_seconds=frame_slice.end,
            name=stream_label(stream),
        )

    def has_latents(self, stream: Stream) -> bool:
        """Whether the source holds a stream's latents, which then take the place of encoding it."""
        return False

    def read_latents(self, stream: Stream) -> Latents:
        """The latents of a whole stream. It is called only if `has_latents`."""
        raise NotImplementedError


class FileFormat(Format):
    """A format whose streams are video and image files, by path or URL. The scanner measures and hashes them."""

    @abstractmethod
    def clips(self, settings: DataSettings) -> Iterable[Clip]:
        """Every clip of the source, each with an id of its own, in an order that is the same each time.

        An entry that cannot be used is listed too, as a `rejection`. A source that cannot be read raises `InputError`.
        """

    def identity(self, settings: DataSettings) -> list[Any]:
        """The values that name the index file, besides the source. If their form changes, all is scanned again."""
        return [getattr(settings, key) for key in self.keys]

    def fingerprint(self, settings: DataSettings) -> str | None:
        """A hash of the source, if `clips` depends only on it and on `watched` paths. It then runs only on a change."""
        return None

    def index(self, settings: DataSettings, scanner: Scanner, geometry: Geometry) -> list[Part]:
        identity = split_secrets(settings.source)[0], *self.identity(settings)
        fingerprint = scanner.ranks.on_rank0(lambda: self.fingerprint(settings))
        return [(settings, index_files(lambda: self.clips(settings), settings, scanner, identity, fingerprint))]


def index_files(
    clips: Callable[[], Iterable[Clip]],
    settings: DataSettings,
    scanner: Scanner,
    identity: Sequence[Any],
    fingerprint: str | None = None,
) -> Index:
    """List some clips, with their text read in the source's `encoding`, and index them under `identity`."""

    def listed() -> Iterator[Clip]:
        with decoding(settings.encoding) as texts:
            paired = map(without_sound_files, clips()) if scanner.listens == "never" else with_sound_files(clips())
            found = list(reachable(paired, settings))
        yield from (*found, *not_unicode(texts))

    return scanner.index(scanner.path(*identity, *filter(None, [settings.encoding])), listed(), fingerprint)


def shown_frames(frame_slice: FrameSlice, frames: Sequence[int]) -> list[int]:
    """The stream's own number for each of some frames of a frame slice, if the stream has a steady rate."""
    stream = frame_slice.stream
    return Timeline.steady(stream.frames, stream.fps).resample(frame_slice.start, frame_slice.fps, frames)
