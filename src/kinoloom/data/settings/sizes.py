"""Cosmos's tables of sizes."""

import re
from typing import Literal

from kinoloom.core.geometry import Size

SizeTable = Literal["256", "480", "480p", "512", "720", "720p", "720robocasa", "1024", "1080"]
Aspect = Literal["1,1", "4,3", "16,9", "3,4", "9,16"]

_TABLES: dict[str, tuple[Size, Size, Size]] = {
    "256": ((256, 256), (320, 256), (320, 192)),
    "480": ((480, 480), (640, 480), (768, 432)),
    "480p": ((640, 640), (640, 480), (832, 480)),
    "512": ((512, 512), (640, 512), (640, 384)),
    "720": ((960, 960), (960, 704), (1280, 704)),
    "720p": ((960, 960), (960, 720), (1280, 720)),
    "720robocasa": ((720, 720), (960, 720), (1280, 720)),
    "1024": ((1024, 1024), (1280, 1024), (1280, 768)),
    "1080": ((1024, 1024), (1440, 1056), (1920, 1056)),
}
_IMAGE_TABLES = _TABLES | {"1024": ((1024, 1024), (1168, 880), (1360, 768))}


def table_size(table: SizeTable, source: Size, aspect: str | None = None, *, still: bool = False) -> Size:
    """The table's size for an aspect, or else the one whose shape is nearest that of `source`."""
    square, standard, wide = (_IMAGE_TABLES if still else _TABLES)[table]
    sizes = {"1,1": square, "4,3": standard, "16,9": wide, "3,4": standard[::-1], "9,16": wide[::-1]}
    nearest = min(sizes.values(), key=lambda size: abs(size[0] / size[1] - source[0] / source[1]))
    return sizes.get(aspect or "", nearest)


def labelled_aspect(location: str) -> str | None:
    """The aspect that a wdinfo path gives, as in `aspect_ratio_16_9`."""
    label = re.search(r"aspect_ratio_(\d+)_(\d+)", location)
    return f"{label[1]},{label[2]}" if label else None
