"""A user's own map-style torch `Dataset` as a source, with OmniWeaving's dicts as its items."""

from kinoloom.data.formats.datasets.listing import index_dataset
from kinoloom.data.formats.datasets.objects import as_source, recognises
from kinoloom.data.formats.datasets.reading import (
    Latents,
    has_latents,
    holds,
    lacks_pixels,
    read_latents,
    read_pixels,
    shown_frames,
)

__all__ = [
    "Latents",
    "as_source",
    "has_latents",
    "holds",
    "index_dataset",
    "lacks_pixels",
    "read_latents",
    "read_pixels",
    "recognises",
    "shown_frames",
]
