"""`Row`: one line of `clips.jsonl`, which is a span of a video that is kept or rejected."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from kinoloom.core.files import atomic, digest, with_slashes
from kinoloom.core.geometry import Box, Size
from kinoloom.core.settings import is_url
from kinoloom.data.formats.manifest.spans import Span
from kinoloom.data.index.clip import Caption, Stream

MANIFEST = "clips.jsonl"


@dataclass(frozen=True)
class Row:
    """The frames of a video from `start` up to `end`, in seconds, or a still, with all that is known of them."""

    source_id: str
    """The id of the source's clip that it was cut from."""
    stream: Stream
    """The scanned file, with its location, digest, size and timing. A damaged one may have only its location."""
    start: Fraction = Fraction(0)
    end: Fraction | None = None
    """None for a still, and for a file that cannot be read."""
    captions: tuple[Caption, ...] = ()
    crop: Box | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    rejected: str = ""
    """Why it is left out, in a few words such as `too short`. Empty for a row that is kept."""
    detail: str = ""
    """The rejection as a sentence."""
    duplicate_of: str = ""
    """The id of the better copy of this shot."""
    group: str = ""
    """Shared by the rows of one video and of the videos that hold copies of its shots, which are held out together."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Further columns, such as `mask`. A `Path` in them is written relative to the manifest."""

    @property
    def id(self) -> str:
        """Such as `walk.mp4@2-7.52`. A row that is the whole of its file has the source's id."""
        whole = not self.start and self.end in (None, self.stream.duration)
        span = "" if whole else str(Span(_floor(self.start), _floor(self.end or 0)))
        return self.source_id.removesuffix(span) + span

    @property
    def key(self) -> str:
        """A hash of the row's pixels, which stays the same when its file is renamed or moved."""
        return digest(self.stream.digest, self.stream.amendment, self.start, self.end, self.crop)

    @property
    def seconds(self) -> Fraction:
        return Fraction(0) if self.end is None else self.end - self.start

    @property
    def size(self) -> Size:
        """The picture's size after the crop."""
        return self.crop[2:] if self.crop else (self.stream.width, self.stream.height)

    def reject(self, reason: str, detail: str = "") -> "Row":
        return replace(self, rejected=reason, detail=detail)

    def scored(self, **scores: float) -> "Row":
        return replace(self, scores={**self.scores, **scores})

    def with_columns(self, **columns: Any) -> "Row":
        return replace(self, columns={**self.columns, **columns})

    def to_json(self, folder: Path) -> dict[str, Any]:
        """The row as it stands in a manifest in `folder`. Optional columns are left out when empty."""
        location = self.stream.location
        span = {} if self.end is None else {"start": float(_floor(self.start)), "end": float(_floor(self.end))}
        optional = {
            "crop": self.crop,
            "detail": self.detail,
            "duplicate_of": self.duplicate_of,
            "split_group": self.group,
        }
        return {
            "id": self.id,
            "video": location if is_url(location) else _relative(Path(location), folder),
            **span,
            "caption": _caption_cell(self.captions),
            "rejected": self.rejected or None,
            **{name: value for name, value in optional.items() if value},
            "scores": {name: float(f"{value:.4g}") for name, value in self.scores.items()},
            **{name: _with_relative_paths(value, folder) for name, value in self.columns.items()},
        }


def write_manifest(rows: Iterable[Row], folder: Path) -> Path:
    path = folder / MANIFEST
    # A file name that is not Unicode is written as JSON escapes, which read back as the same name.
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(json.dumps(row.to_json(folder), ensure_ascii=False) + "\n" for row in rows)
    return path


def _floor(seconds: Fraction | int) -> Fraction:
    """A time rounded down to the microsecond, which is all that a manifest's reader keeps."""
    return Fraction(math.floor(seconds * 10**6), 10**6)


def _caption_cell(captions: tuple[Caption, ...]) -> str | list[dict[str, Any]]:
    if len(captions) <= 1 and not any(each.style for each in captions):
        return captions[0].text if captions else ""
    return [
        {"text": each.text, "weight": each.weight, **({"style": each.style} if each.style else {})} for each in captions
    ]


def _relative(path: Path, folder: Path) -> str:
    """A path from the manifest's folder, so that the two can be moved together."""
    with suppress(ValueError):  # on another drive
        return with_slashes(os.path.relpath(path.parent.resolve() / path.name, folder.resolve()))
    return with_slashes(str(path))


def _with_relative_paths(value: Any, folder: Path) -> Any:
    if isinstance(value, Mapping):
        return {name: _with_relative_paths(each, folder) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_relative_paths(each, folder) for each in value]
    return _relative(value, folder) if isinstance(value, Path) else value
