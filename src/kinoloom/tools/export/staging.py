"""An export is made in a hidden folder, and moved to its place only once it has passed its check."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from kinoloom.core.errors import InputError
from kinoloom.core.files import PARTIAL_SUFFIX, patiently, writing
from kinoloom.tools.export.metadata import VERSION, read_header


@contextmanager
def staged(folder: Path, names: Collection[str], inputs: Collection[Path]) -> Iterator[Path]:
    """Yield a temporary folder in which to write `names`, which move to `folder` if the block succeeds.

    They may replace an earlier export, but nothing else, and none of the `inputs`.
    """
    for target in (folder / name for name in names if (folder / name).exists()):
        here = target.resolve()
        if any(here.is_relative_to(path) or path.is_relative_to(here) for path in map(Path.resolve, inputs)):
            raise InputError(f"{target} belongs to the run's base model; choose another --out.")
        if not _is_export(target):
            raise InputError(f"{target} exists, and is not an earlier export; remove it, or choose another --out.")
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, but this export needs a folder there; choose another --out.")
    with writing(folder), tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", nearest) as hidden:
        new = Path(hidden, "new")
        new.mkdir()
        yield new
        folder.mkdir(parents=True, exist_ok=True)
        for index, name in enumerate(names):
            if (folder / name).is_dir():
                patiently(partial((folder / name).rename, Path(hidden, str(index))))
            patiently(partial((new / name).replace, folder / name))


def _is_export(path: Path) -> bool:
    files = [file for file in path.iterdir() if file.suffix != ".json"] if path.is_dir() else [path]
    with suppress(SafetensorError, OSError):
        return bool(files) and all(VERSION in read_header(file) for file in files)
    return False
