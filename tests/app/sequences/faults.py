"""A process that dies, or a store that fails, at a chosen call to the disk or to S3."""

import builtins
import errno
import io
import itertools
import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

_WRITES, _READS = ("replace", "rename", "unlink", "rmdir", "link"), ("listdir", "scandir")
_S3_READS = ("GetObject", "HeadObject", "HeadBucket", "ListObjectsV2")


class Killed(BaseException):
    pass


@dataclass(frozen=True)
class Kill:
    """From write number `at` on, no write reaches a run or a store. They stay as SIGKILL would have left them."""

    at: int

    def error(self, call, writes, in_store):
        return Killed() if writes and next(call) >= self.at else None


@dataclass(frozen=True)
class Failure:
    """From call number `at` to a checkpoint store on, `times` calls fail."""

    at: int
    times: int
    denied: bool

    def error(self, call, writes, in_store):
        if in_store and self.at <= next(call) < self.at + self.times:
            number = errno.EACCES if self.denied else errno.EIO
            return OSError(number, os.strerror(number))
        return None


@contextmanager
def injected(fault, runs, store):
    """Apply a fault to calls on what lies in the folder `runs`, or at the location `store`. Yields those it raised."""
    raised, call, lock = [], itertools.count(), threading.Lock()

    def meet(location, writes):
        in_store = f"{location}/".startswith(f"{store}/")
        if fault and (in_store or location.startswith(str(runs))) and not location.endswith(".lock"):
            with lock:
                error = fault.error(call, writes, in_store)
            if error:
                raised.append(error)
                raise error

    def on_disk(function, writes):
        def faulty(path=".", *args, **kwargs):
            if isinstance(path, str | os.PathLike):
                mode = kwargs.get("mode", args[0] if args else "r")
                meet(os.fspath(path), bool(set(mode) & set("wax+")) if writes is None else writes)
            return function(path, *args, **kwargs)

        return faulty

    with pytest.MonkeyPatch.context() as patch:
        for name in _WRITES + _READS:
            patch.setattr(os, name, on_disk(getattr(os, name), name in _WRITES))
        for module in (io, builtins):
            patch.setattr(module, "open", on_disk(module.open, None))
        if store.startswith("s3://"):
            _patch_s3(patch, lambda writes: meet(store, writes))
        yield raised


def _patch_s3(patch, meet):
    from aiobotocore.client import AioBaseClient
    from botocore.exceptions import ClientError

    send = AioBaseClient._make_api_call

    async def faulty(client, operation, parameters):
        try:
            meet(operation not in _S3_READS)
        except (OSError, Killed) as error:  # the client's loop would not outlive a `Killed`, so its writes are denied
            status, code = (503, "SlowDown") if getattr(error, "errno", 0) == errno.EIO else (403, "AccessDenied")
            answer = {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise ClientError(answer, operation) from None
        return await send(client, operation, parameters)

    patch.setattr(AioBaseClient, "_make_api_call", faulty)
