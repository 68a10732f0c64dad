"""The three loaders: Cosmos's defaults for each, over the same scan and plan that training uses."""

from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry, Size
from kinoloom.core.settings.faults import nearest
from kinoloom.data.corpus.corpus import Corpus, Pool
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.refusals import Mask
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.loaders import samples
from kinoloom.loaders.loader import Builder, Loader
from kinoloom.loaders.options import Options
from kinoloom.loaders.urls import Urls

_OF_THE_TRAINER = {"loss_weight", "caption_dropout", "dropout_keeps_trigger"}
"""The keys of `[[data]]` that only Kinoloom's own trainer acts on."""
_GEOMETRY = Geometry(temporal=1, fps=30)
"""Any number of frames will do, and an image counts as 30 fps."""


def video_loader(source: str | Path, *, frames: int = 121, size: Size | None = None, **keys: Any) -> Loader:
    """Batches of videos, with any controls. `keys` are those of `Options` and of a `[[data]]` table."""
    defaults = {"size_table": "720", "fit": "pad", "fps_limits": (10, 60)}
    if keys.get("controls") and isinstance(options := keys.get("control", {}), dict):
        keys["control"] = {"active": [1]} | options
    return _loader(samples.video, source, frames, size, defaults, keys)


def image_loader(source: str | Path, *, size: Size | None = None, **keys: Any) -> Loader:
    """Batches of images. `keys` are those of `Options` and of a `[[data]]` table."""
    defaults = {"size_table": "1024", "fit": "pad", "caption_type": "ai_v3p1", "windows": "head"}
    return _loader(samples.image, source, 1, size, defaults, keys)


def multiview_loader(source: str | Path, *, frames: int = 93, size: Size | None = None, **keys: Any) -> Loader:
    """Batches of a rig's views, one after another in time. `keys` are those of `Options` and of a `[[data]]` table."""
    defaults = {
        "rig": "driving7",
        "resolution": (1920, 1080),
        "buckets": False,
        "fit": "stretch",
        "windows": "caption_head",
        "caption_styles": {"long": 0.7, "medium": 0.2, "short": 0.1},
    }
    return _loader(samples.multiview, source, frames, size, defaults, keys)


def _loader(
    build: Builder, location: str | Path, frames: int, size: Size | None, defaults: dict[str, Any], keys: dict[str, Any]
) -> Loader:
    options = Options(**{field.name: keys.pop(field.name) for field in fields(Options) if field.name in keys})
    if size is not None:
        keys = {"resolution": size, "buckets": False} | keys
    if "resolution" in keys:
        defaults = defaults | {"size_table": None}
    task = "control" if keys.get("controls") else "t2v"
    table = {"fps": "source"} | defaults | keys | {"source": str(location), "frames": [frames], "tasks": {task: 1}}
    settings = _parse(table)
    if bool(settings.rig) != (build is samples.multiview):
        raise InputError("A rig goes with multiview_loader, and with no other; change `rig`, or the loader.")

    sources = Corpus.scan([settings], _GEOMETRY, Scanner(Path(options.index_folder).absolute())).sources
    if "windows" not in table:
        sources = [_with_usual_windows(source, options) for source in sources]
    pools, rejected, reason = [], Counter[str](), ""
    for number, source in enumerate(sources):
        suited = (source.index.column("frames") == 1) == (build is samples.image)
        chosen = source.held_out if options.validation and source.settings.held_out else ~source.held_out
        pools += _pools(number, source, task, suited & chosen)
        for row in np.flatnonzero(source.listed & ~(source.used & suited)).tolist():
            refusal = source.refusal(row, source.index[row], task)
            rejected[refusal.fault if refusal else "not an image" if build is samples.image else "not a video"] += 1
            reason = refusal.reason if refusal else reason
    if not pools:
        counts = ", ".join(f"{number} {fault}" for fault, number in rejected.most_common())
        remedy = reason or "Check the path, the kind of loader and held_out."
        raise InputError(f"{settings.source} has no usable sample{f' ({counts})' if counts else ''}. {remedy}")
    return Loader(sources, pools, build, options, rejected, Urls.of(sources))


def _parse(table: dict[str, Any]) -> DataSettings:
    known = [*(DataSettings.model_fields.keys() - _OF_THE_TRAINER), "size", *(field.name for field in fields(Options))]
    for key in table.keys() - known:
        raise InputError(f"A loader has no option {key}{nearest(key, known) or '; remove it.'}")
    return DataSettings.checked(table, "The loader's options")


def _with_usual_windows(source: Source, options: Options) -> Source:
    """The source under Cosmos's default window mode: `caption` where captions name frames, or else `random`."""
    ends = pc.struct_field(pc.list_flatten(source.index.table["captions"]), "end_frame")
    windows = "caption" if ends.null_count < len(ends) else "head" if options.validation else "random"
    return Source(source.settings.replace(windows=windows), source.index, source.geometry)


def _pools(number: int, source: Source, task: str, among: Mask) -> list[Pool]:
    """A pool for each size, so that every batch stacks. Steps are dealt by their shares, and none loses a window."""
    pools = []
    for rows in source.windows(task, among).rows_by_size().values():
        windows = source.windows(task, source.index.count(rows) > 0)
        pools.append(Pool(number, task, len(windows), windows))
    return pools
