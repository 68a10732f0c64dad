"""The results of a scan: an entry for every clip, used or rejected, and a summary of each source."""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np

from kinoloom.core.rng import Ints
from kinoloom.core.sound import Track
from kinoloom.data.corpus.alignment import early_end
from kinoloom.data.corpus.source import Source
from kinoloom.data.corpus.statistics import Footage, Statistics, duplicates, statistics
from kinoloom.data.index.captions import PLACEHOLDER, with_trigger
from kinoloom.data.index.clip import TARGET, Clip
from kinoloom.data.index.remarks import NOT_UNICODE, ORPHAN, PASSED_OVER, REMARKS, STOCK_CAPTION
from kinoloom.data.settings.rigs import views
from kinoloom.data.windows.numbering import Window
from kinoloom.io.console import count, printable
from kinoloom.io.storage import redact
from kinoloom.io.text import legible

__all__ = ["Statistics", "accounts", "orphan_captions", "remarked", "statistics", "summary"]

_BUCKETS_SHOWN = 6
_NAMES_SHOWN = 3
_TEXTS_SHOWN = 10
_NOTICEABLE_CROP = 0.005


def accounts(source: Source, *, windows: bool) -> Iterator[dict[str, Any]]:
    """One entry for each clip, as `scan --json` prints it."""
    by_row: dict[int, dict[Window, None]] = {}
    if windows:
        for task in source.tasks:
            for found in source.windows(task, source.used).by_clip():
                by_row.setdefault(found[0].row, {}).update(dict.fromkeys(found))
    repeats = duplicates(source)
    for row, clip in enumerate(source.index):
        if clip.fault in REMARKS:
            continue
        refusals = {task: refusal for task in source.tasks if (refusal := source.refusal(row, clip, task))}
        entry: dict[str, Any] = {"id": clip.id, "path": legible(clip.streams[0].location) if clip.streams else ""}
        not_for = {task: refusal.reason for task, refusal in refusals.items()}
        if source.settings.rig and not clip.fault and len(clip.having(TARGET)) == views(source.settings):
            entry["skew_seconds"] = float(source.checks.alignment.skew[row])
            entry["view_seconds"] = {stream.view: float(stream.duration) for stream in clip.having(TARGET)}
        if not source.used[row]:
            first = next(iter(refusals.values()))
            yield entry | {"status": "rejected", "reason": first.reason, "fault": first.fault, "not_for": not_for}
            continue
        target, settings = clip.target, source.settings
        caption = next((each.text for each in clip.captions if each.text), settings.default_caption)
        entry |= {
            "status": "used",
            "reason": None,
            "caption": with_trigger(caption, settings),
            "width": clip.size[0],
            "height": clip.size[1],
            "frames": target.frames if clip.duration == target.duration else math.ceil(clip.duration * target.fps),
            "fps": float(target.fps),
            "held_out": bool(source.held_out[row]),
            "tasks": [task for task in source.tasks if task not in refusals],
            "not_for": not_for,
            "duplicate_of": source.index[repeats[row]].id if row in repeats else None,
        }
        if source.checks.sounds.listened[row]:
            entry["sound"] = _sound(source, row, clip)
        if windows:
            entry["windows"] = [
                {"start": window.start, "frames": window.frames, "width": window.size[0], "height": window.size[1]}
                for window in by_row[row]
            ]
        yield entry


def _sound(source: Source, row: int, clip: Clip) -> dict[str, Any] | None:
    if (stream := clip.sound) is None:
        return None
    track, path = stream.track or Track(), legible(stream.location)
    figures = {name: value for name, value in vars(track).items() if name != "fault"}
    return {"path": path, **figures, "flaws": source.checks.sounds.flaws_of(row)}


def orphan_captions(source: Source) -> list[str]:
    """The paths of the caption files that belong to no clip."""
    return list(remarked(source, ORPHAN))


def remarked(source: Source, kind: str) -> dict[str, str]:
    """What the remarks of one kind say, by the path that each is about."""
    remarks = map(source.index.__getitem__, np.flatnonzero(~source.listed).tolist())
    return {legible(each.target.location): each.reason for each in remarks if each.fault == kind}


