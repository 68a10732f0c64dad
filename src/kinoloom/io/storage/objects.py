"""Reading a byte range of a file or object, and knowing which version of it the bytes came from."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from kinoloom.core import files
from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.settings import is_url
from kinoloom.io.storage.access import GCS, HTTP, S3, filesystem, scheme
from kinoloom.io.storage.redaction import redact
from kinoloom.io.storage.retries import Result, retry, status_of

Item = TypeVar("Item")

_CHUNK = 1 << 20
_REQUESTS_AT_ONCE, _REQUESTS_QUEUED = 16, 4096
_PAST_THE_END = 416


@dataclass(frozen=True)
class Version:
    size: int
    stamp: str
    """Differs when the content does: the size with the ETag, or with the file's times."""
    ranges: bool = True
    """False for an HTTP server that answers every request from the first byte."""


class ChangedError(UnusableError):
    """An object is no longer the version that was indexed."""


def version(location: str | Path) -> Version:
    return retry(partial(_version, str(location)), location)


def read_bytes(location: str | Path, offset: int = 0, length: int | None = None, *, stamp: str = "") -> bytes:
    """Exactly `length` bytes from `offset`, or all the rest. Given a `stamp`, any other version is refused."""

    def attempt() -> bytes:
        data, found = _fetch(str(location), offset, None if length is None else offset + length)
        if stamp and found.stamp != stamp:
            raise ChangedError(
                "changed", f"{name} has changed since it was scanned or opened; put it back, or run again."
            )
        end = max(found.size, offset) if length is None else offset + length
        if length and end > found.size:
            raise InputError(f"{name} has {found.size:,} bytes, not the {end:,} needed; copy it again.")
        if len(data) != end - offset:
            raise ConnectionError(f"{len(data):,} of {end - offset:,} bytes arrived")
        return data

    name = redact(str(location))
    return b"" if length == 0 else retry(attempt, location)


def at_once(request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map` for calls that wait on a store. The first failure cancels those that have not begun."""
    waiting, results = iter(items), list[Result]()
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        while some := list(islice(waiting, _REQUESTS_QUEUED)):
            results += threads.map(request, some)
    return results


def _version(location: str) -> Version:
    if not is_url(location):
        return Version(Path(location).stat().st_size, files.stamp(location))
    if scheme(location) in HTTP:  # A signed URL allows GET and not HEAD.
        return _fetch(location, 0, 1)[1]
    client, path = filesystem(location)
    # On S3 and GCS, `info` also lists the bucket, which costs more and which a reader may not be allowed.
    bucket, _, key = path.partition("/")
    if scheme(location) in S3:
        answer = client.call_s3("head_object", Bucket=bucket, Key=key)
        return tagged(answer["ContentLength"], answer.get("ETag"))
    info = client.call("GET", "b/{}/o/{}", bucket, key, json_out=True) if scheme(location) in GCS else client.info(path)
    return described(info)


def described(info: dict[str, Any]) -> Version:
    """The version of an object that fsspec has described."""
    marks = (info.get(name) for name in ("ETag", "md5Hash", "generation", "etag", "mtime", "created"))
    return tagged(int(info["size"]), next(filter(None, marks), ""))


def tagged(size: int, tag: object) -> Version:
    """The version of an object with this ETag, or another mark of its content."""
    return Version(size, f"{size}:" + str(tag or "").removeprefix("W/").strip('"'))


def _fetch(location: str, start: int, end: int | None) -> tuple[bytes, Version]:
    if not is_url(location):
        with Path(location).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(start)
            data = file.read(max(min(size, size if end is None else end) - start, 0))
        return data, _version(location)
    from fsspec.asyn import sync

    client, path = filesystem(location)
    span = "" if (start, end) == (0, None) else f"bytes={start}-{'' if end is None else end - 1}"
    if scheme(location) in HTTP:
        return sync(client.loop, _get_http, client, path, span, start, end)
    try:
        if scheme(location) in S3:
            return sync(client.loop, _get_s3, client, path, span)
        data = client.cat_file(path, start=start, end=end)
    except Exception as error:
        if status_of(error) != _PAST_THE_END:
            raise
        data = b""
    # The version is asked for afterwards, so that a change during the read cannot go unnoticed.
    return data, _version(location)


# The two below do what `cat_file` does, and keep the headers, which give the version at no further request.


async def _get_s3(client: Any, path: str, span: str) -> tuple[bytes, Version]:
    bucket, _, key = path.partition("/")
    s3 = await client.set_session()
    answer = await s3.get_object(Bucket=bucket, Key=key, **({"Range": span} if span else {}))
    try:
        data = await answer["Body"].read()
    finally:
        answer["Body"].close()
    size = int(answer["ContentRange"].rpartition("/")[2]) if answer.get("ContentRange") else answer["ContentLength"]
    return data, tagged(size, answer.get("ETag"))


async def _get_http(client: Any, url: str, span: str, start: int, end: int | None) -> tuple[bytes, Version]:
    from yarl import URL

    session = await client.set_session()
    headers = {"Accept-Encoding": "identity"} | ({"Range": span} if span else {})
    # Quoting a signed URL again would spoil its signature.
    async with session.get(URL(url, encoded="%" in url and " " not in url), headers=headers) as answer:
        tag = answer.headers.get("ETag") or answer.headers.get("Last-Modified")
        total = answer.headers.get("Content-Range", "").rpartition("/")[2]
        if answer.status == _PAST_THE_END:
            return b"", tagged(int(total) if total.isdigit() else 0, tag)
        answer.raise_for_status()
        if answer.status == 206:
            if not total.isdigit():
                raise InputError(f"The server of {redact(url)} does not give its size; serve it from another.")
            return await answer.read(), tagged(int(total), tag)
        # A server that knows no ranges sends everything.
        kept, seen = [], 0
        async for chunk in answer.content.iter_chunked(_CHUNK):
            kept.append(chunk[max(start - seen, 0) : None if end is None else max(end - seen, 0)])
            seen += len(chunk)
            if end is not None and seen >= end and answer.content_length is not None:
                break
        return b"".join(kept), replace(tagged(answer.content_length or seen, tag), ranges=not span)
