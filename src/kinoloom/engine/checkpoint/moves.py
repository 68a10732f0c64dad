"""Following the locations that a run stored, once its folder has been moved or copied, perhaps from another system."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

from kinoloom.core.settings import is_url, locate


def relocated(location: str, homes: Sequence[str], folder: Path) -> str:
    """Where a stored location is now, for a run that trained in `homes`, the latest last, and is now in `folder`.

    What lay inside the run folder has come along. So has anything else that is gone from its old place, and is found
    where it lay as seen from the folder: when `C:/walk/runs/a` has become `/data/runs/a`, `C:/walk/clips` may be
    `/data/clips`.
    """
    path, earlier = _as_stored(location), [_as_stored(home) for home in homes]
    if is_url(location) or not earlier:
        return location
    if around := [home for home in (*earlier, _as_stored(str(folder))) if path.is_relative_to(home)]:
        return str(folder.joinpath(*path.relative_to(max(around, key=lambda home: len(home.parts))).parts))
    if _exists(location):
        return location
    return next(filter(_exists, (_seen_from(folder, path, home) for home in reversed(earlier))), location)


def resolved(location: str) -> str:
    """A location in the one form that tells whether it is another."""
    return location.rstrip("/") if is_url(location) else str(Path(location).resolve())


def _seen_from(folder: Path, path: PurePath, home: PurePath) -> str:
    """The place that lies to `folder` as `path` does to `home`. It is `path` itself if those are on two drives."""
    for levels, shared in enumerate(home.parents, 1):
        if path.is_relative_to(shared):
            return locate(str(folder.joinpath(*[".."] * levels, *path.relative_to(shared).parts)))
    return str(path)


def _as_stored(location: str) -> PurePath:
    """An absolute path, read as the system that wrote it would."""
    windows = PureWindowsPath(location)
    return windows if windows.drive else PurePosixPath(location)


def _exists(location: str) -> bool:
    return os.path.exists(location)  # noqa: PTH110 (it never raises)