def summary(source: Source, reasons: int = 5, *, windows: bool = True) -> str:
    """A few lines on a source, safe to print. Without `windows`, they leave out all that depends on a recipe.

    The commonest faults, as many as `reasons`, are each explained by an example.
    """
    found = statistics(source, windows=windows)
    head = f"{redact(source.settings.source)}: {count(len(found.used), 'clip')} used"
    if found.rejected:
        head += f", {sum(map(len, found.rejected.values())):,} rejected ({_by_fault(found.rejected)})"
    lines = [
        *_examples(source, found.rejected, next(iter(source.tasks)), reasons),
        *_contents(found),
        *_sounds(source, found, windows=windows),
        *_tasks(source, found, reasons),
        *(_windows(source, found, found.footage) if found.footage and len(found.used) else ()),
        *_captions(source, found),
        *_strays(source, found),
    ]
    return printable("\n  ".join(line.replace("\n", "\\n") for line in [head, *lines]))


def _by_fault(groups: dict[str, Ints]) -> str:
    return ", ".join(f"{len(rows):,} {fault}" for fault, rows in groups.items())


def _examples(source: Source, groups: dict[str, Ints], task: str, most: int) -> Iterator[str]:
    """The reasons of up to `most` clips: one clip of each fault, then a second of each, and so on."""
    rows = [int(rows[turn]) for turn in range(most) for rows in groups.values() if turn < len(rows)]
    for row in rows[:most]:
        if refusal := source.refusal(row, source.index[row], task):
            yield refusal.reason
    if 0 < most < (total := sum(map(len, groups.values()))):
        yield f"and {total - most:,} more; `kinoloom scan --json` lists them all."


def _contents(found: Statistics) -> Iterator[str]:
    videos, images = len(found.used) - len(found.images), len(found.images)
    parts = [
        videos and f"{count(videos, 'video')} ({_duration(float(found.seconds.sum()))})",
        images and count(images, "image"),
        len(found.held_out) and f"{len(found.held_out):,} held out",
    ]
    if len(found.used):
        yield f"Clips: {', '.join(part for part in parts if isinstance(part, str))}"


def _sounds(source: Source, found: Statistics, *, windows: bool) -> Iterator[str]:
    """The lines on sound. A source that has none, and trains on none, gets no line."""
    sounds, used = source.checks.sounds, found.used
    if not sounds.known:
        return
    flawed = {flaw: used[rows[used]] for flaw, rows in sounds.flaws.items() if rows[used].any()}
    listened, present = sounds.listened[used], sounds.present[used]
    if not (present.any() or flawed or (source.settings.audio and listened.any())):
        return
    line = f"Sound: {int(present.sum()):,} of {count(int(listened.sum()), 'video')}"
    if windows and not source.settings.audio:
        line += "; it is trained on only with audio = true" if source.geometry.audio else "; it is not trained on"
    yield line
    if len(without := used[listened & ~present & ~sounds.unreadable[used]]):
        yield f"  No sound{', so no audio loss' * source.settings.audio}: {_names(source, without)}"
    for flaw, rows in flawed.items():
        examples = ((source.index[row].id, sounds.evidence(flaw, row)) for row in rows[:_NAMES_SHOWN].tolist())
        shown = [f"{name} ({evidence})" if evidence else name for name, evidence in examples]
        yield f"  {flaw.capitalize()}: {_some(shown, len(rows))}"


def _tasks(source: Source, found: Statistics, reasons: int) -> Iterator[str]:
    if len(found.serving) < 2:
        return
    for task, rows in found.serving.items():
        others = found.not_serving[task]
        yield f"Task {task}: {count(len(rows), 'clip')}" + (f" (left out: {_by_fault(others)})" if others else "")
        yield from (f"  {line}" for line in _examples(source, others, task, min(reasons, _NAMES_SHOWN)))


