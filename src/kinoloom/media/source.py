"""Opening a path, URL or bytes, and keeping faults of the storage apart from faults of the file."""

import errno
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kinoloom import storage
from kinoloom.errors import InputError, UnusableError

Source = str | Path | bytes


class File:
    """An open source whose reads never raise.

    Decoders swallow I/O errors or call them bad data. So a failed read looks like the end of the file to them, and
    `open_source` raises the error itself in place of whatever they concluded.
    """

    def __init__(self, raw: BinaryIO, label: str, path: Path | None = None) -> None:
        self.label = label
        self.path = path
        self.size = raw.seek(0, os.SEEK_END)
        self.outage: Exception | None = None
        self._raw = raw

    def read_at(self, offset: int, count: int) -> bytes:
        if self.outage or offset >= self.size:
            return b""
        try:
            self._raw.seek(offset)
            return self._raw.read(min(count, self.size - offset))
        except Exception as error:  # Network clients have errors of their own that are not OSErrors.
            self.outage = error
            return b""


def label(source: Source) -> str:
    """What messages call a source."""
    return f"The {len(source):,}-byte file" if isinstance(source, bytes) else storage.redact(str(source))


def local_path(source: Source) -> Path | None:
    if not isinstance(source, str | Path | bytes):
        raise InputError(f"The source is of type {type(source).__name__}; give a path, a URL or bytes.")
    return None if isinstance(source, bytes) or "://" in str(source) else Path(source)


@contextmanager
def open_source(source: Source) -> Iterator[File]:
    path = local_path(source)
    if isinstance(source, bytes):
        raw: BinaryIO = io.BytesIO(source)
    else:
        raw = _open_path(path) if path else _open_url(str(source))
    with raw:
        file = File(raw, label(source), path)
        if file.size == 0:
            raise UnusableError("empty", f"{file.label} is empty; copy it again or remove it.")
        try:
            yield file
        finally:
            if file.outage:
                raise file.outage from None


def _open_path(path: Path) -> BinaryIO:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise UnusableError("not a file", f"{path} is not a regular file; give a video or an image.")
        return path.open("rb")
    except PermissionError:
        raise UnusableError("no permission", f"{path} may not be read by this user; change its permissions.") from None
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
            raise _missing(path) from None
        raise


def _open_url(url: str) -> BinaryIO:
    try:
        return io.BytesIO(storage.read_bytes(url))
    except storage.MissingError:
        raise _missing(storage.redact(url)) from None


def _missing(item: str | Path) -> UnusableError:
    return UnusableError("missing", f"{item} does not exist; check the path.")
