"""A run's logs. Only their ends ever change, so nothing needs to read or copy a long one whole."""

import json
import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from kinoloom.core.files import atomic, patiently, writing

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Log:
    """A JSON Lines file whose entries each have a `step`. Resuming drops the entries after the checkpoint.

    `read` takes entries in any order. The other methods bisect the file, so its steps must not fall.
    """

    path: Path

    def read(self) -> list[dict[str, Any]]:
        """The entries. A line that a kill or a full disk cut short is left out."""
        return [entry for lines in self.pieces() for line in lines if (entry := entry_in(line))]

    def pieces(self, start: int = 0) -> Iterator[list[bytes]]:
        """The lines from byte `start` on, about a megabyte at a time."""
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(start)
                yield from iter(lambda: file.readlines(_PIECE_BYTES), [])

    def end_of(self, step: float) -> int:
        """How many bytes hold the entries up to `step`. They stay as they are until the log is rewound past it."""
        if not self.path.exists():
            return 0
        with self.path.open("rb") as file:
            _seek_line(file, _bisect(file, step))
            return file.tell()

    def latest(self, step: float = float("inf")) -> dict[str, Any] | None:
        """The last entry up to `step`, if there is one."""
        if not self.path.exists():
            return None
        with self.path.open("rb") as file:
            place = _bisect(file, step)
            return _next_entry(file, place - 1) if place else None

    def at(self, step: int) -> dict[str, Any] | None:
        """The entry of a step, if it has one."""
        entry = self.latest(step)
        return entry if entry and entry["step"] == step else None

    def last_step(self) -> int:
        return entry["step"] if (entry := self.latest()) else 0

    def append(self, entry: dict[str, Any]) -> None:
        with writing(self.path), patiently(lambda: self.path.open("a+b")) as file:
            file.seek(max(file.tell() - 1, 0))
            torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * torn + json.dumps(entry).encode() + b"\n")

    def rewind(self, step: int, source: "Log | None" = None) -> None:
        """Keep only the entries up to `step`: this log's own, or for a branched run, those of `source`."""
        end = (source or self).end_of(step)
        if source is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with writing(self.path), patiently(lambda: self.path.open("ab")) as file:
                file.truncate(end)
            return
        with atomic(self.path) as partial, partial.open("wb") as file:
            for lines in source.pieces():
                if file.tell() == end:
                    break
                file.write(b"".join(lines)[: end - file.tell()])

    def sync(self) -> None:
        with writing(self.path), patiently(lambda: self.path.open("ab")) as file:
            os.fsync(file.fileno())


def entry_in(line: bytes) -> dict[str, Any] | None:
    """A log line's entry, if it is whole. The first release wrote the next entry straight after a torn one."""
    for text in (line, line[line.rfind(b'{"step": ') :]):
        with suppress(ValueError):
            if isinstance(entry := json.loads(text), dict) and "step" in entry:
                return entry
    return None


def _bisect(file: BinaryIO, step: float) -> int:
    """One byte past the start of the last line whose entry is up to `step`, or 0 if there is none."""

    def is_later(place: int) -> bool:
        entry = _next_entry(file, place)
        return entry is None or entry["step"] > step

    return bisect_right(range(file.seek(0, os.SEEK_END)), False, key=is_later)


def _next_entry(file: BinaryIO, place: int) -> dict[str, Any] | None:
    """The first entry on a line that begins at byte `place` or later."""
    _seek_line(file, place)
    return next(filter(None, map(entry_in, file)), None)


def _seek_line(file: BinaryIO, place: int) -> None:
    """Go to the first line that begins at byte `place` or later."""
    file.seek(max(place - 1, 0))
    if place:
        file.readline()
