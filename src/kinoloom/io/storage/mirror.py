"""A folder on an object store, with a copy on this node's disk that programs read and write as plain files.

Each file is the object of the same name, but for a log, which is only ever appended to or cut short. That is kept in
pieces, `metrics.jsonl`, `metrics.jsonl.000001` and so on, and only its last piece is ever uploaded again.
"""

import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from kinoloom.core import files
from kinoloom.io.storage.folders import objects_in, put_bytes, remove
from kinoloom.io.storage.objects import ChangedError, at_once, read_bytes, version
from kinoloom.io.storage.retries import MissingError
from kinoloom.io.storage.transfers import download, upload

_LOG_PIECE_BYTES = 1 << 18
"""A log's last piece grows until it has this size. It ends where the file did, and so between two records."""
_LOG = re.compile(r"(?P<name>[^/]+\.jsonl|tensorboard/.*?)(\.(?P<piece>\d{6}))?")
_URL_FILE, _LEDGER_FILE, _LOCK_FILE = ".url", ".ledger.json", ".lock"

Entry = dict[str, Any]
"""A file when it last matched the store: its `stamp`, the stamps of its `objects`, and the size and CRC-32 of each."""


def local_folder(url: str) -> Path:
    """Where this node keeps what it holds of a URL. The folder has the URL's own last name."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kinoloom", "stores")
    root, url = Path(os.environ.get("KINOLOOM_DISK_CACHE") or usual).absolute(), url.rstrip("/")
    return root / files.digest(url)[:16] / files.legal_name(url.rpartition("/")[2])


@dataclass(frozen=True)
class Mirror:
    """The local copy of the folder at `url`. A ledger beside it tells what has changed on either side.

    Its methods take patterns of names: `*.json` is each such file at the top, and `samples/*` is everything at any
    depth below that folder. One that begins with `!` leaves a name out. Hidden files are never copied.
    """

    url: str
    folder: Path

    @classmethod
    def at(cls, url: str) -> "Mirror":
        mirror = cls(url.rstrip("/"), local_folder(url))
        if cls.holding(mirror.folder) is None:
            files.write_text(mirror.folder.with_name(_URL_FILE), mirror.url)
        return mirror

    @classmethod
    def holding(cls, folder: Path) -> "Mirror | None":
        """The mirror whose local copy is `folder`, if it is one."""
        with suppress(OSError, ValueError):
            url = folder.with_name(_URL_FILE).read_text("utf-8")
            if local_folder(url).parts[-2:] == folder.absolute().parts[-2:]:
                return cls(url, folder)
        return None

    def pull(self, patterns: Sequence[str], *, keep_own: bool = False) -> None:
        """Make the local files what the store has. With `keep_own`, what is yet to be pushed stays."""
        with self._ledger() as ledger:
            stored, held = self._stored(patterns), self._held(patterns)

            def fetch(name: str) -> None:
                with suppress(MissingError):  # it has been removed since the listing
                    ledger[name] = _again_if_changed(lambda: self._fetch(name, stored[name], ledger.get(name, {})))

            def is_current(name: str) -> bool:
                entry = ledger.get(name, {})
                return (
                    entry.get("objects") == stored[name] and name in held and (keep_own or entry["stamp"] == held[name])
                )

            at_once(fetch, [name for name in stored if not is_current(name)])
            for name in {*held, *_among(ledger, patterns)} - stored.keys():
                if ledger.pop(name, None) or not keep_own:
                    remove(str(self.folder / name))
                    if "/" in name:
                        with suppress(OSError):  # it is not empty yet
                            (self.folder / name).parent.rmdir()

    def push(self, patterns: Sequence[str], *, removals: bool = False) -> None:
        """Upload what has changed here. With `removals`, what was deleted here is deleted on the store too.

        Files go one by one, in the order of the first pattern that each matches and then the oldest first, and removals
        come last. So a caller can tell what a kill may leave on the store.
        """
        with self._ledger() as ledger:
            held = self._held(patterns)
            for name in dict.fromkeys(name for pattern in patterns for name in _among(held, [pattern])):
                if ledger.get(name, {}).get("stamp") != held[name]:
                    with suppress(FileNotFoundError):  # it has been removed since the listing
                        ledger[name] = {"stamp": held[name], **self._send(name, ledger.get(name, {}))}
            if removals:
                for name in set(_among(ledger, patterns)) - held.keys():
                    self._remove(name, range(len(ledger[name]["objects"])))
                    del ledger[name]

    def _fetch(self, name: str, objects: list[str], before: Entry) -> Entry:
        path = self.folder / name
        if not _LOG.fullmatch(name):
            download(self._object(name), path)
            with path.open("rb") as file:
                return {"stamp": files.stamp(path), "objects": objects, "sums": [measure(file)]}
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.writing(path), files.patiently(lambda: path.open("a+b")) as file:
            same = [ours == theirs for ours, theirs in zip(before.get("objects", ()), objects, strict=False)]
            sums = _still_held(file, before.get("sums", [])[: [*same, False].index(False)])
            file.truncate(sum(size for size, _ in sums))
            for first in range(len(sums), len(objects), 16):
                for data in at_once(read_bytes, (self._object(name, n) for n in range(len(objects))[first:][:16])):
                    file.write(data)
                    sums.append([len(data), zlib.crc32(data)])
        return {"stamp": files.stamp(path), "objects": objects, "sums": sums}

    def _send(self, name: str, before: Entry) -> Entry:
        path, objects, sums = self.folder / name, before.get("objects", []), before.get("sums", [])
        with files.patiently(lambda: path.open("rb")) as file:
            if not _LOG.fullmatch(name):
                if (now := [measure(file)]) != sums:
                    upload(path, self._object(name))
                    objects = [version(self._object(name)).stamp]
                return {"objects": objects, "sums": now}
            kept = _still_held(file, sums if sums and sums[-1][0] >= _LOG_PIECE_BYTES else sums[:-1])
            file.seek(sum(size for size, _ in kept))
            data = file.read()
        if kept and not data:
            self._remove(name, range(len(kept), len(objects)))
            return {"objects": objects[: len(kept)], "sums": kept}
        last = self._object(name, len(kept))
        self._remove(name, range(len(kept) + 1, len(objects)))
        put_bytes(last, data)
        return {"objects": [*objects[: len(kept)], version(last).stamp], "sums": [*kept, [len(data), zlib.crc32(data)]]}

    def _remove(self, name: str, pieces: range) -> None:
        for piece in reversed(pieces):  # so that those which a kill leaves have no gap
            remove(self._object(name, piece))

    def _object(self, name: str, piece: int = 0) -> str:
        return f"{self.url}/{name}.{piece:06d}" if piece else f"{self.url}/{name}"

    def _stored(self, patterns: Sequence[str]) -> dict[str, list[str]]:
        """The stamps of each file's objects, in order."""

        def listed(folder: str) -> dict[str, str]:
            found = objects_in(f"{self.url}/{folder}".rstrip("/"), deep=bool(folder))
            return {f"{folder}/{name}".lstrip("/"): each.stamp for name, each in found.items()}

        found = defaultdict(list)
        for name, stamp in sorted(each for some in at_once(listed, _folders(patterns)) for each in some.items()):
            found[log["name"] if (log := _LOG.fullmatch(name)) else name].append(stamp)
        return {name: found[name] for name in _among(found, patterns)}

    def _held(self, patterns: Sequence[str]) -> dict[str, str]:
        """The stamp of each local file, the oldest first."""
        paths = (path for each in _folders(patterns) for path in (self.folder / each).glob("**/*" if each else "*"))
        found = []
        for name in _among((path.relative_to(self.folder).as_posix() for path in paths), patterns):
            with suppress(FileNotFoundError):
                if (path := self.folder / name).is_file():
                    found.append((path.stat().st_mtime_ns, name, files.stamp(path)))
        return {name: stamp for _, name, stamp in sorted(found)}

    @contextmanager
    def _ledger(self) -> Iterator[dict[str, Entry]]:
        """The ledger, to read and change while this node's other processes and threads wait."""
        from filelock import FileLock

        path = self.folder.with_name(_LEDGER_FILE)
        with FileLock(self.folder.with_name(_LOCK_FILE)):
            try:
                before = dict(json.loads(path.read_bytes()))
            except (OSError, ValueError, TypeError):  # everything is then fetched again
                before = {}
            ledger = dict(before)
            try:
                yield ledger
            finally:
                if ledger != before:
                    files.write_text(path, json.dumps(ledger))


