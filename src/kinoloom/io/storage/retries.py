"""Retrying a store's transient faults, and reporting its refusals at once."""

import errno
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from kinoloom.core.errors import InputError, KinoloomError, OutageError
from kinoloom.core.files import patiently
from kinoloom.core.settings import is_url
from kinoloom.core.workers import hand_to_workers
from kinoloom.io.storage.access import Access, lookup
from kinoloom.io.storage.redaction import redact

Result = TypeVar("Result")

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 20.0
_WARNING_EVERY_SECONDS = 120
_CLIENTS = ("aiobotocore", "aiohttp", "botocore", "fsspec", "gcsfs", "google", "requests", "s3fs")
_NO_CREDENTIALS = ("NoCredentialsError", "DefaultCredentialsError")
_EXPIRED = ("RefreshError", "SSOTokenLoadError", "TokenRetrievalError", "UnauthorizedSSOTokenError")
_INVALID = ("ParamValidationError", "InvalidURL", "InvalidUrlClientError", "SSLCertVerificationError")
_BUSY = ("RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "IncompleteBody")
_LASTING = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EROFS),
    *(errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL),
)
_jitter = random.SystemRandom()  # forked workers would share any other generator's state, and retry in step


class MissingError(InputError):
    """The store answered that there is no such object."""


class DeniedError(InputError):
    """The store answered that this user may not do that."""


@dataclass
class _Patience:
    """How long this process waits for a store once a call's retries are spent."""

    seconds: float = 0
    answered: set[str] = field(default_factory=set)
    """The stores that have answered. One that never has is more likely mistyped than away, and is not waited for."""
    warned_at: float = -math.inf

    def lasts(self, store: str, began: float, fault: str) -> bool:
        """Whether to go on with a call that has failed since `began`. If so, the user is told now and then."""
        from kinoloom.io.console import warn  # which imports this package

        now = time.monotonic()
        if not store or store not in self.answered or now - began >= self.seconds:
            return False
        if now - self.warned_at >= _WARNING_EVERY_SECONDS:
            self.warned_at, left = now, timedelta(seconds=round(began + self.seconds - now))
            warn(f"{store} does not answer ({fault}); waiting for it for up to {left} more.", any_rank=True)
        return True


_patience = _Patience()


def _adopt(parents: _Patience) -> None:
    vars(_patience).update(vars(parents))


hand_to_workers(lambda: _patience, _adopt)


@contextmanager
def outlasting_outages(minutes: float) -> Iterator[None]:
    """For the length of the block, every thread and worker waits up to `minutes` for a store that has gone away."""
    before = _patience.seconds
    _patience.seconds, _patience.answered = minutes * 60, set()
    try:
        yield
    finally:
        _patience.seconds = before


def retry(work: Callable[[], Result], item: str | Path) -> Result:
    """Do a storage call on `item`, again after throttling, server errors, timeouts and short reads.

    Errors are raised without their causes, whose text may hold a signed URL.
    """
    check_name(str(item))
    retries, store = lookup(str(item))[0].retries, _store_of(str(item))
    attempt, began = 0, time.monotonic()
    while True:
        try:
            result = work() if store else patiently(work)
        except KinoloomError:
            raise
        except Exception as error:
            if not _from_storage(error):
                raise
            if refusal := _refusal(error, redact(str(item))):
                _patience.answered.add(store)
                raise refusal from None
            is_hurried = retries < Access.retries  # a user who lowers them wants to hear of an outage early
            if attempt >= retries and (is_hurried or not _patience.lasts(store, began, _describe(error))):
                raise OutageError(
                    f"{redact(str(item))} did not answer in {attempt + 1} tries ({_describe(error)}); "
                    "run again when the storage is back."
                ) from None
        else:
            _patience.answered.add(store)
            return result
        time.sleep(min(_FIRST_WAIT_SECONDS * 2 ** min(attempt, 30), _LONGEST_WAIT_SECONDS) * _jitter.uniform(0.5, 1))
        attempt += 1


def _store_of(location: str) -> str:
    """The scheme and bucket or host of a URL, or "" for a path."""
    return "/".join(redact(location).split("/")[:3]) if is_url(location) else ""


def check_name(location: str) -> None:
    if "\0" in location:
        raise InputError(f"{redact(location)!r} holds a null character, which no path does; correct it.")


def status_of(error: BaseException) -> int:
    """The HTTP status behind a client's error, or 0."""
    return _answer(error)[0]


def _from_storage(error: Exception) -> bool:
    return isinstance(error, OSError) or type(error).__module__.partition(".")[0] in _CLIENTS or bool(status_of(error))


def _refusal(error: BaseException, item: str) -> InputError | None:
    """The error to raise at once, if trying again cannot help."""
    status, code = _answer(error)
    if status in (408, 429) or status >= 500 or code in _BUSY:
        return None
    # fsspec calls any failed HTTP request a missing file, and keeps the truth as the cause.
    root = list(_causes(error))[-1]
    if isinstance(root, KeyError):  # a store that is a table, such as memory://, has looked the name up in it
        root = error
    if code == "NoSuchBucket":
        return MissingError(f"The bucket of {item} does not exist; check its name and the endpoint, or create it.")
    if status in (404, 410) or isinstance(root, FileNotFoundError | NotADirectoryError):
        return MissingError(f"{item} does not exist; check the path.")
    kinds = {type(each).__name__ for each in _causes(error) if not getattr(each, "retryable", False)}
    if kinds.intersection(_EXPIRED):
        return DeniedError(f"The credentials for {item} have expired or been withdrawn; log in again.")
    if kinds.intersection(_NO_CREDENTIALS):
        return DeniedError(f"No credentials were found for {item}; set them, or set `anonymous` for a public bucket.")
    if status in (401, 403) or isinstance(root, PermissionError):
        return DeniedError(f"Access to {item} is denied{f' ({code})' if code else ''}; check the credentials.")
    if status >= 400 or kinds.intersection(_INVALID) or getattr(root, "errno", None) in _LASTING:
        return InputError(f"The storage refused {item} ({_describe(error)}); check the location and its settings.")
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _answer(error: BaseException) -> tuple[int, str]:
    """The HTTP status, or 0, and S3's name for it, wherever botocore, aiohttp or gcsfs put them."""
    if any(type(each).__module__ == "aiohttp.http_exceptions" for each in _causes(error)):
        return 0, ""  # aiohttp gives status 400 to an answer that it could not parse, such as one cut short
    for each in _causes(error):
        if isinstance(response := getattr(each, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code", "")
        if isinstance(status := getattr(each, "status", None) or getattr(each, "code", None), int):
            return status, ""
    # gcsfs turns these two answers into built-in errors, and leaves no trace of them but the words.
    return {"Bad Request": 400, "Forbidden": 403}.get(str(error).partition(":")[0], 0), ""


def _describe(error: BaseException) -> str:
    status, code = _answer(error)
    if status:  # The body of an answer may quote the request, signature and all.
        return f"HTTP {status} {'' if code == str(status) else code}".strip()
    root = list(_causes(error))[-1]
    return redact(getattr(root, "strerror", None) or str(root) or type(root).__name__)
