"""The columns that `kinoloom curate` adds to a manifest: `rejected`, `crop`, `scores` and the two that group clips."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kinoloom.core.geometry import Box
from kinoloom.core.groups import merged
from kinoloom.data.formats.manifest.cells import malformed, number_in, unpacked
from kinoloom.data.index.clip import Clip
from kinoloom.io.text import legible

_NO = ("false", "no", "n", "0", "0.0", "null", "none", "nan")
_YES = ("true", "yes", "y", "x", "1", "1.0")
_LONGEST_FAULT = 30


def marked(clip: Clip, values: Mapping[str, Any], place: str) -> Clip:
    """A row's clip with what those columns say of it. `place` names the row in a message."""
    crop, group, scores, reason = map(values.get, ("crop", "split_group", "scores", "rejected"))
    if crop is not None or group is not None or scores is not None:
        group = clip.group if group is None else legible(str(group).strip())
        clip = replace(clip, crop=_box(crop), group=group, scores=_scores(scores))
    if reason is None or (reason := str(reason).strip()).lower() in _NO:
        return clip
    cause = "" if reason.lower() in _YES else f" ({reason})"
    fault = "marked rejected" + cause * (len(cause) <= _LONGEST_FAULT)
    remedy = "empty its `rejected` to use it"
    return replace(clip, fault=legible(fault), reason=f"{clip.id} is marked rejected{cause} in {place}; {remedy}.")


def with_copies_grouped(clips: list[Clip], copies: Sequence[tuple[str, str]]) -> list[Clip]:
    """The clips, with each group that keeps a copy merged with that of its original. `copies` are pairs of ids."""
    if not copies:
        return clips
    groups = {clip.id: clip.group for clip in clips if clip.group and not clip.fault}
    joined = merged((groups[copy], groups[other]) for copy, other in copies if copy in groups and other in groups)
    return [replace(clip, group=joined[clip.group]) if clip.group in joined else clip for clip in clips]


def _box(value: Any) -> Box | None:
    if value is None:
        return None
    listed = unpacked(value)
    texts = map(str, listed) if isinstance(listed, list) else re.split(r"[\s,;]+", str(value).strip("()[] "))
    numbers = [re.fullmatch(r"([0-9]{1,6})(\.0*)?", text) for text in texts]
    box = [int(number[1]) for number in numbers if number]
    if not len(box) == len(numbers) == 4 or not all(box[2:]):
        remedy = 'give [x, y, width, height] in pixels, or leave the column out with columns = { crop = "" }'
        raise malformed("crop", value, remedy)
    return box[0], box[1], box[2], box[3]


def _scores(value: Any) -> tuple[tuple[str, float], ...]:
    """The named numbers in a cell. Other manifests keep other things under this name, which are passed over."""
    scores = unpacked(value)
    pairs = scores.items() if isinstance(scores, dict) else ()
    return tuple((legible(str(name)), number) for name, score in pairs if math.isfinite(number := number_in(score)))
