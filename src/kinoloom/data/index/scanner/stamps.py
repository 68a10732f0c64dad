"""Telling whether any of very many files or objects has changed, in little memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import islice

from kinoloom.core.files import digest, stamp
from kinoloom.core.settings import is_url
from kinoloom.core.workers import cores, ordered_map
from kinoloom.io import storage
from kinoloom.io.storage.listings import listed_versions

_AT_ONCE = 8192
_WORTH_WORKERS = 200_000


def stamp_of(location: str) -> str:
    """The stamp of a file or object, or why it has none."""
    try:
        return storage.version(location).stamp if is_url(location) else stamp(location)
    except storage.MissingError:
        return "missing"
    except OSError as error:
        return f"error {error.errno}"


def stamps_of(locations: Sequence[str]) -> list[str]:
    urls = list(filter(is_url, locations))
    known = {url: version.stamp for url, version in listed_versions(urls).items()}
    unlisted = [url for url in urls if url not in known]
    known.update(zip(unlisted, storage.at_once(stamp_of, unlisted), strict=True))
    return [known.get(location) or stamp_of(location) for location in locations]


def digest_stamps(locations: Iterable[str], count: int) -> str:
    """A hash of `count` locations and the stamps that they have now."""
    with ordered_map(_digest_now, _chunks(locations), cores() if count > _WORTH_WORKERS else 0) as digests:
        return digest(list(digests))


def digest_known(locations: Iterable[str], stamps: Mapping[str, str]) -> str:
    """What `digest_stamps` gives for as long as the locations have these stamps."""
    return digest([_digest(chunk, [stamps.get(each, "") for each in chunk]) for chunk in _chunks(locations)])


def _chunks(locations: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(locations)
    return iter(lambda: list(islice(rest, _AT_ONCE)), [])


def _digest_now(locations: list[str]) -> str:
    return _digest(locations, stamps_of(locations))


def _digest(locations: list[str], stamps: list[str]) -> str:
    return sha256("\0".join(locations + stamps).encode(errors="surrogatepass")).hexdigest()
