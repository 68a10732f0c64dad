"""Decoding frame slices into pixels, and sound slices into samples."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kinoloom.data.controls.objects import read_labels
from kinoloom.data.formats.registry import reader_of
from kinoloom.data.index.clip import MASK, RLE
from kinoloom.data.index.streams import open_stream, stream_bytes, stream_label
from kinoloom.data.specs import WHITE, FrameSlice, Pixels, SoundSlice
from kinoloom.io.media import Fit, Samples, read_samples


def decode(slices: Sequence[FrameSlice]) -> list[Pixels]:
    """The pixels of each frame slice, uint8 [T, H, W, 3].

    Slices that differ only in their frames, effect or mask share one read of the file.
    """
    every = [*slices, *(frame_slice.mask for frame_slice in slices if frame_slice.mask)]
    reads = defaultdict(list)
    for place, each in enumerate(every):
        framing = each.size, each.fit, each.picture, each.flip, each.resampling, each.region
        reads[each.stream, each.start, each.end, each.fps, each.hold, framing].append(place)
    decoded = {}
    for places in reads.values():
        wanted = sorted({frame for place in places for frame in every[place].frames})
        first = every[places[0]]
        frames = _pad(flipped(_read(first, wanted), first), first)
        for place in places:
            frame_slice = every[place]
            rows = np.searchsorted(wanted, frame_slice.frames)
            # Consecutive frames are taken as a view, which saves a copy.
            pixels = frames[rows[0] : rows[-1] + 1] if (np.diff(rows) == 1).all() else frames[rows]
            decoded[place] = frame_slice.effect(pixels) if frame_slice.effect else pixels
    masks = (decoded[place] for place in range(len(slices), len(every)))
    return [
        decoded[place] * (next(masks) > 127) if frame_slice.mask else decoded[place]
        for place, frame_slice in enumerate(slices)
    ]


def decode_sound(sound: SoundSlice) -> Samples:
    """The samples of a sound slice, float32 [channels, samples], with silence where its track has none."""
    samples = read_samples(
        open_stream(sound.stream),
        start_seconds=sound.start,
        seconds=sound.seconds,
        rate=sound.rate,
        channels=sound.channels,
        name=stream_label(sound.stream),
    )
    return np.ascontiguousarray(samples[::-1]) if sound.flip and len(samples) == 2 else samples


def flipped(pixels: Pixels, frame_slice: FrameSlice) -> Pixels:
    """Frames [T, H, W, 3], mirrored if their slice is."""
    return np.ascontiguousarray(pixels[:, :, ::-1]) if frame_slice.flip else pixels


def _read(frame_slice: FrameSlice, frames: list[int]) -> Pixels:
    """Some frames of a slice, [T, H, W, 3], before any flip, padding, effect or mask."""
    stream, size = frame_slice.stream, frame_slice.picture
    fit: Fit = "stretch" if frame_slice.fit == "pad" else frame_slice.fit
    if stream == WHITE:
        return np.full((len(frames), size[1], size[0], 3), 255, np.uint8)
    if stream.role == RLE:
        return read_labels(stream_bytes(stream), frame_slice, frames)
    return reader_of(stream).read_pixels(frame_slice, frames, size, fit)


def _pad(pixels: Pixels, frame_slice: FrameSlice) -> Pixels:
    """Pad frames to the slice's size by mirroring. A loss mask gets black, so that the padding is not learnt."""
    if frame_slice.picture == frame_slice.size:
        return pixels
    gaps = [outer - inner for outer, inner in zip(frame_slice.size, frame_slice.picture, strict=True)]
    across, down = ((gap // 2, gap - gap // 2) for gap in gaps)
    pads = ((0, 0), down, across, (0, 0))
    if frame_slice.stream.role == MASK:
        return np.pad(pixels, pads)
    return np.pad(
        pixels, pads, "edge" if across[1] >= frame_slice.picture[0] or down[1] >= frame_slice.picture[1] else "reflect"
    )
