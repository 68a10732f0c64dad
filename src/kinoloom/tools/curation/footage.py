"""A source's clips as the rows that curation starts from: one for each video or still, with what its owner gave it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from kinoloom.core.errors import UnusableError
from kinoloom.core.files import atomic, stamp
from kinoloom.core.settings import is_url
from kinoloom.data.formats.manifest.rows import ROLES, unique
from kinoloom.data.formats.registry import reader_of
from kinoloom.data.formats.shards.writer import extension_of
from kinoloom.data.index.clip import AUDIO, CONTROL, TARGET, Clip, Stream
from kinoloom.data.index.remarks import REMARKS
from kinoloom.data.index.streams import stream_bytes
from kinoloom.tools.curation.rows import Row

MEMBERS = "members"
"""The folder, inside the output folder, for the members of tar shards, as a manifest can name only whole files."""


def footage_rows(clips: Iterable[Clip], out: Path) -> Iterator[Row]:
    """A row for each clip, or each view of a rig, not yet cut. One that cannot be read is rejected with the reason."""
    for clip in unique(each for each in clips if each.fault not in REMARKS):
        try:
            if clip.fault:
                raise UnusableError(clip.fault, clip.reason)
            yield from [_row(clip, target.view, out) for target in clip.having(TARGET)]
        except UnusableError as error:
            yield Row(clip.id, clip.streams[0] if clip.streams else Stream(clip.id)).reject(error.kind, error.message)


def _row(clip: Clip, view: str, out: Path) -> Row:
    seen = clip.seen_from(view)
    if reader_of(seen.target).scheme:
        raise UnusableError("not a file", f"{clip.id} comes from Python code; save it as a file to curate it.")
    target = _as_file(seen.target, out)
    return Row(
        f"{clip.id}/{view}" if view else clip.id,
        target,
        clip.start,
        None if target.still else clip.start + clip.duration,
        tuple(replace(each, view="") for each in clip.captions if each.text and each.view in ("", view)),
        clip.crop,
        dict(clip.scores),
        group=clip.group or clip.target.digest,
        columns=_columns(seen, out),
    )


def _columns(clip: Clip, out: Path) -> dict[str, Any]:
    """A clip's other streams, as a manifest names them."""

    def at(stream: Stream) -> Path | str:
        location = _as_file(stream, out).location
        return location if is_url(location) else Path(location)

    columns = {
        **{
            column: at(stream)
            for column, role in {**ROLES, "audio": AUDIO}.items()
            for stream in clip.having(role)
            if stream.location
        },
        "references": [at(each) for each in clip.having("reference")],
        "key_frames": [{"image": at(each), "time": each.at_seconds} for each in clip.having("key_frame")],
        "control": [at(each) for each in clip.having(CONTROL) if not each.name],
        "controls": {each.name: at(each) for each in clip.having(CONTROL) if each.name},
    }
    return {name: value for name, value in columns.items() if value}


def _as_file(stream: Stream, out: Path) -> Stream:
    """A stream that is a whole file. A shard's member is copied out, byte for byte."""
    if stream.length is None:
        return stream
    folder = (out / MEMBERS / stream.digest[:2]).absolute()
    path = next(folder.glob(f"{stream.digest}.*"), None)
    if path is None:
        content = stream_bytes(stream)
        with atomic(path := folder / f"{stream.digest}.{extension_of(stream, content)}") as partial:
            partial.write_bytes(content)
    return replace(stream, location=str(path), offset=0, length=None, stamp=stamp(path))
