"""The index: an immutable Arrow table of clips and rejections, mapped from disk so that processes share it."""

import atexit
import json
import os
import secrets
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from fractions import Fraction
from functools import cached_property
from hashlib import sha256
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinoloom.core import rng
from kinoloom.core.errors import KinoloomError
from kinoloom.core.files import PARTIAL_SUFFIX, atomic, check_format, digest, file_identity
from kinoloom.core.settings import is_url
from kinoloom.core.sound import Track
from kinoloom.data.index.clip import TARGET, Caption, Clip, Stream
from kinoloom.io.storage import access
from kinoloom.io.text import legible

FORMAT = 1

_TEXT, _INT, _REAL = pa.string(), pa.int64(), pa.float64()
_FRACTION = pa.struct([("n", _INT), ("d", _INT)])
_TIMING = [("width", _INT), ("height", _INT), ("frames", _INT), ("fps", _FRACTION), ("duration", _FRACTION)]
_TRACK = pa.struct(
    [
        ("rate", _INT),
        ("channels", _INT),
        *((name, _REAL) for name in ("start", "end", "peak", "clipped")),
        ("fault", _TEXT),
    ]
)
_STREAM = pa.struct(
    [
        ("location", pa.binary()),  # a file's name need not be text
        *((name, _TEXT) for name in ("role", "name", "view", "stamp", "digest", "checksum", "amendment", "fault")),
        *[("at_seconds", _REAL), ("offset", _INT), ("length", _INT), *_TIMING, ("gap", _REAL), ("track", _TRACK)],
    ]
)
_CAPTION = pa.struct(
    [("text", _TEXT), ("weight", _REAL), ("style", _TEXT), ("view", _TEXT), ("start_frame", _INT), ("end_frame", _INT)]
)
_SCHEMA = pa.schema(
    [
        *[("id", _TEXT), ("streams", pa.list_(_STREAM)), ("captions", pa.list_(_CAPTION))],
        *[("start", _FRACTION), ("end", _FRACTION), ("fault", _TEXT), ("reason", _TEXT)],
        # The rest repeats the above in flat columns, to compute over all clips at once.
        *_TIMING,
        *[("usable", pa.bool_()), ("captioned", pa.bool_()), ("views", _INT)],
        ("lot", _REAL),  # from 0 to 1: a clip is held out if this is below the recipe's share
        ("content", _INT),  # a hash of all that training takes from the clip
        # Indexes of the first release lack the rest.
        *[("crop", pa.list_(_INT)), ("group", _TEXT)],
        ("scores", pa.list_(pa.struct([("name", _TEXT), ("value", _REAL)]))),
    ],
    metadata={"format": str(FORMAT)},
)
_ROWS_AT_ONCE = 8192
_BYTES_PER_BATCH = 1 << 28
_UNSTORABLE = (UnicodeError, OverflowError, pa.ArrowException)


