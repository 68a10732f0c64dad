"""Starting on an unchanged source without listing it again.

A listing says which paths it has looked at. While they and the source stay as they were, the index still holds.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from kinoloom.core.files import atomic, digest, file_identity
from kinoloom.core.settings import is_url
from kinoloom.core.source import source_digest
from kinoloom.data.index.scanner.findings import SETTLED_NS
from kinoloom.data.index.scanner.stamps import digest_known, digest_stamps, stamp_of
from kinoloom.io.console import recording_warnings, warn

_WATCH = ContextVar["Watch | None"]("watch", default=None)


def watched(path: str) -> str:
    """Returns `path`, noting that the listing in progress depends on what is there. Call it before looking."""
    if watch := _WATCH.get():
        watch.note(path)
    return path


class Watch:
    """The paths behind an index, kept beside it. `made_from` stands for all else that the index depends on."""

    def __init__(self, index: Path, *made_from: object) -> None:
        self._index, self._path = index, index.with_suffix(".watch")
        self._made_from = digest(source_digest(), *made_from)
        self._stamps: dict[str, str] = {}
        self._warnings: list[str] = []
        self._trusted = True

    def holds(self) -> bool:
        """Whether nothing has changed since `keep`. If so, the listing's warnings are given again."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            kept = json.loads(self._path.read_bytes())
            same = kept["made_from"] == [self._made_from, file_identity(self._index)]
            if same and digest_stamps(kept["paths"], len(kept["paths"])) == kept["stamps"]:
                for warning in kept["warnings"]:
                    warn(warning)
                return True
        return False

    @contextmanager
    def listing(self) -> Iterator[None]:
        """Take note of the paths that are `watched` within the block, and of its warnings."""
        token = _WATCH.set(self)
        try:
            with recording_warnings(self._warnings):
                yield
        finally:
            _WATCH.reset(token)

    def note(self, path: str) -> None:
        if is_url(path):  # only a listing learns how it is reached, which may be by a secret
            self._trusted = False
        if self._trusted and path not in self._stamps:
            self._stamps[path] = stamp_of(path)
            with suppress(OSError):
                stat = os.stat(path)  # noqa: PTH116 (making a Path costs more)
                self._trusted = abs(time.time_ns() - max(stat.st_mtime_ns, stat.st_ctime_ns)) > SETTLED_NS

    def forget(self) -> None:
        """Have the source listed again, as something is now known of its files that their stamps do not show."""
        with suppress(OSError):  # the folder of an index that is up to date may be read-only
            self._path.unlink(missing_ok=True)

    def keep(self, *, final: bool) -> None:
        """Call this once the index is written. It is not `final` while some file is to be tried again."""
        self.forget()
        with suppress(OSError):
            if final and self._trusted:
                kept = {"made_from": [self._made_from, file_identity(self._index)], "warnings": self._warnings}
                paths = {"stamps": digest_known(self._stamps, self._stamps), "paths": list(self._stamps)}
                with atomic(self._path, durable=False) as partial:
                    partial.write_text(json.dumps(kept | paths))
