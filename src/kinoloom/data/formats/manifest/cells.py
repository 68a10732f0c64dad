"""The values in a manifest's cells: paths, times, captions and lists, as people and their tools write them.

A bad value raises `UnusableError`, with the rest of a sentence that begins with the row's place.
"""

import ast
import math
import os
import posixpath
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

from kinoloom.core.errors import UnusableError
from kinoloom.core.settings import is_url
from kinoloom.data.formats.manifest.columns import blank
from kinoloom.data.index.captions import MAX_CAPTION_BYTES, tidy
from kinoloom.data.index.clip import Caption
from kinoloom.data.index.scanner.watch import watched
from kinoloom.io.documents import MAX_NESTING, parse_json

_CLOCK = re.compile(r"(?:(?:(\d{1,3}):)?(\d{1,4}):)?(\d{1,9}(?:[.,]\d{0,20})?|\.\d{1,20})\s*s?", re.ASCII)
_LONGEST_SECONDS = 10**6
_LONGEST_PATH = 8192
_NOT_IN_PATHS = re.compile("[\0-\x1f\ud800-\udc7f\udd00-\udfff]")


def malformed(what: str, value: Any, remedy: str) -> UnusableError:
    return UnusableError("malformed row", f"has {reprlib.repr(value)} as its {what}; {remedy}.")


def path_in(value: Any, what: str) -> str:
    if isinstance(value, dict) and "path" in value:  # Hugging Face's form
        value = value.get("bytes") or value["path"]
    if isinstance(value, bytes):
        raise UnusableError("embedded media", f"holds its {what} as bytes; write them to files and list their paths.")
    if not isinstance(value, str) or blank(value):
        raise malformed(what, value, "give a path")
    if len(value) > _LONGEST_PATH:
        raise malformed(what, value, f"give a path or URL of at most {_LONGEST_PATH:,} characters")
    if _NOT_IN_PATHS.search(value.strip()):
        raise malformed(what, value, "a path has no control characters, so write / or \\\\ for each backslash")
    return value.strip()


def resolve(path: str, folders: Sequence[str]) -> str:
    """Resolve a path from the first of `folders` in which it exists, or from the first of all if it is in none."""
    if is_url(path):
        return path
    forward = path.replace("\\", "/")
    if is_url(folders[0]):
        scheme, _, host, *above = folders[0].split("/")
        return f"{scheme}//{host}{posixpath.normpath(posixpath.join('/', *above, forward))}"
    forms = [forward, path]
    if not path.isascii():  # macOS and other systems store accents differently
        forms += [unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward)]
    if re.match("[A-Za-z]:/", forward):  # copied from a Windows drive, so only the end of the path can still hold
        forms += [forward[slash.end() :] for slash in re.finditer("/", forward)][-MAX_NESTING:]
    # os.path, as pathlib would double the time of a rescan.
    places = [
        os.path.normpath(os.path.join(folder, os.path.expanduser(form) if form[:2] == "~/" else form))  # noqa: PTH111, PTH118
        for form in dict.fromkeys(forms)
        for folder in folders
    ]
    return next(filter(os.path.exists, map(watched, places)), places[0]) if len(places) > 1 else places[0]


def unpacked(value: Any) -> Any:
    """The list or mapping that a text cell spells out, in JSON or as pandas writes it. Anything else is unchanged."""
    if isinstance(value, str) and value.startswith(("[", "{")) and len(value) <= 16 * MAX_CAPTION_BYTES:
        for parse in (parse_json, ast.literal_eval):  # literals only: nothing is run
            with (
                suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                return parse(value.replace("\xa0", " "))  # a no-break space, as pasted from a web page
    return value


def items_in(value: Any) -> list[Any]:
    """The items of a cell: a list, or text separated by `|` or `;`."""
    value = unpacked(value)
    items = re.split("[|;]", value) if isinstance(value, str) else value if isinstance(value, list) else [value]
    return [item for item in items if not blank(item)]


def seconds_in(value: Any, what: str) -> Fraction:
    """A time as seconds or as [h:]m:s, to the microsecond."""
    seconds: Any = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str | time) and (clock := _CLOCK.fullmatch(str(value).strip())):
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", clock[0]):
            raise malformed(what, value, "that comma could mark thousands or decimals, so write it with a point")
        seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2] or 0) + float(clock[3].replace(",", "."))
    number = number_in(seconds)
    if not 0 <= number < _LONGEST_SECONDS:
        raise malformed(what, value, "give seconds from the start of the file, such as 12.5 or 0:00:12.5")
    return Fraction(round(number * 10**6), 10**6)


def captions_in(value: Any, weights: Any = None) -> tuple[Caption, ...]:
    """The captions in a cell: one text, or a list of texts or of {text, weight, style}. `weights` go with texts."""
    items = unpacked(value)
    if not isinstance(items, list) or (isinstance(value, str) and not all(map(_is_caption, items))):
        items = [value]  # a caption may itself be JSON, or begin with a bracket
    shares = items_in(weights) or [1] * len(items)
    if len(shares) != len(items):
        raise malformed("caption weights", weights, f"give one for each of its {len(items)} captions")
    captions = [_caption(item, share) for item, share in zip(items, shares, strict=True) if not blank(item)]
    if captions and not any(caption.weight for caption in captions):
        raise malformed("caption weights", 0, "give some caption a weight above 0")
    return tuple(caption for caption in captions if caption.weight)


def _is_caption(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, dict) and ("text" in item or "caption" in item))


def _caption(item: Any, weight: Any) -> Caption:
    text, style = item, ""
    if isinstance(item, dict):
        text = item.get("text", item.get("caption"))
        weight = weight if blank(item.get("weight")) else item["weight"]
        style = "" if blank(item.get("style")) else tidy(str(item["style"]))
    if type(text) not in (str, int, float):
        raise malformed("caption", item, 'give text, or a list of texts or of {"text": ..., "weight": ...}')
    if not 0 <= number_in(weight) < 1e15:
        raise malformed("caption's weight", weight, "give a number, 0 or more")
    text = tidy(str(text))
    if len(text.encode()) > MAX_CAPTION_BYTES:
        raise UnusableError(
            "text too long", f"has a caption over the limit of {MAX_CAPTION_BYTES:,} bytes; shorten it."
        )
    return Caption(text, number_in(weight), style)


def number_in(value: Any) -> float:
    """A cell as a float. Anything else gives NaN, so that any test of its range fails."""
    with suppress(ValueError, OverflowError):
        if type(value) in (int, float, str, Decimal):
            return float(value)
    return math.nan
