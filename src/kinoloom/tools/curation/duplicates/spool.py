"""The signatures of all shots in one file, so that comparing two reads only those, whatever videos they are of."""

import os
from typing import IO

import numpy as np
from numpy.typing import NDArray

from kinoloom.tools.curation.duplicates.comparing import Signatures, resampled, smoothed
from kinoloom.tools.curation.duplicates.hashing import hashes_of
from kinoloom.tools.curation.tracks import Tracks


class Spool:
    """The shots that are to be compared, by their places in the list of all shots."""

    def __init__(self, file: IO[bytes]) -> None:
        self.hashes: dict[int, NDArray[np.uint32]] = {}
        self._file = file
        self._extents: dict[int, tuple[int, int, int]] = {}

    def add(self, place: int, tracks: Tracks) -> None:
        frames = resampled(tracks)
        self.hashes[place] = hashes_of(tracks)
        self._extents[place] = self._file.seek(0, os.SEEK_END), len(frames), frames.size
        self._file.write(frames.tobytes())

    def signatures(self, place: int) -> Signatures:
        offset, frames, size = self._extents[place]
        self._file.seek(offset)
        return smoothed(np.frombuffer(self._file.read(size), np.uint8).reshape(frames, -1))
