"""A disk cache of bytes fetched from a store, held to a size by dropping the least recently used."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kinoloom.core.files import atomic, digest
from kinoloom.io.storage.access import lookup

_SUFFIX = ".range"
_AFTER_EVICTION = 0.8  # Making room lists the folder, so make plenty.


@dataclass(frozen=True)
class DiskCache:
    """A folder of checksummed entries, which any number of processes may share. If it fails, it holds nothing."""

    folder: Path
    gigabytes: float

    def get(self, key: str) -> bytes | None:
        path = self.folder / (key + _SUFFIX)
        with suppress(OSError), path.open("rb") as file:
            checksum, data = file.read(4), file.read()
            if checksum == _checksum(data):
                os.utime(path)
                return data
        return None

    def put(self, key: str, data: bytes) -> None:
        with suppress(OSError):
            _keep(self.folder / (key + _SUFFIX), _checksum(data) + data, int(self.gigabytes * 1e9))


def cached(location: str, identity: object, fetch: Callable[[], bytes]) -> bytes:
    """The result of `fetch`, from the location's disk cache if it has one. If the cache fails, it is fetched."""
    access = lookup(location)[0]
    if access.disk_cache is None:
        return fetch()
    disk, key = DiskCache(Path(access.disk_cache), access.disk_cache_gb), digest(location, identity)
    if (data := disk.get(key)) is None:
        disk.put(key, data := fetch())
    return data


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data, 1).to_bytes(4)


def _keep(path: Path, entry: bytes, limit: int) -> None:
    from filelock import FileLock

    if len(entry) > limit:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    counter = path.with_name("kinoloom.tally")
    with FileLock(path.with_name("kinoloom.lock"), timeout=10):
        try:
            used = int(counter.read_text())
        except (OSError, ValueError):
            used = limit
        if used + len(entry) > limit:
            used = _evict(path.parent, int(limit * _AFTER_EVICTION) - len(entry))
        counter.write_text(str(used + len(entry)))  # first, so that a kill leaves it too high and never too low
        with atomic(path, durable=False) as partial:
            partial.write_bytes(entry)


def _evict(folder: Path, target: int) -> int:
    entries = [(path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")]
    used = sum(stat.st_size for stat, _ in entries)
    for stat, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
        if used <= target:
            break
        path.unlink()
        used -= stat.st_size
    return used
