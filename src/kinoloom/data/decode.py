"""From cuts to pixels."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kinoloom.data.controls.objects import read_labels
from kinoloom.data.formats import datasets
from kinoloom.data.index.clip import MASK, RLE
from kinoloom.data.index.streams import open_stream, stream_bytes
from kinoloom.data.specs import WHITE, Cut, Pixels
from kinoloom.io.media import Fit, read_frames
from kinoloom.io.storage import redact


def decode(cuts: Sequence[Cut]) -> list[Pixels]:
    """The pixels of each cut. Cuts that differ only in their frames, effect or mask share one pass over the file."""
    every = [*cuts, *(cut.mask for cut in cuts if cut.mask)]
    passes = defaultdict(list)
    for place, cut in enumerate(every):
        passes[cut.stream, cut.start, cut.fps, cut.size, cut.fit, cut.picture, cut.hold].append(place)
    decoded = {}
    for places in passes.values():
        wanted = sorted({frame for place in places for frame in every[place].frames})
        frames = _pad(_read(every[places[0]], wanted), every[places[0]])
        for place in places:
            cut = every[place]
            rows = np.searchsorted(wanted, cut.frames)
            pixels = frames[rows[0] : rows[-1] + 1] if (np.diff(rows) == 1).all() else frames[rows]  # no copy of a run
            decoded[place] = cut.effect(pixels) if cut.effect else pixels
    masks = (decoded[place] for place in range(len(cuts), len(every)))
    return [decoded[place] * (next(masks) > 127) if cut.mask else decoded[place] for place, cut in enumerate(cuts)]


def _read(cut: Cut, frames: list[int]) -> Pixels:
    stream, size = cut.stream, cut.picture
    fit: Fit = "stretch" if cut.fit == "pad" else cut.fit
    if stream == WHITE:
        return np.full((len(frames), size[1], size[0], 3), 255, np.uint8)
    if datasets.holds(stream):
        return datasets.read_pixels(cut, frames, size, fit)
    if stream.role == RLE:
        return read_labels(stream_bytes(stream), cut, frames)
    name = redact(stream.location)
    return read_frames(
        open_stream(stream),
        fps=cut.fps,
        indices=frames,
        size=size,
        start_seconds=cut.start,
        fit=fit,
        nearest=stream.categorical,
        hold=cut.hold,
        name=name if stream.length is None else f"The member at byte {stream.offset:,} of {name}",
    )


def _pad(pixels: Pixels, cut: Cut) -> Pixels:
    """Mirror the picture out to the cut's size. A loss mask gets black instead, so that the padding is not learnt."""
    if cut.picture == cut.size:
        return pixels
    gaps = [outer - inner for outer, inner in zip(cut.size, cut.picture, strict=True)]
    across, down = ((gap // 2, gap - gap // 2) for gap in gaps)
    pads = ((0, 0), down, across, (0, 0))
    if cut.stream.role == MASK:
        return np.pad(pixels, pads)
    return np.pad(pixels, pads, "edge" if across[1] >= cut.picture[0] or down[1] >= cut.picture[1] else "reflect")
