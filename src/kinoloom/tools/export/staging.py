"""An export is made in a hidden folder, and moved to its place only once it has passed its check."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from kinoloom.core.errors import InputError
from kinoloom.core.files import PARTIAL_SUFFIX, patiently, writing
from kinoloom.tools.export.metadata import STEP, VERSION, read_header


@contextmanager
def staged(folder: Path, names: Collection[str], inputs: Collection[Path]) -> Iterator[Path]:
    """Yield a temporary folder in which to write `names`, which move to `folder` if the block succeeds.

    They may replace an earlier export, but nothing else, and none of the `inputs`.
    """
    for target in (folder / name for name in names if (folder / name).exists()):
        here = target.resolve()
        if any(here.is_relative_to(path) or path.is_relative_to(here) for path in map(Path.resolve, inputs)):
            raise InputError(f"{target} belongs to the run's base model; choose another --out.")
        if exported_step(target) is None:
            raise InputError(f"{target} exists, and is not an earlier export; remove it, or choose another --out.")
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, but this export needs a folder there; choose another --out.")
    with writing(folder), tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", nearest) as hidden:
        new = Path(hidden, "new")
        new.mkdir()
        yield new
        folder.mkdir(parents=True, exist_ok=True)
        # The other old files go before the first is replaced: a kill may leave half a pair, but no mismatched one.
        for index, name in enumerate(names):
            if (folder / name).is_dir() or (index and (folder / name).exists()):
                patiently(partial((folder / name).rename, Path(hidden, str(index))))
        for name in names:
            patiently(partial((new / name).replace, folder / name))


def exported_step(path: Path) -> int | None:
    """The step that an earlier export holds. None if there is no export at `path`."""
    files = [file for file in path.iterdir() if file.suffix != ".json"] if path.is_dir() else [path]
    with suppress(SafetensorError, OSError, ValueError):
        headers = list(map(read_header, files))
        if headers and all(VERSION in header for header in headers):
            return int(headers[0].get(STEP, 0))
    return None
