"""The page of a scan: one file, with its previews inside it."""

import base64
import mimetypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinoloom.core.rng import Ints
from kinoloom.data.corpus.alignment import early_end
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.sounds import Sounds
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.captions import with_trigger
from kinoloom.io.storage import redact
from kinoloom.tools.report.data import describe
from kinoloom.tools.report.galleries import Picture
from kinoloom.tools.report.page import write_page
from kinoloom.tools.report.preview_files import PreviewFiles
from kinoloom.tools.report.previews import Preview

_WIDEST = 384
_MOST_LISTED = 200_000
_CAPTION_BUDGET = 30_000_000
"""Characters of caption in the page, shared equally among the clips."""


class Listed(NamedTuple):
    """A clip in the list that the search box filters. The page holds these as data, and draws only a few."""

    id: str
    fault: str
    """Empty for a clip that is used."""
    text: str
    """Its captions, or why it was left out."""
    facts: str


def write_scan_report(
    corpus: Corpus, previews: Sequence[Preview], path: Path, *, windows: bool = True, width: int | None = None
) -> None:
    sources = describe(corpus, windows=windows)["sources"]
    total = sum(len(source.index) for source in corpus.sources)
    share = min(_MOST_LISTED / max(total, 1), 1)
    letters = _CAPTION_BUDGET // max(min(total, _MOST_LISTED), 1)
    clips = [clip for each in corpus.sources for clip in _listed(each, int(share * len(each.index)), letters)]
    with TemporaryDirectory() as folder:

        def embedded(name: str, file: str) -> Picture:
            content = base64.b64encode(Path(folder, file).read_bytes()).decode()
            return Picture(name, f"data:{mimetypes.guess_type(file)[0]};base64,{content}", file.endswith(".mp4"))

        write_page(
            "scan.html",
            path,
            names=dict.fromkeys(_name(source["source"]) for source in sources),
            sources=sources,
            as_trained=windows,
            previews=PreviewFiles(Path(folder), width, _WIDEST).write(previews),
            embedded=embedded,
            width=width,
            size=previews[0].views[0].target.size if previews else (16, 9),
            clips=sorted(clips, key=lambda clip: not clip.fault),
            partial=share < 1,
        )


def _name(source: str) -> str:
    """A source's short name. A glob pattern says little alone, so it keeps its folder."""
    path = Path(source)
    return f"{path.parent.name}/{path.name}" if {*path.name} & {*"*?{"} else path.name


def _listed(source: Source, most: int, letters: int) -> Iterator[Listed]:
    """Up to `most` of a source's clips. Rejected ones come first, so they are the last to be dropped."""
    task, rejected = next(iter(source.tasks)), np.flatnonzero(source.listed & ~source.used)[:most]
    for row in rejected.tolist():
        clip = source.index[row]
        if refusal := source.refusal(row, clip, task):
            yield Listed(redact(clip.id), refusal.fault, redact(refusal.reason), "")
    yield from _used(source, np.flatnonzero(source.used)[: most - len(rejected)], letters)


def _used(source: Source, rows: Ints, letters: int) -> Iterator[Listed]:
    """The clips that are used, read from the index's columns: making a `Clip` of each takes several times as long."""
    settings, column = source.settings, source.index.column
    table = source.index.table.select(["id", "captions"]).take(pa.array(rows))
    seconds = column("duration.n")[rows] / column("duration.d")[rows]
    numbers = (
        each.tolist() for each in (rows, seconds, *(column(name)[rows] for name in ("width", "height", "frames")))
    )
    any_sound = settings.audio or source.checks.sounds.present.any() or source.checks.sounds.unreadable.any()
    for entry, row, length, width, height, frames in zip(table.to_pylist(), *numbers, strict=True):
        texts = dict.fromkeys(caption["text"] for caption in entry["captions"] if caption["text"])
        text = "\n".join(with_trigger(text, settings) for text in texts or [settings.default_caption])
        facts = [f"{width}×{height}", "image" if frames == 1 else f"{length:.1f} s"]
        facts += [early_end(source.index[row])] if source.checks.alignment.ends_early[row] else []
        facts += _sound(source.checks.sounds, row) if any_sound else []
        facts += ["held out"] if source.held_out[row] else []
        facts += [f"not for {task}" for task, serves in source.serves.items() if not serves[row]]
        yield Listed(redact(entry["id"]), "", text if len(text) <= letters else f"{text[:letters]}…", ", ".join(facts))


def _sound(sounds: Sounds, row: int) -> list[str]:
    if not sounds.listened[row]:
        return []
    return [f"sound {flaw}" for flaw in sounds.flaws_of(row)] or ["with sound" if sounds.present[row] else "no sound"]
