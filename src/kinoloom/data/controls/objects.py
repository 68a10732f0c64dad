"""Reading a clip's objects, each a COCO run-length code of its flattened [T, H, W] mask, without expanding them."""

import json
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.errors import UnusableError
from kinoloom.core.rng import Ints
from kinoloom.data.specs import FrameSlice, Pixels
from kinoloom.io import pickles
from kinoloom.io.media.timeline import Timeline

MOST_OBJECTS = 100
_LONGEST_SIDE = 1 << 20
_MOST_COUNTS_PER_BYTE = 8  # a pickle can repeat one code at no cost
_MOST_DIGITS = 12  # of five bits each, in one count


@dataclass(frozen=True)
class Volume:
    """One object's mask."""

    shape: tuple[int, int, int]
    ends: Ints
    """Where each run ends. Runs alternate, and the first is outside the object."""

    @classmethod
    def parse(cls, coded: dict[str, Any]) -> "Volume":
        frames, height, width = map(operator.index, coded["mask_shape"])
        counts, size = coded["data"]["counts"], coded["data"].get("size", (1,))
        if isinstance(counts, str | bytes):
            runs = run_lengths(counts)
        elif any(isinstance(count, bool) for count in counts):
            raise ValueError("its counts are not numbers")
        else:
            runs = np.array([*map(operator.index, counts)], np.int64)
        if (
            not all(0 < side <= _LONGEST_SIDE for side in (frames, height, width))
            or sum(each != 1 for each in size) > 1
        ):
            raise ValueError("its size is not that of a flattened [T, H, W] mask")
        if (runs < 0).any() or sum(runs.tolist()) != frames * height * width:
            raise ValueError("its runs do not add up to mask_shape")
        return cls((frames, height, width), np.cumsum(runs))

    @property
    def area(self) -> int:
        return int(np.diff(self.ends, prepend=0)[1::2].sum())

    def paint(self, canvas: NDArray[np.uint8], places: Ints, label: int) -> None:
        """Write `label` where the object is. `places` are the canvas's pixels as ascending indices into the mask."""
        first, last = np.searchsorted(self.ends, places[[0, -1]], side="right").tolist()
        first, last = first | 1, (last - 1) | 1  # from the first run inside the object to the last
        if first <= last:
            bounds = np.searchsorted(places, self.ends[first - 1 : last + 1])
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


def read_labels(data: bytes, frame_slice: FrameSlice, frames: list[int]) -> Pixels:
    """Label frames, [T, H, W, 3], whose pixels number the objects from 1 for the largest. Smaller ones lie on top."""
    stream, (width, height) = frame_slice.stream, frame_slice.picture
    volumes = sorted(_volumes(data, stream.location), key=lambda volume: -volume.area)[:MOST_OBJECTS]
    labels = np.zeros((len(frames), height, width, 1), np.uint8)
    if volumes:
        count, rows, columns = volumes[0].shape
        numbers = [0] * len(frames)
        if not stream.still:
            numbers = Timeline.steady(stream.frames, stream.fps).resample(frame_slice.start, frame_slice.fps, frames)
        if numbers[-1] >= count or any(volume.shape != volumes[0].shape for volume in volumes):
            raise UnusableError(
                "misshapen objects",
                f"The objects in {stream.location} differ in shape, or end before frame {numbers[-1]} of their video; "
                "segment the whole video again.",
            )
        kept_width, kept_height = stream.width, stream.height
        if frame_slice.fit == "crop":
            kept_width = min(stream.width, max(round(stream.height * width / height), 1))
            kept_height = min(stream.height, max(round(stream.width * height / width), 1))
        # Only the pixels that are shown are painted, each once.
        down, to_rows = np.unique(_nearest(height, kept_height, stream.height, rows), return_inverse=True)
        across, to_columns = np.unique(_nearest(width, kept_width, stream.width, columns), return_inverse=True)
        for output, number in zip(labels, numbers, strict=True):
            places = ((number * rows + down[:, None]) * columns + across).ravel()
            canvas = np.zeros(len(places), np.uint8)
            for label, volume in enumerate(volumes, start=1):
                volume.paint(canvas, places, label)
            output[..., 0] = canvas.reshape(len(down), -1)[to_rows][:, to_columns]
    return np.broadcast_to(labels, (len(frames), height, width, 3))


def _nearest(outputs: int, kept: int, side: int, stored: int) -> Ints:
    """The stored pixel under each output's centre, where the outputs cover the middle `kept` of the video's `side`."""
    centres = (side - kept) // 2 + (np.arange(outputs) + 0.5) * kept / outputs
    return (centres * stored / side).astype(np.int64)


def _volumes(data: bytes, item: str) -> list[Volume]:
    try:
        objects = json.loads(data) if data.lstrip()[:1] in (b"[", b"{") else pickles.load(data, item)
        listed = objects.values() if isinstance(objects, dict) else objects
        codes = [each["segmentation_mask_rle"] for each in listed]
        if sum(len(each["data"]["counts"]) for each in codes) > _MOST_COUNTS_PER_BYTE * len(data):
            raise ValueError("it repeats its codes too often")
        return list(map(Volume.parse, codes))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise UnusableError(
            "unreadable objects",
            f"{item} is not a list of objects with a valid segmentation_mask_rle ({str(error)[:200]}); write it again.",
        ) from error
