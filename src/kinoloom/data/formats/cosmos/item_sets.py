"""Cosmos's item folders: a pickle for each item, in some layouts with a video or an image beside it."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.settings import locate
from kinoloom.io import pickles, storage

_META = "meta_info.json"


class ItemFolder:
    """A folder on disk or on an object store. It is listed once."""

    def __init__(self, path: str | Path, access: storage.Access) -> None:
        self.path = storage.register(locate(str(path)), access).rstrip("/")

    @cached_property
    def names(self) -> frozenset[str]:
        files, path = storage.filesystem(self.path)
        return frozenset(each[len(path) + 1 :] for each in storage.retry(lambda: files.find(path), self.path))

    @cached_property
    def videos(self) -> list[str]:
        """Each video's path in the folder, without its suffix, in order."""
        return sorted(name.removesuffix(".mp4") for name in self.names if name.endswith(".mp4"))

    @cached_property
    def numbered(self) -> list[str]:
        """`000000`, `000001`…, as many as `meta_info.json` says, or else up to the highest pickle's."""
        if _META in self.names:
            try:
                length = json.loads(self.read(_META))["length"]
                if not 0 <= length <= 10**6:
                    raise ValueError(length)
                return [f"{number:06d}" for number in range(length)]
            except (ValueError, LookupError, TypeError):
                raise InputError(f'{self.path}/{_META} gives no length; write it like {{"length": 32}}.') from None
        stems = [name[:6] for name in self.names if name[6:] == ".pkl" and name[:6].isdecimal()]
        return [f"{number:06d}" for number in range(max(map(int, stems), default=-1) + 1)]

    def read(self, name: str) -> bytes:
        if name not in self.names:
            raise UnusableError("missing", f"{self.path}/{name} does not exist; add it, or leave its item out.")
        return storage.read_bytes(f"{self.path}/{name}")

    def item(self, stem: str) -> dict[str, Any]:
        """An item's pickle, read without running code. Raises `UnusableError`."""
        name = f"{self.path}/{stem}.pkl"
        item = pickles.load(self.read(f"{stem}.pkl"), name)
        if not isinstance(item, dict) or not isinstance(item.get("prompt"), str):
            raise UnusableError("no prompt", f"{name} holds no dict with a `prompt`; write it again.")
        return item

    def opening(self, stem: str, item: dict[str, Any]) -> str:
        """The name of the video or image that an extension item continues."""
        name = f"{stem}.{item.get('ext')}"
        if name not in self.names:
            raise UnusableError("missing", f"{self.path}/{stem}.pkl has no `ext` that names a file beside it; add one.")
        return name


def index_range(length: int, start: int, end: int | None, item: str) -> range:
    """The indices from `start` up to `end`, or up to the last."""
    if not length:
        raise InputError(f"{item} holds no items; check the path.")
    stop = length if end is None else end
    if not 0 <= start < stop <= length:
        raise InputError(f"{item} has items 0 to {length - 1}, not {start} to {stop - 1}; give a range within them.")
    return range(start, stop)
