"""`Tracks`: what one decode has measured of each frame. Shots, scores and copies are all found from this."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.files import atomic, patiently

MICROSECONDS = 10**6


@dataclass(frozen=True)
class Tracks:
    """Arrays with an entry for each frame. A measure that is taken of only some frames is NaN in the rest."""

    time: NDArray[np.int64]
    """When the frame appears in its file, in microseconds, rounded down."""
    label: NDArray[np.uint8]
    """Its `Label`."""
    cut: NDArray[np.bool_]
    """Whether a hard cut comes just before it."""
    black: NDArray[np.bool_]
    frozen: NDArray[np.bool_]
    brightness: NDArray[np.float16]
    clipped: NDArray[np.float16]
    motion: NDArray[np.float16]
    sharpness: NDArray[np.float32]
    bars: NDArray[np.float32]
    """[T, 2, 3]: for the top and bottom and then the sides, both black margins in pixels, and 1 if they are bars."""
    signature: NDArray[np.uint8]
    """Its luma at 16×9, [T, 144]."""

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, frames: slice) -> Self:
        return type(self)(**{name: track[frames] for name, track in vars(self).items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(**{each.name: np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)})

    def save(self, path: Path) -> None:
        tracks: dict[str, Any] = vars(self)
        with atomic(path, durable=False) as partial, partial.open("wb") as file:
            np.savez(file, **tracks)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """The tracks in a file, or None if it is missing or fails its checksums."""
        try:
            with np.load(io.BytesIO(patiently(path.read_bytes))) as file:
                return cls(**{each.name: file[each.name] for each in fields(cls)})
        except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            return None
