"""The page on which a curated set is reviewed. It holds the rows as data, and draws only those in view."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from kinoloom.core.files import digest
from kinoloom.core.settings import is_url
from kinoloom.io.storage import redact
from kinoloom.tools.curation import previews
from kinoloom.tools.curation.decisions import BY_HAND, FORMAT, Decision, can_be_restored, subject_of
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.store import Store
from kinoloom.tools.report.page import link, write_page

REVIEW = "review.html"


def write_review(
    path: Path,
    title: str,
    rows: Sequence[Row],
    pieces: Iterable[Row],
    store: Store,
    decisions: Sequence[Decision] = (),
    failures: Sequence[Mapping[str, str]] = (),
) -> None:
    """`pieces` are the spans in which the videos were decoded, each of which has a preview in the store."""
    videos = {row.source_id: row for row in rows}
    places = {name: place for place, name in enumerate(videos)}
    shown, faults = defaultdict(list), defaultdict(list)
    for piece in pieces:
        if (file := previews.preview_path(piece, store)).exists():
            shown[piece.source_id].append((piece, link(file, path)))
    for failure in failures:
        faults[failure["id"]].append(redact(failure["reason"]))
    data = {
        "videos": [_video(row, path) for row in videos.values()],
        "clips": [
            _clip(row, path)
            | {"video": places[row.source_id], "faults": faults.get(row.id, [])}
            | {"preview": list(_preview(row, shown[row.source_id]))}
            for row in rows
        ],
        "decisions": [each.model_dump(exclude_none=True) for each in decisions],
        "format": FORMAT,
        "byHand": BY_HAND,
        "fps": previews.FPS,
    }
    write_page(
        "review.html",
        path,
        name=redact(title),
        data=data | {"edition": digest(data)},
        scores=list(dict.fromkeys(name for row in rows for name in row.scores)),
        folder=path.resolve().parent.name,
        size=(1280, 720),
    )


def _video(row: Row, page: Path) -> dict[str, Any]:
    stream = row.stream
    is_file = not is_url(stream.location) and stream.length is None
    return {
        "id": row.source_id,
        "digest": stream.digest,
        "size": (stream.width, stream.height),
        "file": link(Path(stream.location), page) if is_file else None,
    }


def _clip(row: Row, page: Path) -> dict[str, Any]:
    subject = subject_of(row)
    files = {"mask": row.columns.get("mask"), **row.columns.get("controls", {})}
    return {
        "id": row.id,
        "start": subject["start"],
        "end": subject["end"],
        "crop": row.crop,
        "captions": [{"text": each.text, "weight": each.weight, "style": each.style} for each in row.captions],
        "captioner": row.columns.get("captioner"),
        "rejected": row.rejected,
        "detail": redact(row.detail),
        "readable": can_be_restored(row),
        "copyOf": row.duplicate_of,
        "scores": {name: float(f"{value:.4g}") for name, value in row.scores.items() if math.isfinite(value)},
        "files": {name: link(file, page) for name, file in files.items() if isinstance(file, Path)},
    }


def _preview(row: Row, pieces: Sequence[tuple[Row, str]]) -> Iterator[tuple[str, int, int]]:
    """Each preview that shows a row, with the first and last frames inside the row, so that no neighbour's shows."""
    for piece, url in pieces:
        if row.end is None or piece.end is None:
            yield url, 0, 0
        elif piece.start < row.end and row.start < piece.end:
            first = math.ceil(max(row.start - piece.start, Fraction(0)) * previews.FPS)
            last = math.floor((min(row.end, piece.end) - piece.start - 1 / row.stream.fps) * previews.FPS)
            if first <= last:
                yield url, first, last
