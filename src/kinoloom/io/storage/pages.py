"""Many small reads of one version of an object, in few requests."""

from functools import lru_cache

from kinoloom.io.storage.objects import Version, read_bytes

_BYTES_KEPT = 1 << 25


class Pages:
    """Reads byte ranges of an object by fetching whole pages, and keeps recent pages. Threads may share one."""

    def __init__(self, location: str, version: Version, page_bytes: int) -> None:
        self.location, self.size, self.stamp = location, version.size, version.stamp
        self._page_bytes = page_bytes
        self._page = lru_cache(max(_BYTES_KEPT // page_bytes, 2))(lambda n: self._fetch(n * page_bytes, page_bytes))

    def read(self, offset: int, length: int) -> bytes:
        """The range, or as much of it as there is."""
        if length > self._page_bytes:
            return self._fetch(offset, length)
        first, skip = divmod(offset, self._page_bytes)
        head = self._page(first)[skip : skip + length]
        return head + self._page(first + 1)[: length - len(head)] if len(head) < length else head

    def _fetch(self, offset: int, length: int) -> bytes:
        return read_bytes(self.location, offset, max(min(length, self.size - offset), 0), stamp=self.stamp)
