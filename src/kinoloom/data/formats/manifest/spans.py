"""The parts of its file that a manifest's row names: by start and end, by a list of timestamps, or by frames."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from kinoloom.data.formats.manifest.cells import malformed, seconds_in, unpacked

_RANGE = re.compile(r"([\d:.,]+)\s*(?:-->|[-–])\s*([\d:.,]+)")
_FILE = re.compile(r"\.[A-Za-z]\w+$")


@dataclass(frozen=True)
class Span:
    """A part of a file, in seconds or in frames. The end is excluded, and None is the file's own."""

    start: Fraction = Fraction(0)
    end: Fraction | None = None
    in_frames: bool = False

    def __str__(self) -> str:
        """What is added to a clip's id, such as `@2-7.5` or `@48-180f`."""
        if not (self.start or self.end):
            return ""
        return f"@{float(self.start):.12g}-{f'{float(self.end):.12g}' if self.end else ''}{'f' * self.in_frames}"


def spans_in(values: Mapping[str, Any]) -> list[Span]:
    """A row's spans, from the first that it has of `start` and `end`, `timestamps`, and the numbers of frames."""
    if values.get("start") is not None or values.get("end") is not None:
        return [_span(values.get("start"), values.get("end"))]
    if pairs := _pairs(values.get("timestamps")):
        return [_span(*pair) for pair in pairs]
    start, end = (_frame(values.get(key), key) for key in ("start_frame", "end_frame"))
    if end is not None and end <= (start or 0):
        raise malformed("end_frame", values["end_frame"], f"give a frame after its start_frame, {start or 0}")
    return [Span(start or Fraction(0), end, in_frames=bool(start or end))]


def _span(start: Any, end: Any) -> Span:
    first = Fraction(0) if start is None else seconds_in(start, "start")
    last = None if end is None else seconds_in(end, "end")
    if last is not None and last <= first:
        raise malformed("end", end, f"give a time after its start, {float(first):g} s")
    return Span(first, last)


def _pairs(value: Any) -> list[Any]:
    """The [start, end] pairs in a cell. A lone value, such as the date of a download, gives none."""
    if isinstance(value, str) and ":" in value and (times := _RANGE.fullmatch(value.strip())):
        return [times.groups()]
    found = unpacked(value.replace("(", "[").replace(")", "]") if isinstance(value, str) else value)
    if not isinstance(found, list) and not str(found).startswith("["):
        return []
    pairs = found if all(isinstance(each, list) for each in found) else [found]
    if not all(isinstance(each, list) and len(each) == 2 for each in pairs):
        remedy = 'give [start, end] or a list of those, or leave the column out with columns = { timestamps = "" }'
        raise malformed("timestamps", value, remedy)
    return pairs


def _frame(value: Any, what: str) -> Fraction | None:
    """A frame's number. Some manifests have the path of an image under the same name, which gives none."""
    if value is None or _FILE.search(text := str(value).strip()):
        return None
    if not (number := re.fullmatch(r"([0-9]{1,9})(\.0*)?", text)):
        raise malformed(what, value, "give the number of a frame, counted from 0")
    return Fraction(number[1])
