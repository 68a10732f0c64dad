"""Bringing HDR and wide-gamut frames to BT.709."""

import threading
from typing import cast

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, ColorTrc
from numpy.typing import NDArray

from kinoloom.io.media.filters import FilterChain

_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_WIDE_GAMUT = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
_FILTERS = ("scale=out_transfer=bt709:out_primaries=bt709:intent=perceptual:threads=1", "format=rgb24")
_TILE_WIDTH, _TILE_HEIGHT = 1024, 16
_MOST_KEPT = 16


class _Mapper:
    """Tone-maps frames of one transfer curve, gamut and mastering display.

    FFmpeg spends seconds on its colour table, and does so again for each size. Each pixel is mapped alone, so frames
    of every size go through one tile, which has the first frame's colour tags and mastering data.
    """

    def __init__(self, like: av.VideoFrame) -> None:
        # HDR10+ metadata holds for one shot, and the tile will serve others.
        size = f"scale=w={_TILE_WIDTH}:h={_TILE_HEIGHT}:flags=neighbor"
        self._tile = FilterChain(like, [size, "sidedata=mode=delete:type=DYNAMIC_HDR_PLUS"])(like)
        self._chain = FilterChain(self._tile, _FILTERS)

    def __call__(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        pixels = frame.to_ndarray().reshape(-1, 3)
        tiles = np.pad(pixels, ((0, -len(pixels) % (_TILE_WIDTH * _TILE_HEIGHT)), (0, 0)))
        mapped = np.stack([self._map(tile) for tile in tiles.reshape(-1, _TILE_HEIGHT, _TILE_WIDTH * 3)])
        return mapped.reshape(-1, 3)[: len(pixels)].reshape(frame.height, frame.width, 3)

    def _map(self, rows: NDArray[np.generic]) -> NDArray[np.generic]:
        self._tile.make_writable()
        plane = np.frombuffer(cast(memoryview, self._tile.planes[0]), "<u2").reshape(_TILE_HEIGHT, -1)
        plane[:, : rows.shape[1]] = rows
        return self._chain(self._tile).to_ndarray()


_mappers: dict[object, _Mapper] = {}
_lock = threading.Lock()


def needs_tone_map(frame: av.VideoFrame) -> bool:
    return frame.color_trc in _HDR or frame.color_primaries in _WIDE_GAMUT


def tone_map(frame: av.VideoFrame, trust_mastering: bool) -> NDArray[np.uint8]:
    """Map a 16-bit RGB frame to 8-bit BT.709, rolling highlights off towards the peak that it was mastered for."""
    if not trust_mastering:
        frame = _without_side_data(frame)
    mastering = frame.side_data.get(SideData.MASTERING_DISPLAY_METADATA)
    key = (frame.color_trc, frame.color_primaries, mastering and bytes(mastering))
    with _lock:
        if key not in _mappers:
            if len(_mappers) >= _MOST_KEPT:
                del _mappers[next(iter(_mappers))]
            _mappers[key] = _Mapper(frame)
        return _mappers[key](frame)


def _without_side_data(frame: av.VideoFrame) -> av.VideoFrame:
    bare = av.VideoFrame.from_ndarray(frame.to_ndarray(), frame.format.name)
    bare.colorspace, bare.color_range = frame.colorspace, frame.color_range
    bare.color_trc, bare.color_primaries = frame.color_trc, frame.color_primaries
    return bare
