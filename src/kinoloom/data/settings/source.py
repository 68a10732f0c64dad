"""The keys of a `[[data]]` table that say where clips are, how to list them, and which to take."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from kinoloom.core.settings import Location, Settings
from kinoloom.core.settings.marks import ChangesStep

Column = Literal[
    "video",
    "image",
    "caption",
    "id",
    "start",
    "end",
    "timestamps",
    "start_frame",
    "end_frame",
    "source_video",
    "references",
    "first_frame",
    "key_frames",
    "control",
    "controls",
    "rejected",
    "crop",
    "scores",
    "split_group",
    "mask",
    "audio",
]


def _codec(name: str) -> str:
    try:
        b"a\0".decode(name, "replace")
    except (LookupError, ValueError):
        raise ValueError('it should name a code page, such as "gbk", "cp932" or "cp1252"') from None
    return codecs.lookup(name).name


class SourceSettings(Settings):
    source: Location
    """Where the clips are: a folder, a manifest, a musubi-tuner config, tar shards or a wdinfo set, by path or URL."""
    columns: ChangesStep[dict[Column, str]] = Field(default_factory=dict)
    """A manifest's own names for its columns, such as `{ video = "clip", caption = "story" }`, or "" for none."""
    encoding: ChangesStep[Annotated[str, AfterValidator(_codec)] | None] = None
    """The code page of captions and manifests that are not Unicode, such as "gbk". By default it is detected."""
    min_scores: ChangesStep[dict[str, float]] = Field(default_factory=dict)
    """Clips that score lower are left out, as with `{ motion = 0.01, sharpness = 50 }`. `curate` writes the scores."""
    max_scores: ChangesStep[dict[str, float]] = Field(default_factory=dict)
    """Clips that score higher are left out, as with `{ frozen = 0.2 }`."""
