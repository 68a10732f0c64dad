"""How each location is reached, and the clients that reach it.

A stream carries only its location, so the rest is kept here by prefix. Workers inherit the table.
"""

import inspect
import json
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.settings import is_url
from kinoloom.core.workers import hand_to_workers
from kinoloom.io.storage.redaction import Secrets, redact, split_secrets

S3, GCS, HTTP = ("s3", "s3a"), ("gs", "gcs"), ("http", "https")


@dataclass(frozen=True)
class Access:
    """The credentials, limits and disk cache with which a store is reached."""

    credentials: str | None = None
    """A credential file. With none, the store's usual chain applies."""
    endpoint: str | None = None
    anonymous: bool = False
    timeout_seconds: float = 30.0
    retries: int = 8
    disk_cache: str | None = None
    disk_cache_gb: float = 50


Table = dict[str, tuple[Access, Secrets]]

table: Table = {}
# Clients are kept by process id. A child cannot use its parent's, and must not let them close the parent's sockets.
_clients: dict[tuple[Any, ...], Any] = {}
_locks: dict[int, threading.Lock] = {}


def _adopt(parents: Table) -> None:
    table.update(parents)


hand_to_workers(lambda: table, _adopt)


def register(location: str, access: Access) -> str:
    """Use `access`, and any secrets in the URL, for a location and all below it. Returns it without the secrets."""
    bare, secrets = split_secrets(location)
    if is_url(bare):
        table[bare.rstrip("/")] = access, secrets
    return bare


def register_like(location: str, other: str) -> str:
    """Register a location that the file at `other` names. Secrets go along only to the same host."""
    access, secrets = lookup(other)
    same_host = location.split("/")[:3] == other.split("/")[:3]
    return register(secrets.added_to(location) if same_host and is_url(location) else location, access)


def lookup(location: str) -> tuple[Access, Secrets]:
    """The access and secrets registered for the longest prefix of a location."""
    prefix = split_secrets(location)[0]
    while prefix and prefix not in table:
        prefix = prefix.rpartition("/")[0]
    return table.get(prefix, (Access(), Secrets()))


def scheme(location: str) -> str:
    return location.partition("://")[0].lower() if is_url(location) else "file"


def filesystem(location: str | Path) -> tuple[Any, str]:
    """This process's fsspec filesystem for a path or URL, and the path within it."""
    location = str(location)
    access, secrets = lookup(location)
    kind = scheme(location)
    if kind in S3 + GCS and "@" in location.split("/")[2]:
        raise InputError(f"{redact(location)} has a key in its URL; give it in the environment or a credential file.")
    # A changed environment names another store or user, so it needs another client.
    environment = sorted(each for each in os.environ.items() if each[0].startswith(("AWS_", "GOOGLE_")))
    key = (os.getpid(), kind, access, *environment)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _clients:
            _clients[key] = _connect(kind, access, location)
    from fsspec.core import strip_protocol

    return _clients[key], secrets.added_to(location) if kind in HTTP else strip_protocol(location)


def _connect(kind: str, access: Access, location: str) -> Any:
    import fsspec  # Slow to import, and most runs read only local files.

    fresh = {"skip_instance_cache": True, "use_listings_cache": False}
    try:
        if kind in S3:
            return _s3(fsspec.filesystem("s3", **fresh, **_s3_options(access)), location)
        if kind in GCS:
            token = "anon" if access.anonymous else access.credentials
            return _gcs()(**fresh, token=token, endpoint_url=access.endpoint, requests_timeout=_limits(access))
        if kind in HTTP:
            return fsspec.filesystem("http", **fresh, client_kwargs={"timeout": _limits(access), "trust_env": True})
        return fsspec.filesystem(kind)
    except ImportError:
        package = "s3fs" if kind in S3 else "gcsfs" if kind in GCS else "aiohttp" if kind in HTTP else "its package"
        raise InputError(f"{redact(location)} needs a client that is not installed; pip install {package}.") from None
    except (ValueError, FileNotFoundError) as error:  # the file is one of credentials
        raise InputError(redact(f"{location} cannot be opened ({error}); check its scheme and settings.")) from None


def _s3(client: Any, location: str) -> Any:
    from botocore.exceptions import PartialCredentialsError, ProfileNotFound

    client.retries = 1  # `retry` does it, the same way for every store
    try:
        client.connect()  # now, under the lock, so that threads share one pool of connections
    except (PartialCredentialsError, ProfileNotFound) as error:
        raise InputError(f"{location} cannot be opened ({error}); correct the AWS settings.") from None
    return client


def _gcs() -> Any:
    """gcsfs without its own retries, which cannot be set, and which log a traceback for each failure."""
    from gcsfs.core import GCSFileSystem

    class Client(GCSFileSystem):  # type: ignore[misc]
        _request = inspect.unwrap(GCSFileSystem._request)

    return Client


def _limits(access: Access) -> Any:
    """A timeout on silence, and not on the whole transfer, which may be of any size."""
    from aiohttp import ClientTimeout

    return ClientTimeout(sock_connect=access.timeout_seconds, sock_read=access.timeout_seconds)


def _s3_options(access: Access) -> dict[str, Any]:
    found = _credential_file(access.credentials) if access.credentials else {}
    return {
        "anon": access.anonymous,
        "key": found.get("aws_access_key_id"),
        "secret": found.get("aws_secret_access_key"),
        "token": found.get("aws_session_token"),
        "endpoint_url": access.endpoint or found.get("endpoint_url") or None,
        "client_kwargs": {"region_name": found["region_name"]} if found.get("region_name") else {},
        "config_kwargs": {
            "connect_timeout": access.timeout_seconds,
            "read_timeout": access.timeout_seconds,
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 32,
            # Many S3-compatible stores refuse the checksums that newer clients add unasked.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        },
    }


def _credential_file(path: str) -> dict[str, str]:
    try:
        found = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"The credential file {path} cannot be read ({error.strerror}); correct its path.") from None
    except ValueError:
        found = None
    keys = ("aws_access_key_id", "aws_secret_access_key")
    if not isinstance(found, dict) or not all(isinstance(found.get(key), str) and found[key] for key in keys):
        raise InputError(f"The credential file {path} is not JSON with {' and '.join(keys)}; correct it.")
    return found
