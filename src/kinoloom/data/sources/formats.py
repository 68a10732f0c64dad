"""Telling a source's format, and handing it to its reader."""

from pathlib import Path

from kinoloom.data.index import Index
from kinoloom.data.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.data.sources.folder import list_folder
from kinoloom.errors import InputError


def index_source(settings: DataSettings, scanner: Scanner) -> list[tuple[DataSettings, Index]]:
    """Scan a source. Most give one part; one that describes several data sets gives each with its own settings."""
    path = Path(settings.source)
    if not path.is_dir():
        raise InputError(f"The source {path} is not a folder; correct the path.")
    return [(settings, scanner.index(scanner.path(settings.source), list_folder(path)))]
