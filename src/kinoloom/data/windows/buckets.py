"""Aspect buckets: the size that each clip is trained at."""

import math
from functools import cache

import numpy as np

from kinoloom.core.geometry import Geometry, Size
from kinoloom.core.rng import Ints
from kinoloom.data.index.refusals import Mask
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.sizes import labelled_aspect, table_size


@cache
def buckets(resolution: Size, multiple: int) -> tuple[Size, ...]:
    """Sizes of about the area of `resolution`, from 1:4 to 4:1. These are musubi-tuner's."""
    area = resolution[0] * resolution[1]
    root = math.isqrt(area)
    found = {(multiple, multiple)} if root < multiple else set()
    for width in range(max(root // 2 // multiple, 1) * multiple, root + multiple, multiple):
        if height := area // width // multiple * multiple:
            found |= {(width, height), (height, width)}
    return tuple(sorted(found))


def choose_bucket(source: Size, resolution: Size, multiple: int, *, upscale: bool = True) -> Size:
    """The bucket nearest in aspect. Without `upscale`, a small source keeps its own size, rounded down."""
    width, height = source
    if not upscale and width * height <= resolution[0] * resolution[1]:
        return max(width // multiple, 1) * multiple, max(height // multiple, 1) * multiple
    return min(buckets(resolution, multiple), key=lambda size: abs(size[0] / size[1] - width / height))


def assign_buckets(settings: DataSettings, geometry: Geometry, sizes: Ints, still: Mask) -> tuple[list[Size], Ints]:
    """The distinct buckets, and the index among them of each clip's, [clips]. `sizes` is [clips, 2]."""
    resolution = settings.resolution or geometry.resolution
    if not settings.buckets and not settings.size_table:
        return [resolution], np.zeros(len(sizes), np.int64)

    def bucket(size: Size, still: bool) -> Size:
        if not settings.size_table:
            return choose_bucket(size, resolution, geometry.multiple, upscale=settings.upscale)
        size = table_size(settings.size_table, size, settings.aspect or labelled_aspect(settings.source), still=still)
        geometry.check_size(size, f"A size in table {settings.size_table}")
        return size

    codes, size_of = np.unique((sizes[:, 0] << 31 | sizes[:, 1]) << 1 | still, return_inverse=True)
    chosen = [bucket(divmod(code >> 1, 1 << 31), bool(code & 1)) for code in codes.tolist()]
    distinct = sorted(set(chosen))
    return distinct, np.array([distinct.index(bucket) for bucket in chosen], np.int64)[size_of]
