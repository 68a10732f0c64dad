"""Indexes for nodes that share no disk: passed from rank 0 to the others, and kept on a store for an empty disk."""

import os
import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kinoloom.core.files import atomic, digest_file, stamp, user_cache
from kinoloom.core.workers import Ranks
from kinoloom.io import storage

_BYTES_AT_ONCE = 1 << 26


def spread(path: Path, ranks: Ranks) -> None:
    """Give rank 0's file to each rank that sees another at `path`, or none. On a shared disk nothing is read."""
    seen = ranks.gather(stamp(path) if path.exists() else None)
    if len(set(seen)) == 1:
        return
    wanted = ranks.on_rank0(partial(digest_file, path))
    lacks = seen[ranks.rank] != seen[0] and not (path.exists() and digest_file(path) == wanted)
    if not any(ranks.gather(lacks)):
        return
    with ExitStack() as stack:
        source = stack.enter_context(path.open("rb")) if ranks.rank == 0 else None
        sink = stack.enter_context(stack.enter_context(atomic(path)).open("wb")) if lacks else None
        while data := ranks.on_rank0(lambda: source and source.read(_BYTES_AT_ONCE)):
            if sink:
                sink.write(data)


@dataclass(frozen=True)
class Backup:
    """Copies of the files below `folder` at `url`, or none without one. Their reader checks that they are current."""

    folder: Path
    url: str | None

    def keep(self, path: Path) -> None:
        if self.url:
            with suppress(storage.DeniedError):  # a cache that cannot be written still serves
                storage.upload(path, self._place(path))

    def restore(self, path: Path) -> None:
        """Fetch a file from the store. If there is none at all, take the one left by a scan that had no recipe."""
        if self.url:
            with (
                suppress(storage.MissingError, storage.ChangedError),
                storage.open_object(self._place(path)) as source,
                atomic(path, durable=False) as copy,
                copy.open("wb") as sink,
            ):
                shutil.copyfileobj(source, sink, _BYTES_AT_ONCE)
        if not path.exists() and os.access(left := user_cache("index") / path.relative_to(self.folder), os.R_OK):
            with atomic(path, durable=False) as copy:
                shutil.copyfile(left, copy)

    def _place(self, path: Path) -> str:
        return f"{self.url}/{path.relative_to(self.folder).as_posix()}"
