"""The versions of many objects from S3's listings, which give a thousand for one request."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from kinoloom.io.storage.access import S3, filesystem, scheme
from kinoloom.io.storage.objects import Version, tagged
from kinoloom.io.storage.retries import DeniedError, MissingError, retry

_OBJECTS_PER_PAGE = 32
"""A page costs about as much as asking after this many objects."""


def listed_versions(locations: Iterable[str]) -> dict[str, Version]:
    """The versions of those objects that are cheaper to list than to ask after, where listing is allowed."""
    folders: dict[str, set[str]] = defaultdict(set)
    for location in locations:
        if scheme(location) in S3:
            folder, _, name = location.rpartition("/")
            folders[folder].add(name)
    found: dict[str, Version] = {}
    for folder, names in folders.items():
        with suppress(DeniedError, MissingError):
            found.update((f"{folder}/{name}", version) for name, version in _listed(folder, names))
    return found


def _listed(folder: str, names: set[str]) -> Iterator[tuple[str, Version]]:
    first, last = min(names), max(names)
    client, path = filesystem(f"{folder}/{first}")
    bucket, _, key = path.partition("/")
    prefix, after = key.removesuffix(first), key[:-1]
    for _ in range(len(names) // _OBJECTS_PER_PAGE):
        page = retry(partial(client.call_s3, "list_objects_v2", Bucket=bucket, Prefix=prefix, StartAfter=after), folder)
        for each in page.get("Contents", ()):
            after = each["Key"]
            if (name := after.removeprefix(prefix)) in names:
                yield name, tagged(each["Size"], each.get("ETag"))
        if not page.get("IsTruncated") or after >= prefix + last:
            return