class Index:
    """A source's clips and rejections, one to a row. Row order is the source's own, and decides that of training."""

    def __init__(self, path: Path) -> None:
        """Any scan may replace the file at `path`, while this goes on showing what it held."""
        self.path = path
        self._copies = {path: file_identity(path)}
        """The files that have held its bytes, and what tells whether they still do."""
        mapped = sys.platform != "win32"  # which cannot replace a file that is mapped
        self._bytes = pa.memory_map(str(path)).read_buffer() if mapped else pa.py_buffer(path.read_bytes())
        self.table = pa.ipc.open_file(self._bytes).read_all()
        check_format(path, int(self.table.schema.metadata[b"format"]), FORMAT)
        for field in _SCHEMA:
            if field.name not in self.table.column_names:
                self.table = self.table.append_column(field, pa.nulls(len(self.table), field.type))

    @classmethod
    def write(cls, path: Path, clips: Iterable[Clip], made_from: str = "") -> "Index":
        rest = iter(clips)
        return cls.join(path, map(tabulate, iter(lambda: list(islice(rest, _ROWS_AT_ONCE)), [])), made_from)

    @classmethod
    def join(
        cls, path: Path, tables: Iterable[pa.Table], made_from: str = "", roots: Mapping[str, str] = {}
    ) -> "Index":
        """Write tables of clips one after another, in few batches, as opening the file costs a seek for each."""
        schema = _SCHEMA.with_metadata({"format": str(FORMAT), "made_from": made_from, "roots": json.dumps(roots)})
        with atomic(path) as partial, partial.open("wb") as sink, pa.ipc.new_file(sink, schema) as file:
            held, size = [], 0
            for table in filter(len, tables):
                held.append(table)
                size += table.nbytes
                if size >= _BYTES_PER_BATCH or len(held) >= 4096:  # each may be a mapping, and those are limited
                    file.write_table(pa.concat_tables(held).combine_chunks())
                    held, size = [], 0
            if held:
                file.write_table(pa.concat_tables(held).combine_chunks())
        return cls(path)

    @property
    def roots(self) -> dict[str, str]:
        """For each folder of its files that the source calls by another name, that name, such as a wdinfo's `root`."""
        return json.loads(self.table.schema.metadata.get(b"roots", b"{}"))

    @classmethod
    def kept(cls, path: Path, made_from: str) -> "Index | None":
        """The index at a path, if it is intact and was made from the same things."""
        try:
            index = cls(path)
        except (OSError, ValueError):
            return None
        return index if index.table.schema.metadata.get(b"made_from") == made_from.encode() else None

    def save(self, path: Path) -> None:
        """Put this index at `path` too, whatever has become of its own file: as a hard link, or else as a copy."""
        try:
            with atomic(path, durable=False) as partial:
                partial.hardlink_to(self.path)
                if file_identity(partial) != self._copies[self.path]:
                    raise FileNotFoundError(self.path)
        except OSError:  # its file has been replaced or is on another disk, or the disk has no links
            with atomic(path) as partial:
                partial.write_bytes(self._bytes)
        self._copies.setdefault(path, file_identity(path))

    def __reduce__(self) -> tuple[Any, ...]:
        # A process that was not forked also needs to know how the streams are reached.
        return _reopen, (self._file(), self._digest, access.table)

    def _file(self) -> Path:
        """A file that holds this index. If none is left, one is written that lasts as long as this process."""
        for path, identity in self._copies.items():
            if path.exists() and file_identity(path) == identity:
                return path
        self.save(path := self.path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}"))
        atexit.register(path.unlink, missing_ok=True)
        return path

    @cached_property
    def _digest(self) -> str:
        return digest(len(self), self.fingerprint(self.column("usable")))

    def __len__(self) -> int:
        return self.table.num_rows

    def __getitem__(self, row: int) -> Clip:
        batches, starts = self._clips
        place = bisect_right(starts, row) - 1
        return _clip(batches[place].slice(row - starts[place], 1).to_pylist()[0])

    def __iter__(self) -> Iterator[Clip]:
        for batch in self._clips[0]:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                yield from map(_clip, batch.slice(start, _ROWS_AT_ONCE).to_pylist())

    @cached_property
    def _clips(self) -> tuple[list[pa.RecordBatch], list[int]]:
        """The batches, and the row that each starts at."""
        batches = self.table.select([field.name for field in fields(Clip)]).to_batches()
        return batches, list(accumulate(map(len, batches), initial=0))

    def column(self, name: str) -> NDArray[Any]:
        """A flat column. The numerator and denominator of a fraction are `fps.n` and `fps.d`."""
        return self.table.select([name.partition(".")[0]]).flatten()[name].to_numpy()

    def items(self, column: str) -> tuple[NDArray[np.int64], pa.Table]:
        """The items of a column of lists, such as `captions`, as a table, and the row that each belongs to."""
        import pyarrow.compute as pc

        lists = self.table[column]
        structs = pc.list_flatten(lists)
        return pc.list_parent_indices(lists).to_numpy(), pa.table(structs.flatten(), names=structs.type.names)

    def streams(self, role: str) -> tuple[NDArray[np.int64], pa.Table]:
        """Every stream of a role as a flat table, and the row of the clip that each belongs to."""
        import pyarrow.compute as pc

        rows, table = self.items("streams")
        chosen = pc.equal(table["role"], role).to_numpy()
        return rows[chosen], table.flatten() if chosen.all() else table.flatten().filter(chosen)  # a filter copies

    def count(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many times each row of the index occurs in `rows`, such as those that `streams` returns."""
        return np.bincount(rows, minlength=len(self))

    def fingerprint(self, rows: NDArray[np.bool_]) -> str:
        """A hash of the content and order of some clips, wherever they are stored and whatever they are called."""
        return sha256(self.column("content")[rows].tobytes()).hexdigest()[:32]


def _reopen(path: Path, expected: str, stores: access.Table) -> Index:
    access.table.update(stores)
    if (index := Index(path))._digest != expected:
        raise KinoloomError(f"Another scan replaced the index {path} just as a worker opened it; run again.")
    return index


def tabulate(clips: list[Clip]) -> pa.Table:
    """Clips as rows of an index. One that Arrow cannot hold becomes a rejection."""
    try:
        return pa.Table.from_pylist(list(map(_row, clips)), _SCHEMA)
    except _UNSTORABLE:
        if len(clips) > 1:
            return pa.concat_tables([tabulate(clips[: len(clips) // 2]), tabulate(clips[len(clips) // 2 :])])
    name = clips[0].id
    reason = f"{name} has a name or caption that is not Unicode, or a number out of range; correct it."
    return pa.Table.from_pylist([_row(Clip(name, fault="malformed", reason=reason))], _SCHEMA)


def lot_of(name: str) -> float:
    """A number from 0 to 1 for the clips that share a group, a file or an id."""
    return rng.key(name) / 2**63


def _ratio(value: Fraction) -> dict[str, int]:
    return {"n": value.numerator, "d": value.denominator}


def _plain(item: Any) -> dict[str, Any]:
    return {name: _ratio(value) if type(value) is Fraction else value for name, value in vars(item).items()}


def _exact(row: dict[str, Any]) -> dict[str, Any]:
    return {name: Fraction(value["n"], value["d"]) if type(value) is dict else value for name, value in row.items()}


def _is_file(stream: Stream) -> bool:
    return stream.length is None and not is_url(stream.location)


def _name(stream: Stream, clip: Clip) -> object:
    """A stream's identity wherever it is stored. A shard member's digest will not do, as it may be from an ETag."""
    return stream.digest if stream.length is None else (clip.id, stream.length, stream.frames)


def _stored_caption(caption: Caption) -> dict[str, Any]:
    """A caption as the index stores it. These keys are hashed into every run's fingerprint, so they never change."""
    frames = {"start_frame": caption.start_frame, "end_frame": caption.end_frame}
    return {"text": caption.text, "weight": caption.weight, "style": caption.style, "view": caption.view, **frames}


def _stored_track(track: Track | None) -> dict[str, Any] | None:
    return None if track is None else vars(track) | {"fault": legible(track.fault)}


def _caption(row: dict[str, Any]) -> Caption:
    frames = {"start_frame": row["start_frame"], "end_frame": row["end_frame"]}
    return Caption(text=row["text"], weight=row["weight"], style=row["style"], view=row["view"], **frames)


def _row(clip: Clip) -> dict[str, Any]:
    """A clip as a row. Bytes in a file name that are not text stay in its location, and are escaped elsewhere."""
    usable = not clip.fault
    target = clip.target if usable else Stream("")
    width, height = clip.size if usable else (0, 0)
    row = _plain(clip) | {
        "id": legible(clip.id),
        "reason": legible(clip.reason),
        "streams": [
            _plain(each)
            | {"location": os.fsencode(each.location), "fault": legible(each.fault), "track": _stored_track(each.track)}
            for each in clip.streams
        ],
        "captions": list(map(_stored_caption, clip.captions)),
        "scores": [{"name": name, "value": value} for name, value in clip.scores],
    }
    content = [(each.role, each.name, each.view, each.at_seconds, _name(each, clip)) for each in clip.streams]
    return row | {
        "width": width,
        "height": height,
        "frames": target.frames,
        "fps": _ratio(target.fps),
        "duration": _ratio(clip.duration if usable else Fraction(0)),
        "usable": usable,
        "captioned": any(caption.text for caption in clip.captions),
        "views": len(clip.having(TARGET)),
        "lot": lot_of(clip.group or (target.digest if usable and _is_file(target) else clip.id)),
        "content": int(digest(content, row["captions"], row["start"], row["end"], *filter(None, [clip.crop]))[:15], 16),
    }


def _stream(row: dict[str, Any]) -> Stream:
    row["location"] = os.fsdecode(row["location"])
    track = row.pop("track", None)
    return Stream(**_exact(row), track=track and Track(**track))


def _clip(row: dict[str, Any]) -> Clip:
    row["streams"] = tuple(map(_stream, row["streams"]))
    row["captions"] = tuple(map(_caption, row["captions"]))
    row["crop"], row["group"] = row["crop"] and tuple(row["crop"]), row["group"] or ""
    row["scores"] = tuple((each["name"], each["value"]) for each in row["scores"] or ())
    return Clip(**_exact(row))
