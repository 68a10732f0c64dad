"""Listing, writing and removing in a folder or a bucket. Only a store's own "no such object" counts as absence.

fsspec's `glob` and `exists` take a call that failed for one that found nothing, so they are not used.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from kinoloom.core.files import atomic
from kinoloom.core.settings import is_url
from kinoloom.io.storage.access import filesystem
from kinoloom.io.storage.objects import Version, described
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


def objects_in(folder: str, *, deep: bool = False) -> dict[str, Version]:
    """The version of each object directly in a folder of a store, by name. With `deep`, of all below it."""

    def listing() -> dict[str, Version]:
        client, path = filesystem(folder)
        found = client.find(path, detail=True).values() if deep else client.ls(path, detail=True)
        objects = (each for each in found if each["type"] == "file" and each["name"].startswith(f"{path}/"))
        return {each["name"].removeprefix(f"{path}/"): described(each) for each in objects}

    try:
        return retry(listing, folder)
    except MissingError:
        return {}


def put_text(location: str, text: str) -> None:
    put_bytes(location, text.encode())


def put_bytes(location: str, data: bytes) -> None:
    """Write a file or an object, whole or not at all."""
    if is_url(location):
        client, path = filesystem(location)
        retry(lambda: client.pipe_file(path, data), location)
    else:
        with atomic(Path(location)) as partial:
            partial.write_bytes(data)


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
