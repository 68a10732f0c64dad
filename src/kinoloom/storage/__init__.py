"""Paths, object stores and HTTP behind one set of calls, with timeouts, retries and credentials."""

from kinoloom.storage.access import Access, filesystem, register, register_like
from kinoloom.storage.cache import cached
from kinoloom.storage.objects import ChangedError, Version, at_once, read_bytes, version
from kinoloom.storage.pages import Pages
from kinoloom.storage.patterns import expand
from kinoloom.storage.redaction import redact
from kinoloom.storage.retries import DeniedError, MissingError, retry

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
    "read_bytes",
    "redact",
    "register",
    "register_like",
    "retry",
    "version",
]
