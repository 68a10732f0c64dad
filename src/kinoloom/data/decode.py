"""From cuts to pixels."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kinoloom.data.scene import Cut, Pixels
from kinoloom.data.streams import open_stream
from kinoloom.errors import UnusableError
from kinoloom.media import read_frames


def decode(cuts: Sequence[Cut]) -> list[Pixels]:
    """The pixels of each cut. Cuts that differ only in their frames share one pass over the file."""
    passes = defaultdict(list)
    for place, cut in enumerate(cuts):
        passes[cut.stream, cut.start, cut.fps, cut.size, cut.fit].append(place)
    decoded = {}
    for places in passes.values():
        wanted = sorted({frame for place in places for frame in cuts[place].frames})
        frames = _read(cuts[places[0]], wanted)
        for place in places:
            cut = cuts[place]
            pixels = frames if list(cut.frames) == wanted else frames[np.searchsorted(wanted, cut.frames)]
            decoded[place] = cut.effect(pixels) if cut.effect else pixels
    return [decoded[place] for place in range(len(cuts))]


def _read(cut: Cut, frames: list[int]) -> Pixels:
    stream = cut.stream
    try:
        return read_frames(
            open_stream(stream), fps=cut.fps, indices=frames, size=cut.size, start_seconds=cut.start, fit=cut.fit
        )
    except UnusableError as error:
        if stream.location in error.message:
            raise
        raise UnusableError(error.kind, f"{stream.location}: {error}") from error
