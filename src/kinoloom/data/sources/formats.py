"""Telling a source's format, and handing it to its reader."""

from pathlib import Path

from kinoloom.data.index import Index
from kinoloom.data.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.data.sources.folder import list_folder
from kinoloom.data.sources.manifest import list_manifest
from kinoloom.errors import InputError


def index_source(settings: DataSettings, scanner: Scanner) -> list[tuple[DataSettings, Index]]:
    """Scan a source. Most give one part; one that describes several data sets gives each with its own settings."""
    path = Path(settings.source)
    if not path.exists():
        raise InputError(f"The source {path} does not exist; correct the path.")
    clips = list_folder(path) if path.is_dir() else list_manifest(path)
    return [(settings, scanner.index(scanner.path(settings.source), clips))]


def is_musubi(location: str) -> bool:
    return location.lower().endswith(".toml")
