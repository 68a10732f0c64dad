"""Cache entries on an object store, with those that were used last kept on this node's disk."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kinoloom.engine.cache.store import Store, is_intact, whole_note
from kinoloom.io import storage

_HEADER_BYTES = 1 << 16
_GROUPS = [f"{number:02x}" for number in range(256)]


@dataclass(frozen=True)
class BucketStore(Store):
    """The entries below `url`, named as in a folder. `folder` holds at most `disk_gb` gigabytes of them."""

    url: str
    disk_gb: float
    _listed: dict[str, dict[str, int]] = field(default_factory=dict, compare=False)
    """The entries' sizes, by the first two characters of their keys. One listing answers for a thousand entries."""

    @property
    def location(self) -> str:
        return self.url

    def place(self, key: str) -> str:
        return f"{self.url}/{key[:2]}/{key}.safetensors"

    def __iter__(self) -> Iterator[str]:
        groups = sorted(storage.names_in(self.url).intersection(_GROUPS))
        return (key for sizes in storage.at_once(self._sizes, groups) for key in sorted(sizes))

    def __contains__(self, key: str) -> bool:
        """Whether an entry was there when its group was first listed. An object is never cut short."""
        return key in self._sizes(key[:2])

    def size(self, key: str) -> int:
        return self._sizes(key[:2]).get(key, 0)

    def about(self, key: str) -> dict[str, str] | None:
        size = self.size(key)
        try:
            return whole_note(storage.read_bytes(self.place(key), 0, min(size, _HEADER_BYTES)), size)
        except storage.MissingError:
            return None

    def read(self, key: str) -> bytes | None:
        disk = storage.DiskCache(self.folder, self.disk_gb)
        if (data := disk.get(key)) is None and (data := self.read_stored(key)):
            disk.put(key, data)
        return data

    def read_stored(self, key: str) -> bytes | None:
        try:
            data = storage.read_bytes(self.place(key))
        except storage.MissingError:
            return None
        return data if is_intact(data, self.place(key)) else None

    def remove(self, key: str) -> None:
        storage.remove(self.place(key))
        self._listed.get(key[:2], {}).pop(key, None)

    def _put(self, key: str, header: bytes, payload: memoryview) -> None:
        storage.put_bytes(self.place(key), data := header + payload)
        storage.DiskCache(self.folder, self.disk_gb).put(key, data)
        self._listed.get(key[:2], {})[key] = len(data)

    def _sizes(self, group: str) -> dict[str, int]:
        if group not in self._listed:
            found = storage.objects_in(f"{self.url}/{group}").items()
            entries = ((name, version) for name, version in found if name.endswith(".safetensors"))
            self._listed[group] = {name.removesuffix(".safetensors"): version.size for name, version in entries}
        return self._listed[group]
