"""Hashes of large files, computed once and remembered for as long as the files stay as they are."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kinoloom.core.files import digest, digest_file, stamp, write_text
from kinoloom.io.console import say

_WORTH_REMEMBERING = 64 << 20
"""The size in bytes from which a hash is remembered. Smaller files are hashed each time."""


def file_hash(file: Path, folder: Path) -> str:
    """The hash of a file's content, remembered in `folder`."""
    return remembered(partial(digest_file, file), [file], folder, str(file))


def remembered(compute: Callable[[], str], files: Sequence[Path], folder: Path, item: str, *more: Any) -> str:
    """The result of `compute`, which depends only on `files` and on the JSON values `more`. `item` names the files."""
    if sum(file.stat().st_size for file in files) < _WORTH_REMEMBERING:
        return compute()
    note = folder / digest(*(part for file in files for part in (file.resolve(), stamp(file))), *more)
    with suppress(OSError):
        return note.read_text(encoding="utf-8")
    say(f"Hashing {item}, once")
    found = compute()
    with suppress(OSError):  # a run may be sampled on a machine where its cache cannot be written
        write_text(note, found)
    return found
