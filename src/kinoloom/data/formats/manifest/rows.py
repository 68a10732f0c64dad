"""Turning a manifest's rows into clips."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.data.formats.manifest.cells import (
    captions_in,
    items_in,
    malformed,
    path_in,
    resolve,
    seconds_in,
    unpacked,
)
from kinoloom.data.formats.manifest.columns import Columns, blank
from kinoloom.data.formats.manifest.marks import marked, with_copies_grouped
from kinoloom.data.formats.manifest.spans import spans_in
from kinoloom.data.formats.manifest.tables import Row, read_table
from kinoloom.data.index.captions import SIDECARS, read_sidecar
from kinoloom.data.index.clip import AUDIO, Caption, Clip, ClipInFrames, Stream, rejection
from kinoloom.data.index.scanner.watch import watched
from kinoloom.data.settings.source import Column
from kinoloom.io.console import warn
from kinoloom.io.storage.redaction import split_secrets
from kinoloom.io.text import legible

ROLES = {"source_video": "source", "first_frame": "first_frame", "mask": "mask"}


def list_manifest(
    location: str, mapping: Mapping[Column, str], folders: Sequence[str] = (), data: bytes | None = None
) -> list[Clip]:
    """The clips of each row. Paths resolve from `folders`, or else from the manifest's own. `data` is its content."""
    columns = Columns(mapping)
    folders = folders or [os.path.dirname(location)]  # noqa: PTH120 (it may be a URL)
    rows = read_table(location if data is None else data, columns.known, location)
    copies: list[tuple[str, str]] = []
    clips = [clip for row in rows for clip in _clips(row, location, columns, folders, copies)]
    clips = with_copies_grouped(clips, copies)
    if not columns.seen:
        return unique(clips)
    seen = f"its columns are {', '.join(map(repr, columns.seen[:20]))}"
    if unmatched := columns.unmatched():
        raise InputError(f"{location} has no column {unmatched[0]!r} ({seen}); correct `columns`.")
    if not columns.found("video", "image", "file"):
        raise InputError(f'{location} has no column of files ({seen}); name it with columns = {{ video = "..." }}.')
    if all(clip.fault == "ambiguous columns" for clip in clips):
        raise InputError(clips[0].reason)
    if not columns.found("caption") and not any(clip.captions for clip in clips):
        warn(f'{location} has no column of captions ({seen}); if one is, name it with columns = {{ caption = "..." }}.')
    return unique(clips)


def unique(clips: Iterable[Clip]) -> list[Clip]:
    """The clips, with `#2`, `#3`… after an id that has come before."""
    named: dict[str, Clip] = {}
    uses: dict[str, int] = {}
    for clip in clips:
        name = first = legible(clip.id)
        while name in named:
            uses[first] = uses.get(first, 1) + 1
            name = f"{first}#{uses[first]}"
        named[name] = clip if name == clip.id else replace(clip, id=name)
    return list(named.values())


def control_streams(locations: Iterable[str]) -> list[Stream]:
    """Streams for controls that have an order but no names."""
    return [Stream(each, "control", f"control_{n}" if n else "") for n, each in enumerate(locations)]


def _clips(
    row: Row, location: str, columns: Columns, folders: Sequence[str], copies: list[tuple[str, str]]
) -> list[Clip]:
    """A clip for each span of a row. A rejected one keeps as much of its id and path as was read.

    If the row is a copy of another, the two ids are added to `copies`.
    """
    name, streams = f"{os.path.basename(location)} {row.place}", [Stream(location)]  # noqa: PTH119 (it may be a URL)
    try:
        if row.fault:
            raise UnusableError("malformed row", row.fault)
        values = columns.read(row.values)
        target = next((values[key] for key in ("video", "image", "file") if values.get(key) is not None), None)
        if target is None:
            raise UnusableError("malformed row", "names no video or image; give it one, or remove the row.")
        path = path_in(target, "video or image")
        name, streams = split_secrets(path)[0].replace("\\", "/").removeprefix("./"), [Stream(resolve(path, folders))]
        spans = spans_in(values)
        if len(spans) == 1:
            name += str(spans[0])
        name = _id(values.get("id")) or name
        streams += _conditions(values, folders)
        names = [name] if len(spans) == 1 else [f"{name}{span}" for span in spans]
        captions = _captions_by_span(values, streams[0].location, len(spans))
        if values.get("duplicate_of") is not None:
            copies += ((each, str(values["duplicate_of"])) for each in names)
        clips = (
            (ClipInFrames if span.in_frames else Clip)(each, tuple(streams), own, span.start, span.end)
            for each, own, span in zip(names, captions, spans, strict=True)
        )
        return [marked(clip, values, f"{os.path.basename(location)} {row.place}") for clip in clips]  # noqa: PTH119
    except UnusableError as error:
        return [rejection(name, streams[0].location, error.kind, f"{location} {row.place} {error}")]


def _id(value: Any) -> str:
    if value is not None and not isinstance(value, str | int | float):
        raise malformed("id", value, "give text or a number")
    return "" if value is None else str(value).strip()


def _captions_by_span(values: Mapping[str, Any], target: str, spans: int) -> list[tuple[Caption, ...]]:
    """The captions of each span. Where a row has several spans, a list has an entry for each, as in Panda-70M."""
    listed = unpacked(values.get("caption"))
    if spans == 1 or not isinstance(listed, list):
        return [_captions(values, target)] * spans
    if len(listed) != spans:
        raise malformed("captions", listed, f"give one for each of its {spans} timestamps")
    return list(map(captions_in, listed))


def _captions(values: Mapping[str, Any], target: str) -> tuple[Caption, ...]:
    if "caption" in values:
        return captions_in(values["caption"], values.get("caption_weights"))
    stem = os.path.splitext(target)[0]  # noqa: PTH122 (it may be a URL)
    beside = filter(os.path.isfile, (watched(stem + ending) for ending in SIDECARS))
    try:
        return next(filter(None, map(read_sidecar, beside)), ())
    except UnusableError as error:
        raise UnusableError(error.kind, f"cannot use its caption: {error}") from None


def _conditions(values: Mapping[str, Any], folders: Sequence[str]) -> Iterator[Stream]:
    """A row's streams other than its target."""

    def at(value: Any, what: str) -> str:
        return resolve(path_in(value, what), folders)

    for key, role in ROLES.items():
        if values.get(key) is not None:
            yield Stream(at(values[key], key), role)
    if values.get("audio") is not None:
        try:
            yield Stream(at(values["audio"], "audio"), AUDIO)
        except UnusableError as error:  # the row still serves a source that does not train on sound
            yield Stream("", AUDIO, fault=f"its row {error}")
    for reference in items_in(values.get("references")):
        yield Stream(at(reference, "reference"), "reference")
    for frame in items_in(values.get("key_frames")):
        if not isinstance(frame, dict) or not {"image", "time"} <= frame.keys():
            raise malformed("key frame", frame, 'give {"image": path, "time": seconds}')
        seconds = float(seconds_in(frame["time"], "key frame's time"))
        yield Stream(at(frame["image"], "key frame"), "key_frame", at_seconds=seconds)
    if (control := values.get("control")) is not None:
        yield from control_streams(at(each, "control") for each in (control if type(control) is list else [control]))
    controls = unpacked(values.get("controls")) or {}
    if not isinstance(controls, dict):
        raise malformed("controls", controls, 'give names and paths, such as {"depth": "depth/a.mp4"}')
    for name, path in controls.items():
        if not blank(path):
            yield Stream(at(path, "control"), "control", legible(str(name)))
