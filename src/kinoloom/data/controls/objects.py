"""Reading a clip's objects, each a COCO run-length code of its flattened [T, H, W] mask, without expanding them."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.data.scene import Cut, Pixels
from kinoloom.errors import UnusableError
from kinoloom.media.limits import MAX_PIXELS
from kinoloom.media.timeline import Timeline
from kinoloom.rng import Ints
from kinoloom.storage import pickles

MOST_OBJECTS = 100
_MOST_DIGITS = 12  # of five bits each, in one count


@dataclass(frozen=True)
class Volume:
    """One object's mask."""

    shape: tuple[int, int, int]
    ends: Ints
    """Where each run ends. Runs alternate, and the first is outside the object."""

    @classmethod
    def parse(cls, coded: dict[str, Any]) -> "Volume":
        frames, height, width = map(int, coded["mask_shape"])
        counts, size = coded["data"]["counts"], coded["data"].get("size", (1,))
        runs = run_lengths(counts) if isinstance(counts, str | bytes) else np.array(counts, np.int64, ndmin=1)
        if min(frames, height, width) < 1 or height * width > MAX_PIXELS or math.prod(size) != max(size):
            raise ValueError("its size is not that of a flattened [T, H, W] mask")
        if runs.ndim != 1 or (runs < 0).any() or sum(runs.tolist()) != frames * height * width:
            raise ValueError("its runs do not add up to mask_shape")
        return cls((frames, height, width), np.cumsum(runs))

    @property
    def area(self) -> int:
        return int(np.diff(self.ends, prepend=0)[1::2].sum())

    def paint(self, canvas: NDArray[np.uint8], frame: int, label: int) -> None:
        """Write `label` where the object is in one frame. `canvas` is that frame, flattened."""
        start = frame * len(canvas)
        first = int(np.searchsorted(self.ends, start, side="right"))
        last = int(np.searchsorted(self.ends, start + len(canvas), side="left"))
        first, last = first | 1, (last - 1) | 1  # from the first run inside the object to the last
        if first <= last:
            bounds = np.clip(self.ends[first - 1 : last + 1] - start, 0, len(canvas))
            inside = np.repeat(np.arange(len(bounds) - 1) % 2 == 0, np.diff(bounds))
            canvas[bounds[0] : bounds[-1]][inside] = label


def run_lengths(text: str | bytes) -> Ints:
    """The counts in COCO's compressed string.

    Each is signed, in characters of five bits from the lowest, with a sixth that says more follow. From the fourth on,
    a count is stored as its difference from the one two before.
    """
    digits = np.frombuffer(text.encode("ascii") if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    if not len(digits) or digits.min() < 0 or digits.max() > 63 or digits[-1] & 32:
        raise ValueError("its counts are not a run-length code")
    lasts = np.flatnonzero(digits & 32 == 0)
    lengths = np.diff(lasts, prepend=-1)
    if lengths.max() > _MOST_DIGITS:
        raise ValueError("a count is too large")
    firsts = lasts - lengths + 1
    counts = np.add.reduceat((digits & 31) << 5 * (np.arange(len(digits)) - firsts.repeat(lengths)), firsts)
    counts -= (digits[lasts] >> 4 & 1) << 5 * lengths
    counts[1::2], counts[2::2] = np.cumsum(counts[1::2]), np.cumsum(counts[2::2])
    return counts


def read_labels(data: bytes, cut: Cut, frames: list[int]) -> Pixels:
    """Frames whose pixels number the object seen there, from 1 for the largest. Smaller objects lie on top."""
    stream, (width, height) = cut.stream, cut.picture
    volumes = sorted(_volumes(data, stream.location), key=lambda volume: -volume.area)[:MOST_OBJECTS]
    labels = np.zeros((len(frames), height, width, 1), np.uint8)
    if volumes:
        count, rows, columns = volumes[0].shape
        timeline = Timeline.steady(stream.frames, stream.fps)
        numbers = [0] * len(frames) if stream.still else timeline.resample(cut.start, cut.fps, frames)
        if numbers[-1] >= count or any(volume.shape != volumes[0].shape for volume in volumes):
            raise UnusableError(
                "misshapen objects",
                f"The objects in {stream.location} differ in shape, or end before frame {numbers[-1]} of their video; "
                "segment the whole video again.",
            )
        kept_width, kept_height = stream.width, stream.height
        if cut.fit == "crop":
            kept_width = min(stream.width, max(round(stream.height * width / height), 1))
            kept_height = min(stream.height, max(round(stream.width * height / width), 1))
        down = _nearest(height, kept_height, stream.height, rows)
        across = _nearest(width, kept_width, stream.width, columns)
        for output, number in zip(labels, numbers, strict=True):
            canvas = np.zeros(rows * columns, np.uint8)
            for label, volume in enumerate(volumes, start=1):
                volume.paint(canvas, number, label)
            output[..., 0] = canvas.reshape(rows, columns)[down][:, across]
    return np.broadcast_to(labels, (len(frames), height, width, 3))


def _nearest(outputs: int, kept: int, side: int, stored: int) -> Ints:
    """The stored pixel under each output's centre, where the outputs cover the middle `kept` of the video's `side`."""
    centres = (side - kept) // 2 + (np.arange(outputs) + 0.5) * kept / outputs
    return (centres * stored / side).astype(np.int64)


def _volumes(data: bytes, item: str) -> list[Volume]:
    try:
        objects = json.loads(data) if data.lstrip()[:1] in (b"[", b"{") else pickles.load(data, item)
        listed = objects.values() if isinstance(objects, dict) else objects
        return [Volume.parse(each["segmentation_mask_rle"]) for each in listed]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise UnusableError(
            "unreadable objects",
            f"{item} is not a list of objects with a sound segmentation_mask_rle ({error}); write it again.",
        ) from error
