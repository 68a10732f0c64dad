"""Opening a path, URL or bytes, and keeping faults of the storage apart from faults of the file."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.files import stamp
from kinoloom.core.settings import is_url
from kinoloom.io import storage

Source = str | Path | bytes

_PAGE_BYTES = 1 << 19  # About what a store sends in the time that it takes to begin an answer.


@dataclass
class File:
    """An open source whose reads never raise.

    Decoders swallow I/O errors and Ctrl-C, or call them bad data. So a failed read looks like the end of the file to
    them, and `open_source` raises the error itself in place of whatever they concluded.
    """

    label: str
    size: int
    _read: Callable[[int, int], bytes]
    version: str = ""
    """Names the place and state of a file or object. Bytes have none."""
    remote: bool = False
    outage: BaseException | None = None

    def read_at(self, offset: int, count: int) -> bytes:
        if self.outage or offset >= self.size:
            return b""
        try:
            return self._read(offset, min(count, self.size - offset))
        except BaseException as error:
            self.outage = error
            return b""


def label(source: Source) -> str:
    """The name of a source in messages."""
    return f"The {len(source):,}-byte file" if isinstance(source, bytes) else storage.redact(str(source))


def local_path(source: Source) -> Path | None:
    if not isinstance(source, str | Path | bytes):
        raise InputError(f"The source is of type {type(source).__name__}; give a path, a URL or bytes.")
    return None if isinstance(source, bytes) or is_url(str(source)) else Path(source)


@contextmanager
def open_source(source: Source, name: str) -> Iterator[File]:
    with ExitStack() as opened:
        if isinstance(source, bytes):
            file = File(name, len(source), lambda offset, count: source[offset : offset + count])
        elif path := local_path(source):
            raw = opened.enter_context(_open_path(path))
            file = File(name, raw.seek(0, os.SEEK_END), partial(_read_at, raw), f"{path}:{stamp(path)}")
        else:
            file = _open_url(str(source), name)
        if file.size == 0:
            raise UnusableError("empty", f"{name} is empty; copy it again or remove it.")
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
    except PermissionError as error:
        raise UnusableError("no permission", f"{path} may not be read by this user; change its permissions.") from error
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
            raise _missing(path) from None
        raise


def _read_at(raw: BinaryIO, offset: int, count: int) -> bytes:
    raw.seek(offset)
    return raw.read(count)


def _open_url(url: str, name: str) -> File:
    try:
        version = storage.version(url)
    except storage.MissingError:
        raise _missing(name) from None
    pages = storage.Pages(url, version, _PAGE_BYTES if version.ranges else max(version.size, 1))
    return File(name, version.size, pages.read, f"{url}:{version.stamp}", remote=True)


def _missing(item: str | Path) -> UnusableError:
    return UnusableError("missing", f"{item} does not exist; check the path.")
