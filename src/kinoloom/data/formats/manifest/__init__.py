"""Manifests: tables with one row for each clip."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

from kinoloom.core.files import digest_file
from kinoloom.core.settings import is_url
from kinoloom.data.formats.base import FileFormat
from kinoloom.data.formats.manifest.rows import list_manifest
from kinoloom.data.formats.manifest.tables import TABLE_SUFFIXES
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.scanner.watch import watched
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

    def fingerprint(self, settings: DataSettings) -> str | None:
        with suppress(OSError):  # listing it says what is wrong
            return None if is_url(settings.source) else f"{digest_file(settings.source)} {settings.edition}"
        return None

    def clips(self, settings: DataSettings) -> list[Clip]:
        if is_url(settings.source):
            location = storage.register(settings.source, settings.access)
            clips = list_manifest(location, settings.columns, data=storage.read_bytes(location))
        else:
            clips = list_manifest(watched(settings.source), settings.columns)
        return list(map(_grouped_by_url, clips)) if settings.edition > 1 else clips


def _grouped_by_url(clip: Clip) -> Clip:
    """Give the spans of one object a group. Those of a local file are held out together by its digest."""
    if clip.group or not (clip.start or clip.end) or not is_url(location := clip.target.location):
        return clip
    return replace(clip, group=split_secrets(location)[0])
