"""Paths, object stores and HTTP behind one set of calls, with timeouts, retries and credentials."""

from kinoloom.io.storage.access import Access, filesystem, register, register_like
from kinoloom.io.storage.cache import DiskCache, cached
from kinoloom.io.storage.folders import names_in, objects_in, put_bytes, put_text, remove
from kinoloom.io.storage.mirror import Mirror, local_folder, measure
from kinoloom.io.storage.objects import ChangedError, Version, at_once, read_bytes, version
from kinoloom.io.storage.pages import Pages
from kinoloom.io.storage.patterns import expand
from kinoloom.io.storage.redaction import redact
from kinoloom.io.storage.retries import DeniedError, MissingError, outlasting_outages, retry
from kinoloom.io.storage.transfers import abandon_uploads, download, open_object, upload, uploading

__all__ = [
    "Access",
    "ChangedError",
    "DeniedError",
    "DiskCache",
    "Mirror",
    "MissingError",
    "Pages",
    "Version",
    "abandon_uploads",
    "at_once",
    "cached",
    "download",
    "expand",
    "filesystem",
    "local_folder",
    "measure",
    "names_in",
    "objects_in",
    "open_object",
    "outlasting_outages",
    "put_bytes",
    "put_text",
    "read_bytes",
    "redact",
    "register",
    "register_like",
    "remove",
    "retry",
    "upload",
    "uploading",
    "version",
]
