"""Manifests: tables with one row for each clip."""

import os
from pathlib import PurePath

from kinoloom.core.settings import is_url
from kinoloom.data.formats.base import FileFormat
from kinoloom.data.formats.manifest.rows import list_manifest
from kinoloom.data.formats.manifest.tables import TABLE_SUFFIXES
from kinoloom.data.index.clip import Clip
from kinoloom.data.settings import DataSettings
from kinoloom.io import storage
from kinoloom.io.storage.redaction import split_secrets


class ManifestFormat(FileFormat):
    """A JSON, JSON lines, CSV, TSV or Parquet table, on disk or at a URL."""

    name = "manifest"
    keys = ("columns",)
    order = 50

    def recognises(self, settings: DataSettings) -> bool:
        source = split_secrets(settings.source)[0]
        is_table = PurePath(source).suffix.lower() in TABLE_SUFFIXES
        return is_table and (is_url(source) or os.path.isfile(source))  # noqa: PTH113 (it never raises)

    def clips(self, settings: DataSettings) -> list[Clip]:
        if not is_url(settings.source):
            return list_manifest(settings.source, settings.columns)
        location = storage.register(settings.source, settings.access)
        return list_manifest(location, settings.columns, data=storage.read_bytes(location))
