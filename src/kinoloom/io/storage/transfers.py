"""Moving large objects in pieces, so that a fault costs one piece and not the whole transfer."""

import io
import math
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from kinoloom.core.errors import InputError
from kinoloom.core.files import PARTIAL_SUFFIX, digest, patiently, writing
from kinoloom.core.settings import is_url
from kinoloom.io.storage.access import S3, filesystem, scheme
from kinoloom.io.storage.folders import put_bytes
from kinoloom.io.storage.objects import Version, at_once, read_bytes, version
from kinoloom.io.storage.retries import MissingError, retry

_PIECE_BYTES = 8 << 20
_PIECES_AT_ONCE = 4
_MOST_PARTS = 9000
"""S3 takes 10,000 parts. The rest is a margin for an object that turns out larger than expected."""
_READ_AHEAD = 1 << 16
"""It is small, as a rank reads scattered stretches of a checkpoint's files."""


def open_object(location: str) -> IO[bytes]:
    """A file, or one version of an object as a seekable file. A store's read that fails costs a piece at most."""
    if not is_url(location):
        disk, path = filesystem(location)
        return disk.open(path, "rb")
    return io.BufferedReader(_RangeReader(location, version(location)), _READ_AHEAD)


def download(location: str, path: Path) -> None:
    """Copy an object to a file, whole or not at all. A later call carries on from where a killed one had got to.

    Only one process may download to a path at a time.
    """
    found = version(location)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{digest(location, found.stamp)}{PARTIAL_SUFFIX}")
    with writing(path), unfinished.open("ab") as file, _RangeReader(location, found) as source:
        source.seek(file.tell())
        shutil.copyfileobj(source, file, min(_PIECE_BYTES * _PIECES_AT_ONCE, found.size + 1))
    patiently(lambda: unfinished.replace(path))


def upload(path: Path, location: str) -> None:
    with patiently(lambda: path.open("rb")) as file, uploading(location, path.stat().st_size) as sink:
        shutil.copyfileobj(file, sink, _PIECE_BYTES)


@contextmanager
def uploading(location: str, expected_bytes: int) -> Iterator[Any]:
    """Yield a stream to write an object with. The object appears, whole, if the block succeeds.

    On S3 the stream goes up as it is written, and a part that fails is sent again alone. Other stores get a temporary
    file, whose upload starts again after a fault.
    """
    if scheme(location) in S3:
        with ThreadPoolExecutor(_PIECES_AT_ONCE) as threads:
            parts = _MultipartUpload(location, max(_PIECE_BYTES, math.ceil(expected_bytes / _MOST_PARTS)), threads)
            yield parts
            parts.complete()
        return
    client, path = filesystem(location)
    with TemporaryDirectory() as folder:
        with (local := Path(folder, "upload")).open("wb") as file:
            yield file
        retry(lambda: client.put_file(str(local), path), location)


def abandon_uploads(prefix: str) -> None:
    """Drop the parts that killed uploads have left under a prefix on S3, which no listing shows but which are billed.

    Nothing may be uploading there. A user who is not allowed to list them leaves them to the bucket's lifecycle rule.
    """
    if scheme(prefix) in S3:
        bucket, _, key = filesystem(prefix)[1].partition("/")
        with suppress(InputError):
            listed = _call(prefix, "list_multipart_uploads", Bucket=bucket, Prefix=key)
            for each in listed.get("Uploads", ()):
                _call(prefix, "abort_multipart_upload", Bucket=bucket, Key=each["Key"], UploadId=each["UploadId"])


def _call(location: str, method: str, **arguments: Any) -> dict[str, Any]:
    return retry(partial(filesystem(location)[0].call_s3, method, **arguments), location)


class _MultipartUpload:
    """An upload to S3 that holds a few parts in memory. An object that fits in one part takes one request."""

    def __init__(self, location: str, part_bytes: int, threads: ThreadPoolExecutor) -> None:
        self._location, self._part_bytes, self._threads = location, part_bytes, threads
        bucket, _, key = filesystem(location)[1].partition("/")
        self._names = {"Bucket": bucket, "Key": key}
        self._held, self._size = bytearray(), 0
        self._sending: deque[Future[dict[str, Any]]] = deque()
        self._sent: list[dict[str, Any]] = []

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        length = len(rest)
        while rest:
            if len(self._held) == self._part_bytes:
                self._send()
            room = self._part_bytes - len(self._held)
            self._held += rest[:room]
            rest = rest[room:]
        self._size += length
        return length

    def complete(self) -> None:
        if "UploadId" not in self._names:
            put_bytes(self._location, bytes(self._held))
            return
        self._send()
        parts = [*self._sent, *(each.result() for each in self._sending)]
        try:
            _call(self._location, "complete_multipart_upload", **self._names, MultipartUpload={"Parts": parts})
        except MissingError:  # as when an earlier try completed it, and only the answer was lost
            if version(self._location).size != self._size:
                raise

    def _send(self) -> None:
        if "UploadId" not in self._names:
            self._names["UploadId"] = _call(self._location, "create_multipart_upload", **self._names)["UploadId"]
        if len(self._sending) == _PIECES_AT_ONCE:
            self._sent.append(self._sending.popleft().result())
        number = len(self._sent) + len(self._sending) + 1
        self._sending.append(self._threads.submit(self._send_part, number, bytes(self._held)))
        self._held.clear()

    def _send_part(self, number: int, data: bytes) -> dict[str, Any]:
        answer = _call(self._location, "upload_part", **self._names, PartNumber=number, Body=data)
        return {"PartNumber": number, "ETag": answer["ETag"]}


class _RangeReader(io.RawIOBase):
    def __init__(self, location: str, found: Version) -> None:
        self._location, self._version, self._position = location, found, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._version.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self._position
        length = max(min(len(target), self._version.size - start, _PIECE_BYTES * _PIECES_AT_ONCE), 0)

        def fill(offset: int) -> None:
            size = min(_PIECE_BYTES, length - offset)
            target[offset : offset + size] = read_bytes(self._location, start + offset, size, stamp=self._version.stamp)

        at_once(fill, range(0, length, _PIECE_BYTES))
        self._position += length
        return length
