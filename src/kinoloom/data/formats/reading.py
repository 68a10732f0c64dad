"""Telling a source's format, and handing it to its reader."""

from collections.abc import Iterable
from pathlib import Path

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.core.settings import is_url
from kinoloom.data.formats import datasets
from kinoloom.data.formats.cosmos import folders, members
from kinoloom.data.formats.folder import Folder, list_folder
from kinoloom.data.formats.manifest.rows import list_manifest
from kinoloom.data.formats.manifest.tables import TABLE_SUFFIXES
from kinoloom.data.formats.musubi import index_musubi
from kinoloom.data.formats.musubi_config import is_config
from kinoloom.data.formats.remote import reachable
from kinoloom.data.formats.shards import listing
from kinoloom.data.formats.shards.index import index_shards
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings
from kinoloom.io import storage
from kinoloom.io.media import MEDIA_SUFFIXES
from kinoloom.io.storage.redaction import split_secrets


def index_source(settings: DataSettings, scanner: Scanner, geometry: Geometry) -> list[tuple[DataSettings, Index]]:
    """Scan a source. Most give one part; one that describes several data sets gives each with its own settings."""
    if datasets.recognises(settings.source):
        return [datasets.index_dataset(settings, scanner, geometry)]
    if is_musubi(settings.source):
        return index_musubi(settings, scanner, geometry)
    if listing.recognises(settings):
        return [(settings, index_shards(settings, scanner))]
    if folders.recognises(settings):
        meaning = members.identity(settings), settings.model_dump(include={"rig", "controls", "default_caption"})
        path, clips = scanner.path(settings.source, meaning), folders.list_clips(settings)
    else:
        path, clips = scanner.path(split_secrets(settings.source)[0], settings.columns), _list(settings)
    return [(settings, scanner.index(path, reachable(clips, settings)))]


def is_musubi(location: str | Path) -> bool:
    """Whether this is musubi-tuner's dataset config, rather than a recipe or a manifest."""
    return is_config(Path(location))


def _list(settings: DataSettings) -> Iterable[Clip]:
    path = Path(split_secrets(settings.source)[0])
    if is_url(settings.source):
        if path.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(
                f"The source {storage.redact(settings.source)} is not a manifest or tar shards; name one of those."
            )
        location = storage.register(settings.source, settings.access)
        return list_manifest(location, settings.columns, data=storage.read_bytes(location))
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise InputError(f"The source {settings.source} does not exist; correct the path.") from None
    except OSError as error:
        raise InputError(f"The source {path} cannot be read ({error.strerror}); check it.") from None
    if path.is_dir():
        return list_folder(path, settings.columns)
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        return list_manifest(settings.source, settings.columns)
    if path.suffix.lower() in MEDIA_SUFFIXES:
        alone = Folder(str(path.parent), "", _with_texts(path), [])
        return [clip for clip in alone.clips() if clip.id == path.name]
    raise InputError(
        f"The source {path} is of no known kind; give a folder, a manifest ({', '.join(TABLE_SUFFIXES)}), "
        "a musubi-tuner config with [[datasets]], or tar shards."
    )


def _with_texts(path: Path) -> list[str]:
    return [path.name, *(name for name in Folder.read(str(path.parent)).files if name.lower().endswith(".txt"))]
