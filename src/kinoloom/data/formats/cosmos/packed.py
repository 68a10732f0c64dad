"""The JSON member that `kinoloom pack` writes for a sample, with its captions and the role of each other member."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.settings import Ratio, Settings
from kinoloom.data.index.captions import read_caption
from kinoloom.data.index.clip import TARGET, Caption, Clip, Stream


class _Member(Settings):
    role: str = TARGET
    name: str = ""
    view: str = ""
    at_seconds: float | None = None


class _Record(Settings):
    kinoloom: Literal[1]
    id: Annotated[str, Field(min_length=1)]
    captions: tuple[Caption, ...] = ()
    start: Ratio | None = None
    end: Ratio | None = None
    streams: dict[str, _Member]
    crop: tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt] | None = None
    group: str = ""
    scores: dict[str, float] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _weights_are_valid(self) -> Self:
        if not all(0 <= caption.weight < math.inf for caption in self.captions):
            raise ValueError("the weight of a caption should be 0 or more")
        return self


def record_of(clip: Clip, streams: dict[str, Stream]) -> str:
    """The JSON for a clip whose streams are stored under these fields."""
    members = {
        field: _Member(role=each.role, name=each.name, view=each.view, at_seconds=each.at_seconds)
        for field, each in streams.items()
    }
    record = _Record(kinoloom=1, id=clip.id, captions=clip.captions, start=clip.start, end=clip.end, streams=members)
    # A member has no file in common with the other spans of its video, by which they would be held out together.
    group = clip.group or (clip.target.digest if clip.start or clip.end else "")
    curated = {"crop": clip.crop, "group": group, "scores": dict(clip.scores)}
    return record.replace(**curated).model_dump_json(exclude={name for name, value in curated.items() if not value})


def with_caption(record: bytes, as_packed: str | None, read_txt: Callable[[], bytes], name: str) -> bytes | None:
    """A sample's record, with the text of its `.txt` member as the first caption if only that one has been edited.

    `as_packed` is the record that the shard's index has. The result is None if the two captions differ, and it cannot
    be told which is meant. JSON that is not a record comes back as it is.
    """
    if (now := _parsed(record)) is None:
        return record
    txt, before = read_txt(), _parsed(as_packed or "")
    if txt in {_first_text(each).encode() for each in (now, before) if each}:
        return record
    text = "".join(each.text for each in read_caption(txt, name))
    if text == _first_text(now):
        return record
    if before is None or _first_text(before) != _first_text(now):
        return None
    first = replace(now.captions[0], text=text) if now.captions else Caption(text)
    return now.replace(captions=(*([first] if text else []), *now.captions[1:])).model_dump_json().encode()


def _parsed(record: bytes | str) -> _Record | None:
    try:
        return _Record.model_validate_json(record)
    except ValueError:
        return None


def _first_text(record: _Record) -> str:
    return record.captions[0].text if record.captions else ""


def unpack(sample_id: str, document: dict[str, Any], members: dict[str, Stream], cameras: list[str]) -> Clip:
    """The clip that was packed, with only the views of `cameras` if there are any."""
    try:
        record = _Record.checked(document, f"the record of {sample_id} is not as this version packs it; pack again")
    except InputError as error:
        raise UnusableError("unreadable captions", str(error)) from None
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
    clip = Clip(record.id, tuple(streams), captions, record.start or Fraction(0), record.end)
    return replace(clip, crop=record.crop, group=record.group, scores=tuple(record.scores.items()))
