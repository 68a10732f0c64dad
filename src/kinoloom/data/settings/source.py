"""The keys of a `[[data]]` table that say where clips are and how to list them."""

from typing import Literal

from pydantic import Field

from kinoloom.core.settings import Location, Settings
from kinoloom.core.settings.marks import ChangesStep

Column = Literal[
    "video",
    "image",
    "caption",
    "id",
    "start",
    "end",
    "source_video",
    "references",
    "first_frame",
    "key_frames",
    "control",
    "controls",
    "mask",
]


class SourceSettings(Settings):
    source: Location
    """Where the clips are: a folder, a manifest, a musubi-tuner config, tar shards or a wdinfo set, by path or URL."""
    columns: ChangesStep[dict[Column, str]] = Field(default_factory=dict)
    """A manifest's own names for its columns, such as `{ video = "clip", caption = "story" }`."""
