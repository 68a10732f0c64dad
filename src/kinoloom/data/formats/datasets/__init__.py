"""A user's own map-style torch `Dataset` as a source, with OmniWeaving's dicts as its items."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom.core.errors import UnusableError
from kinoloom.core.geometry import Geometry, Size
from kinoloom.data.formats.base import Format, Latents, Part, shown_frames
from kinoloom.data.formats.datasets.items import SCHEME, Address, digest_values
from kinoloom.data.formats.datasets.listing import index_dataset
from kinoloom.data.formats.datasets.objects import label, names_object, read_item
from kinoloom.data.index.clip import Stream
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.data.specs import FrameSlice, Pixels
from kinoloom.io.media import Fit, probe, read_frames, resize


class DatasetFormat(Format):
    """`module:object`. Its streams are the tensors, pictures and latents in the data set's items."""

    name = "torch_dataset"
    order = 10
    sets_shapes = True
    runs_code = True
    scheme = SCHEME

    def recognises(self, settings: DataSettings) -> bool:
        return names_object(settings.source)

    def index(self, settings: DataSettings, scanner: Scanner, geometry: Geometry) -> list[Part]:
        return [index_dataset(settings, scanner, geometry)]

    def has_pixels(self, stream: Stream) -> bool:
        return Address.parse(stream.location).pixels is not None

    def read_pixels(self, frame_slice: FrameSlice, frames: Sequence[int], size: Size, fit: Fit) -> Pixels:
        address, numbers = Address.parse(frame_slice.stream.location), shown_frames(frame_slice, frames)
        if address.pixels is None:
            fault = "holds only latents, which take a model to show; `kinoloom cache decode` does it."
            raise UnusableError("no pixels", f"{label(address.source, address.index)} {fault}")
        value = _values(frame_slice.stream)[address.pixels]
        if not isinstance(value, Path):
            return resize(value[numbers], size, fit, frame_slice.resampling)
        info = probe(value)  # a target has no timestamps, so the file is matched to it frame for frame
        return read_frames(
            value,
            fps=info.fps,
            indices=np.minimum(numbers, info.frames - 1).tolist(),
            size=size,
            fit=fit,
            resampling=frame_slice.resampling,
        )

    def has_latents(self, stream: Stream) -> bool:
        return Address.parse(stream.location).latents is not None

    def read_latents(self, stream: Stream) -> Latents:
        address = Address.parse(stream.location)
        item = f"{label(address.source, address.index)}: {address.latents}"
        return Latents(_values(stream)[address.latents], item)


def _values(stream: Stream) -> Mapping[Any, Any]:
    """The values behind a stream, read again and checked against what the scan saw."""
    address = Address.parse(stream.location)
    values = address.values(read_item(address.source, address.index))
    if digest_values(values) != stream.digest:
        raise UnusableError(
            "changed",
            f"{label(address.source, address.index)}: {' or '.join(address.keys)} is not what the scan read; "
            "draw random values from the global generators of torch, NumPy or Python, which are seeded for each item.",
        )
    return values
