"""The pixels or latents behind a data set's streams, checked against what the scan saw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.geometry import Size
from kinoloom.data.formats.datasets.items import SCHEME, Address, digest_values
from kinoloom.data.formats.datasets.objects import label, read_item
from kinoloom.data.index.clip import Stream
from kinoloom.data.specs import FrameSlice, Pixels
from kinoloom.io.media import Fit, probe, read_frames, resize
from kinoloom.io.media.timeline import Timeline


@dataclass(frozen=True)
class Latents:
    """What a source has already encoded: [C, F, H, W], scaled as the network takes them."""

    values: NDArray[np.float32]
    item: str

    def checked(self, channels: int) -> NDArray[np.float32]:
        """A scan cannot check this, as it knows no model."""
        if len(self.values) != channels:
            raise InputError(f"{self.item} has {len(self.values)} channels, not this model's {channels}; use its VAE.")
        return self.values


def holds(stream: Stream) -> bool:
    return stream.location.startswith(SCHEME)


def has_latents(stream: Stream) -> bool:
    return holds(stream) and Address.parse(stream.location).latents is not None


def lacks_pixels(stream: Stream) -> bool:
    return holds(stream) and Address.parse(stream.location).pixels is None


def shown_frames(frame_slice: FrameSlice, frames: Sequence[int]) -> list[int]:
    """The stream's own number for each of some frames of a cut, by the rule that files follow."""
    return Timeline.steady(frame_slice.stream.frames, frame_slice.stream.fps).resample(
        frame_slice.start, frame_slice.fps, frames
    )


def read_latents(stream: Stream) -> Latents:
    address = Address.parse(stream.location)
    return Latents(_values(stream)[address.latents], f"{label(address.source, address.index)}: {address.latents}")


def read_pixels(frame_slice: FrameSlice, frames: Sequence[int], size: Size, fit: Fit) -> Pixels:
    address, numbers = Address.parse(frame_slice.stream.location), shown_frames(frame_slice, frames)
    if address.pixels is None:
        fault = "holds only latents, which take a model to show; `kinoloom cache decode` does it."
        raise UnusableError("no pixels", f"{label(address.source, address.index)} {fault}")
    value = _values(frame_slice.stream)[address.pixels]
    if not isinstance(value, Path):
        return resize(value[numbers], size, fit)
    info = probe(value)  # a target has no timestamps, so the file is matched to it frame for frame
    return read_frames(value, fps=info.fps, indices=np.minimum(numbers, info.frames - 1).tolist(), size=size, fit=fit)


def _values(stream: Stream) -> Mapping[Any, Any]:
    address = Address.parse(stream.location)
    values = address.values(read_item(address.source, address.index))
    if digest_values(values) != stream.digest:
        raise UnusableError(
            "changed",
            f"{label(address.source, address.index)}: {' or '.join(address.keys)} is not what the scan read; "
            "draw random values from the global generators of torch, NumPy or Python, which are seeded for each item.",
        )
    return values
