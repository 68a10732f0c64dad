"""The index: an immutable Arrow table of clips and rejections, mapped from disk so that processes share it."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from fractions import Fraction
from functools import cached_property
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinoloom import rng
from kinoloom.data.clip import TARGET, Caption, Clip, Stream
from kinoloom.files import atomic, check_format, digest
from kinoloom.settings import is_url

FORMAT = 1

_TEXT, _INT, _REAL = pa.string(), pa.int64(), pa.float64()
_FRACTION = pa.struct([("n", _INT), ("d", _INT)])
_TIMING = [("width", _INT), ("height", _INT), ("frames", _INT), ("fps", _FRACTION), ("duration", _FRACTION)]
_STREAM = pa.struct(
    [
        *((name, _TEXT) for name in ("location", "role", "name", "view", "stamp", "digest", "fault")),
        *[("at_seconds", _REAL), ("offset", _INT), ("length", _INT), *_TIMING],
    ]
)
_CAPTION = pa.struct(
    [("text", _TEXT), ("weight", _REAL), ("style", _TEXT), ("view", _TEXT), ("start_frame", _INT), ("end_frame", _INT)]
)
_SCHEMA = pa.schema(
    [
        *[("id", _TEXT), ("streams", pa.list_(_STREAM)), ("captions", pa.list_(_CAPTION))],
        *[("start", _FRACTION), ("end", _FRACTION), ("fault", _TEXT), ("reason", _TEXT)],
        # The rest repeats the above in flat columns, for arithmetic over all clips at once.
        *_TIMING,
        *[("usable", pa.bool_()), ("captioned", pa.bool_()), ("views", _INT), ("lot", _REAL), ("content", _INT)],
    ],
    metadata={"format": str(FORMAT)},
)
_ROWS_PER_BATCH = 8192


class Index:
    """Row order is the source's own, and decides the order of training."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        check_format(path, int(self.table.schema.metadata[b"format"]), FORMAT)

    @classmethod
    def write(cls, path: Path, clips: Iterable[Clip]) -> "Index":
        rows = map(_row, clips)
        with atomic(path) as partial, pa.ipc.new_file(str(partial), _SCHEMA) as file:
            while batch := list(islice(rows, _ROWS_PER_BATCH)):
                file.write_batch(pa.RecordBatch.from_pylist(batch, _SCHEMA))
        return cls(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.path,)

    def __len__(self) -> int:
        return self.table.num_rows

    def __getitem__(self, row: int) -> Clip:
        return _clip(self._clips.slice(row, 1).to_pylist()[0])

    def __iter__(self) -> Iterator[Clip]:
        for batch in self._clips.to_batches():
            yield from map(_clip, batch.to_pylist())

    @cached_property
    def _clips(self) -> pa.Table:
        return self.table.select([field.name for field in fields(Clip)])

    def column(self, name: str) -> NDArray[Any]:
        """A flat column. The numerator and denominator of a fraction are `fps.n` and `fps.d`."""
        return self.table.select([name.partition(".")[0]]).flatten()[name].to_numpy()

    def streams(self, role: str) -> tuple[NDArray[np.int64], pa.Table]:
        """Every stream of a role as a flat table, and the row of the clip that each belongs to."""
        import pyarrow.compute as pc

        table = pa.Table.from_struct_array(pc.list_flatten(self.table["streams"])).flatten()
        chosen = pc.equal(table["role"], role)
        return pc.list_parent_indices(self.table["streams"]).filter(chosen).to_numpy(), table.filter(chosen)

    def fingerprint(self, rows: NDArray[np.bool_]) -> str:
        """Names the content and order of some clips, wherever they are stored and whatever they are called."""
        return sha256(self.column("content")[rows].tobytes()).hexdigest()[:32]


def _plain(item: Any) -> dict[str, Any]:
    return {
        name: {"n": value.numerator, "d": value.denominator} if type(value) is Fraction else value
        for name, value in vars(item).items()
    }


def _exact(row: dict[str, Any]) -> dict[str, Any]:
    return {name: Fraction(value["n"], value["d"]) if type(value) is dict else value for name, value in row.items()}


def _row(clip: Clip) -> dict[str, Any]:
    row = _plain(clip) | {"streams": list(map(_plain, clip.streams)), "captions": list(map(vars, clip.captions))}
    usable = not clip.fault
    target = clip.target if usable else Stream("")
    duration = clip.duration if usable else Fraction(0)
    content = [(each.role, each.name, each.view, each.at_seconds, each.digest) for each in clip.streams]
    remote = target.length is not None or is_url(target.location)
    return (
        row
        | {
            "width": target.width,
            "height": target.height,
            "frames": target.frames,
            "fps": {"n": target.fps.numerator, "d": target.fps.denominator},
            "duration": {"n": duration.numerator, "d": duration.denominator},
            "usable": usable,
            "captioned": any(caption.text for caption in clip.captions),
            "views": len(clip.having(TARGET)),
            "lot": rng.key(clip.id if remote else target.digest) / 2**63,  # decides the held-out split
            "content": int(digest(content, row["captions"], row["start"], row["end"])[:15], 16),
        }
    )


def _clip(row: dict[str, Any]) -> Clip:
    streams = tuple(Stream(**_exact(stream)) for stream in row["streams"])
    captions = tuple(Caption(**caption) for caption in row["captions"])
    return Clip(**_exact(row) | {"streams": streams, "captions": captions})
