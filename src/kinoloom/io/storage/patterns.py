"""From a brace pattern or a glob to the files or objects that it names."""

import glob
import math
import os
import re
from pathlib import Path

from kinoloom.core.errors import InputError
from kinoloom.core.files import with_slashes
from kinoloom.core.settings import is_url
from kinoloom.io.storage.access import Access, filesystem, register
from kinoloom.io.storage.redaction import redact, split_secrets
from kinoloom.io.storage.retries import check_name, retry

_MOST = 1_000_000
_LONGEST_PATTERN = 1024
_INNERMOST = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?")
_WILD = re.compile(r"[*?\[]")


def expand(pattern: str, access: Access) -> list[str]:
    """The locations, each registered with `access`. Braces keep their order and need not exist; globs are sorted."""
    bare, secrets = split_secrets(pattern)
    check_name(bare)
    base, rest = _fixed_part(bare)
    found = []
    for each in _braces(rest, bare):
        if not _WILD.search(each):
            found.append(base + each)
        elif is_url(bare):
            folder = _WILD.split(base + each)[0].rpartition("/")[0]
            register(secrets.added_to(folder), access)
            found += _glob_store(base + each, folder)
        else:
            names = glob.glob(each, root_dir=base, recursive=True)  # noqa: PTH207 (pathlib's matches hidden files)
            found += sorted(base + with_slashes(name) for name in names)
    return [register(secrets.added_to(location), access) for location in found]


def _fixed_part(pattern: str) -> tuple[str, str]:
    """The part of a path that exists is no pattern, even if a folder in it is called `takes [2]`."""
    if is_url(pattern):
        return "", pattern
    path = Path(pattern).absolute()
    if os.path.lexists(path):
        return path.as_posix(), ""
    base = next(folder for folder in path.parents if os.path.isdir(folder))  # noqa: PTH112 (it never raises)
    return base.as_posix().rstrip("/") + "/", path.relative_to(base).as_posix()


def _braces(pattern: str, item: str) -> list[str]:
    from braceexpand import braceexpand

    if "{" in pattern and len(pattern) > _LONGEST_PATTERN:
        raise InputError(
            f"{item[:200]}… is a pattern of over {_LONGEST_PATTERN:,} characters; list the files in `shards`."
        )
    if _count(pattern) > _MOST:
        raise InputError(f"{item} names more than {_MOST:,} files; correct its range.")
    try:
        return list(braceexpand(pattern, escape=False))
    except (ValueError, RecursionError):
        raise InputError(f"{item} has a brace with no partner; correct the pattern.") from None


def _count(pattern: str) -> int:
    """How many names a pattern's braces give, without listing them. Each group gives way to `<its count>` in turn."""

    def product(text: str) -> int:
        return math.prod(map(int, re.findall(r"<(\d+)>", text)))

    def of_group(group: re.Match[str]) -> str:
        if ends := _RANGE.fullmatch(group[1]):
            first, last = (ord(end) if end.isalpha() else int(end) for end in ends.group(1, 2))
            return f"<{abs(last - first) // (int(ends[3] or 1) or 1) + 1}>"
        return f"<{sum(map(product, group[1].split(',')))}>"

    pattern = pattern.replace("<", "_")
    while _INNERMOST.search(pattern):
        pattern = _INNERMOST.sub(of_group, pattern)
    return product(pattern)


def _glob_store(pattern: str, folder: str) -> list[str]:
    if folder.count("/") < 2:
        raise InputError(f"{redact(pattern)} has a wildcard in its bucket or host; name one.")
    if pattern.lower().startswith("http"):
        raise InputError(
            f"{pattern} needs a listing, which HTTP does not give; use a pattern such as {{000..099}}.tar."
        )
    from fsspec.utils import glob_translate

    client, path = filesystem(folder)
    rest = pattern[len(folder) + 1 :]

    def listing() -> list[str]:
        """fsspec's `glob` takes a listing that failed for an empty one, which would lose shards in silence."""
        try:
            return client.find(path, withdirs=True) if "/" in rest or "**" in rest else client.ls(path, detail=False)
        except FileNotFoundError:
            return []

    matches = re.compile(glob_translate(rest)).match
    names = {each[len(path) :].strip("/") for each in retry(listing, folder)}
    return sorted(f"{folder}/{name}" for name in names if name and matches(name) and "/." not in f"/{name}")