def _windows(source: Source, found: Statistics, footage: Footage) -> Iterator[str]:
    settings = source.settings
    shown = [f"{each.size[0]}×{each.size[1]}×{each.frames} ({each.windows:,})" for each in footage.buckets]
    total = count(sum(each.windows for each in footage.buckets), "window")
    yield f"Buckets: {total} in {_some(shown[:_BUCKETS_SHOWN], len(shown))}"
    if len(cropped := footage.cropped[footage.cropped > _NOTICEABLE_CROP]):
        verb = {"crop": "Cropped", "pad": "Padded", "stretch": "Stretched"}[settings.fit]
        yield f"{verb}: {count(len(cropped), 'clip')}, by {cropped.mean():.0%} on average, {cropped.max():.0%} at most"
    if len(footage.upscaled):
        yield f"Upscaled: {count(len(footage.upscaled), 'clip')}; lower `resolution`, or set upscale = false"
    if len(footage.retimed):
        rate = float(source.checks.rate(source.index[int(footage.retimed[0])]))
        yield f'Retimed: {count(len(footage.retimed), "clip")}, to {rate:.5g} fps; fps = "source" keeps every frame'
    if footage.unused_seconds:
        share = footage.unused_seconds / found.seconds.sum()
        yield f'Unused: {_duration(footage.unused_seconds)} ({share:.0%}) is in no window; windows = "random" uses all'


def _captions(source: Source, found: Statistics) -> Iterator[str]:
    """The lines on captions that may not be what their owner meant."""
    index, settings = source.index, source.settings
    bare, text = found.used[~index.column("captioned")[found.used]], settings.default_caption
    if len(stock := found.remarks[STOCK_CAPTION]):
        text = index[int(stock[0])].reason
        paths = remarked(source, STOCK_CAPTION)
        bare = np.array(
            [row for row in _holding(source, text).tolist() if legible(index[row].target.location) in paths]
        )
    if len(bare) and (prompt := with_trigger(text, settings)):
        yield f'Default caption: {count(len(bare), "clip")} with none, given "{prompt}": {_names(source, bare)}'
    if not (settings.trigger or settings.regularisation) and len(rows := _holding(source, PLACEHOLDER)):
        yield f"{PLACEHOLDER} is left in {count(len(rows), 'clip')}, as no `trigger` is set: {_names(source, rows)}"
    if len(rows := found.remarks[NOT_UNICODE]):
        advice = "" if settings.encoding else "; if any is misread, set `encoding`"
        yield f"Not Unicode: {count(len(rows), 'file')}{advice}"
        yield from (f"  {each.id} as {each.reason}" for each in map(index.__getitem__, rows[:_TEXTS_SHOWN].tolist()))
        if len(rows) > _TEXTS_SHOWN:
            yield f"  and {len(rows) - _TEXTS_SHOWN:,} more; `kinoloom scan --json` lists them all."


def _holding(source: Source, text: str) -> Ints:
    """The rows of the used clips that have some text in a caption."""
    import pyarrow.compute as pc

    rows, captions = source.captions()
    return np.unique(rows[pc.match_substring(captions["text"], text).to_numpy()])


def _strays(source: Source, found: Statistics) -> Iterator[str]:
    index = source.index
    if pairs := list(found.duplicates.items()):
        shown = [f"{index[row].id} repeats {index[first].id}" for row, first in pairs[:_NAMES_SHOWN]]
        yield f"Exact duplicates, all used: {_some(shown, len(pairs))}"
    if len(short := found.used[source.checks.alignment.ends_early[found.used]]):
        shown = [f"{index[row].id} ({early_end(index[row])})" for row in short[:_NAMES_SHOWN].tolist()]
        yield f"Cut to their shortest view: {_some(shown, len(short))}"
    for kind, label in ((ORPHAN, "Captions with no clip"), (PASSED_OVER, "Passed over")):
        if len(rows := found.remarks[kind]):
            yield f"{label}: {_names(source, rows)}"


def _names(source: Source, rows: Ints) -> str:
    return _some([source.index[row].id for row in rows[:_NAMES_SHOWN].tolist()], len(rows))


def _some(shown: list[str], total: int) -> str:
    return ", ".join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
