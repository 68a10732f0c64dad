"""Atomic writes, names that every system accepts, and the stamps and hashes that tell when something has changed."""

import hashlib
import json
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path, PurePath
from stat import S_ISDIR
from typing import Any, TypeVar

from kinoloom.core.errors import InputError

Result = TypeVar("Result")

PARTIAL_SUFFIX = ".partial"

_WAITS_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 2, 3, 4) if sys.platform == "win32" else ()
_ILLEGAL = re.compile(r'[\0-\x1f<>:"/\\|?*]|[. ]$')
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, which becomes `path` if the block succeeds.

    A durable file also survives a power cut. Files that are checked when read, and can be made again, need not.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            yield partial
            if durable:
                with patiently(lambda: partial.open("rb+")) as file:
                    os.fsync(file.fileno())
            patiently(lambda: partial.replace(path))
    finally:
        with suppress(OSError):  # on a read-only disk, even removing what is not there fails
            partial.unlink()


def patiently(work: Callable[[], Result]) -> Result:
    """Open, move or remove a file, waiting up to ten seconds for another program to let go of it.

    Windows denies these while a virus scanner, a browser or a sync client has the file open. Other systems never wait.
    """
    for seconds in _WAITS_SECONDS:
        with suppress(PermissionError):
            return work()
        time.sleep(seconds)
    return work()


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Name `path` in a failed write's error, which otherwise names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename).endswith(PARTIAL_SUFFIX)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def legal_name(name: str) -> str:
    """A file name from a user's text, changed only as far as Windows needs: `a:b` to `a_b`, and `aux` to `_aux`."""
    name = _ILLEGAL.sub("_", name)
    return f"_{name}" if _DEVICE.match(name) else name


def with_slashes(location: str) -> str:
    """A path with `/` between its parts on every system, so that it splits and sorts as a URL does."""
    return location.replace(os.sep, "/")


def entries_of(folder: Path) -> list[Path]:
    """A folder's entries in the same order on every system. Sorting the paths themselves ignores case on Windows."""
    return sorted(folder.iterdir(), key=lambda entry: entry.name)


def stamp(path: str | Path) -> str:
    """The size, inode and times of a file, or of a folder's files. Content cannot change while these stay the same."""
    stat = os.stat(path)  # noqa: PTH116 (making a Path costs more, and this is asked of millions)
    if S_ISDIR(stat.st_mode):
        return digest([(file.name, stamp(file)) for file in _files_in(Path(path))])
    return f"{stat.st_size}:{stat.st_ino}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def file_identity(path: Path) -> str:
    """A `stamp` without the time that a hard link changes, for a file that is replaced and never edited."""
    return stamp(path).rpartition(":")[0]


def digest_file(path: str | Path) -> str:
    """A hash of a file's content, or of the content and order of a folder's files."""
    if Path(path).is_dir():
        return digest([digest_file(file) for file in _files_in(Path(path))])
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _files_in(folder: Path) -> list[Path]:
    return [file for file in entries_of(folder) if file.is_file() and not file.name.startswith(".")]


def digest(*parts: Any) -> str:
    """A 128-bit hash of JSON values, fractions, paths and ranges, which is the same in every release.

    Any other object raises `TypeError`: its text would change with its class's name or fields, and the hash with it.
    """
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_stored).encode()).hexdigest()[:32]


def _stored(value: object) -> str:
    match value:
        case Fraction(numerator=numerator, denominator=denominator):
            return f"{numerator}" if denominator == 1 else f"{numerator}/{denominator}"
        case PurePath():
            return os.fspath(value)
        case range(start=start, stop=stop, step=step):
            return f"range({start}, {stop})" if step == 1 else f"range({start}, {stop}, {step})"
    raise TypeError(f"A value of type {type(value).__name__} has no stored form to hash; pass it as JSON values.")


def user_cache(name: str) -> Path:
    """A folder for what belongs to this user and machine, and not to a run. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kinoloom", name)


def check_format(item: str | Path, found: int, supported: int) -> None:
    """Refuse something that a newer release stored."""
    if found > supported:
        raise InputError(f"{item} has format {found}, but this release reads up to {supported}; upgrade Kinoloom.")