def measure(file: IO[bytes]) -> list[int]:
    """The size and CRC-32 of the rest of a file."""
    size = crc = 0
    while chunk := file.read(1 << 25):
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return [size, crc]


def _still_held(file: IO[bytes], sums: list[list[int]]) -> list[list[int]]:
    """Those of a log's pieces that a file still begins with. If it holds one, it holds all before it."""
    starts = [0, *accumulate(size for size, _ in sums)]
    for count in range(len(sums), 0, -1):
        file.seek(starts[count - 1])
        data = file.read(sums[count - 1][0])
        if [len(data), zlib.crc32(data)] == sums[count - 1]:
            return sums[:count]
    return []


def _again_if_changed(fetch: Callable[[], Entry]) -> Entry:
    """A running job may replace an object between two of the requests that read it."""
    with suppress(ChangedError):
        return fetch()
    return fetch()


def _folders(patterns: Sequence[str]) -> list[str]:
    return sorted({pattern.rpartition("/")[0] for pattern in patterns})


def _among(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The names that match a pattern. One that is hidden, or that could lead out of the folder, matches none."""
    return [
        name
        for name in names
        if not re.search(r"(^|/)(\.|/|$)|[\\:]", name)
        and f"!{name}" not in patterns
        and any(("/" in name) == ("/" in pattern) and fnmatchcase(name, pattern) for pattern in patterns)
    ]
