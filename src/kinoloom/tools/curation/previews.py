"""A small copy of each video for the review page, written during the decode that finds its cuts."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kinoloom.core.errors import UnusableError
from kinoloom.io.media.sweep import Picture, Sweep
from kinoloom.io.media.write import timed_video
from kinoloom.tools.curation.frames import even_size
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.store import Store

FPS = 5
"""Frame k of a preview is the first frame from `k / FPS` seconds into its piece of video."""

_LONGEST_SIDE = 256
_CRF = 27


def preview_path(piece: Row, store: Store) -> Path:
    return store.path("previews", piece.key, ".mp4")


def previewed(sweep: Sweep, piece: Row, store: Store) -> Iterator[Picture]:
    """The pictures of a sweep that covers `piece`. Once they end, even in damage, the piece has a preview."""
    own = piece.stream.width, piece.stream.height
    size = even_size(own, min(_LONGEST_SIDE / max(own), 1))
    ticks = np.floor((sweep.times() - float(piece.start)) * FPS + 1e-6).astype(int).tolist()
    last, damage = -1, None
    with timed_video(preview_path(piece, store), size, FPS, _CRF) as add:
        try:
            for tick, picture in zip(ticks, sweep, strict=False):
                if last < tick <= piece.seconds * FPS:
                    add(sweep.pixels(picture, size, nearest=True), last := tick)
                yield picture
        except UnusableError as error:
            if last < 0:
                raise
            damage = error
    if damage:
        raise damage
