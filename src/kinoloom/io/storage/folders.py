"""Listing, writing and removing in a folder or a bucket. Only a store's own "no such object" counts as absence.

fsspec's `find`, `glob` and `exists` take a call that failed for one that found nothing, so they are not used.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from kinoloom.core.files import write_text
from kinoloom.core.settings import is_url
from kinoloom.io.storage.access import filesystem
from kinoloom.io.storage.retries import MissingError, retry


def names_in(folder: str) -> set[str]:
    """The names of the files and folders directly in a folder. One that does not exist has none."""

    def listing() -> set[str]:
        if not is_url(folder):
            return {entry.name for entry in Path(folder).iterdir()}
        client, path = filesystem(folder)
        return {each.rstrip("/").rpartition("/")[2] for each in client.ls(path, detail=False)}

    try:
        return retry(listing, folder)
    except MissingError:
        return set()


def put_text(location: str, text: str) -> None:
    """Write a file or an object, whole or not at all."""
    if is_url(location):
        client, path = filesystem(location)
        retry(lambda: client.pipe_file(path, text.encode()), location)
    else:
        write_text(Path(location), text)


def remove(location: str) -> None:
    """Remove a file, or a folder with all that it holds, if it exists."""

    def removal() -> None:
        if is_url(location):
            client, path = filesystem(location)
            client.rm(path, recursive=True)
        elif Path(location).is_dir() and not Path(location).is_symlink():
            shutil.rmtree(location)
        else:
            Path(location).unlink()

    with suppress(MissingError):
        retry(removal, location)
