"""Paths, object stores and HTTP behind one set of calls, with timeouts, retries and credentials."""

from kinoloom.io.storage.access import Access, filesystem, register, register_like
from kinoloom.io.storage.cache import cached
from kinoloom.io.storage.folders import names_in, put_text, remove
from kinoloom.io.storage.objects import ChangedError, Version, at_once, read_bytes, version
from kinoloom.io.storage.pages import Pages
from kinoloom.io.storage.patterns import expand
from kinoloom.io.storage.redaction import redact
from kinoloom.io.storage.retries import DeniedError, MissingError, retry

__all__ = [
    "Access",
    "ChangedError",
    "DeniedError",
    "MissingError",
    "Pages",
    "Version",
    "at_once",
    "cached",
    "expand",
    "filesystem",
    "names_in",
    "put_text",
    "read_bytes",
    "redact",
    "register",
    "register_like",
    "remove",
    "retry",
    "version",
]
