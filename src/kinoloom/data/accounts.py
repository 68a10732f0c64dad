"""What became of every clip."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from kinoloom.console import count
from kinoloom.data.examples import with_trigger
from kinoloom.data.source import Source
from kinoloom.data.windows import Window


def accounts(source: Source, *, windows: bool) -> Iterator[dict[str, Any]]:
    """One entry for each clip, as `scan --json` prints it."""
    cut: dict[int, dict[Window, None]] = {}
    for task in source.tasks if windows else ():
        for found in source.windows(task, source.used).by_clip():
            cut.setdefault(found[0].row, {}).update(dict.fromkeys(found))
    for row, clip in enumerate(source.index):
        refusals = {task: refusal for task in source.tasks if (refusal := source.refusal(row, clip, task))}
        entry: dict[str, Any] = {"id": clip.id, "path": clip.streams[0].location if clip.streams else ""}
        if not source.used[row]:
            first = next(iter(refusals.values()))
            yield entry | {"status": "rejected", "reason": first.reason, "fault": first.fault}
            continue
        target, settings = clip.target, source.settings
        caption = next((each.text for each in clip.captions if each.text), settings.default_caption)
        entry |= {
            "status": "used",
            "reason": None,
            "caption": with_trigger(caption, settings.trigger),
            "width": target.width,
            "height": target.height,
            "frames": target.frames if clip.duration == target.duration else math.ceil(clip.duration * target.fps),
            "fps": float(target.fps),
            "held_out": bool(source.held_out[row]),
            "tasks": [task for task in source.tasks if task not in refusals],
            "not_for": {task: refusal.reason for task, refusal in refusals.items()},
        }
        if windows:
            entry["windows"] = [
                {"start": window.start, "frames": window.frames, "width": window.size[0], "height": window.size[1]}
                for window in cut[row]
            ]
        yield entry


def summary(source: Source, reasons: int = 5) -> str:
    """A few lines on a source: what is used, what is left out and why."""
    rejected = np.flatnonzero(~source.used).tolist()
    task = next(iter(source.tasks))
    refusals = [refusal for row in rejected if (refusal := source.refusal(row, source.index[row], task))]
    faults = ", ".join(f"{number} {fault}" for fault, number in Counter(each.fault for each in refusals).most_common())
    head = f"{source.settings.source}: {count(int(source.used.sum()), 'clip')} used"
    lines = [f"{head}, {len(rejected):,} rejected ({faults})" if rejected else head]
    return "\n".join([*lines, *(f"  {refusal.reason}" for refusal in refusals[:reasons])])
