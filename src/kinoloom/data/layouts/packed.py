"""The JSON member that `kinoloom pack` writes, which says what each of the others is."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any, Literal

from pydantic import ValidationError

from kinoloom.data.clip import TARGET, Caption, Clip, Stream
from kinoloom.errors import UnusableError
from kinoloom.settings import Settings


class _Member(Settings):
    role: str = TARGET
    name: str = ""
    view: str = ""
    at_seconds: float | None = None


class _Record(Settings):
    kinoloom: Literal[1]
    id: str
    captions: tuple[Caption, ...] = ()
    start: str | None = None
    end: str | None = None
    streams: dict[str, _Member]


def record_of(clip: Clip, streams: dict[str, Stream]) -> str:
    """The JSON for a clip whose streams are stored under these fields."""
    members = {
        field: _Member(role=each.role, name=each.name, view=each.view, at_seconds=each.at_seconds)
        for field, each in streams.items()
    }
    start, end = str(clip.start), None if clip.end is None else str(clip.end)
    return _Record(
        kinoloom=1, id=clip.id, captions=clip.captions, start=start, end=end, streams=members
    ).model_dump_json()


def unpack(sample_id: str, document: dict[str, Any], members: dict[str, Stream], cameras: list[str]) -> Clip:
    """The clip that was packed, with only the views of `cameras` if there are any."""
    try:
        record = _Record.parse(document)
        start, end = Fraction(record.start or 0), None if record.end is None else Fraction(record.end)
        if start < 0 or not all(0 <= caption.weight < math.inf for caption in record.captions):
            raise ValueError("a negative start or caption weight")
    except (ValueError, ZeroDivisionError) as error:
        fault = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise UnusableError(
            "unreadable captions", f"The record of {sample_id} is not as this version packs it ({fault}); pack again."
        ) from error
    streams = []
    for field, member in record.streams.items():
        if cameras and member.view and member.view not in cameras:
            continue
        if field not in members and member.role == TARGET:
            raise UnusableError("missing member", f"{sample_id} has no {field} member; pack it again.")
        if field in members:
            streams.append(replace(members[field], **vars(member)))
    if cameras:
        streams.sort(key=lambda stream: cameras.index(stream.view) if stream.view else 0)
    captions = tuple(each for each in record.captions if not cameras or each.view in ("", *cameras))
    return Clip(record.id, tuple(streams), captions, start, end)
