"""Bringing HDR and wide-gamut frames to BT.709."""

import threading
from functools import cache
from typing import NamedTuple, cast

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, ColorTrc
from numpy.typing import NDArray

from kinoloom.io.media import amendments
from kinoloom.io.media.filters import FilterChain

_PQ, _HLG, _SRGB = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67, ColorTrc.IEC61966_2_1
_FROM_2020 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))
_TO_709: dict[int, tuple[tuple[float, ...], ...]] = {  # of linear light
    ColorPrimaries.BT709: ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    ColorPrimaries.BT2020: _FROM_2020,
    ColorPrimaries.SMPTE431: ((1.1575, -0.1550, -0.0026), (-0.0415, 1.0457, -0.0042), (-0.0181, -0.0786, 1.0966)),
    ColorPrimaries.SMPTE432: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983)),
}
_LUMINANCE_2020 = np.array([0.2627, 0.6780, 0.0593], np.float32)
_WHITE_NITS = 203  # Diffuse white, by ITU-R BT.2408. Light is measured in multiples of it.
_PEAK = 1000 / _WHITE_NITS  # HLG's nominal peak, and the usual one of HDR10.
_KNEE = 0.5  # About the brightest skin. Up to here light is left as it is.
_PIXELS_AT_ONCE = 1 << 14  # They stay in the processor's cache between the steps.

_FILTERS = ("scale=out_transfer=bt709:out_primaries=bt709:intent=perceptual:threads=1", "format=rgb24")
_TILE_WIDTH, _TILE_HEIGHT = 1024, 16
_MOST_KEPT = 16


class ColourTags(NamedTuple):
    """The code points of ITU-T H.273 for a picture's primaries and transfer curve."""

    primaries: int
    transfer: int

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "ColourTags":
        return cls(frame.color_primaries, frame.color_trc)

    @property
    def hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def wide_gamut(self) -> bool:
        return self.primaries in _TO_709 and self.primaries != ColorPrimaries.BT709

    @property
    def amendment(self) -> str | None:
        """The amendment of a video with these tags, which FFmpeg's scaler would make too dark or too pale."""
        if self.hdr:
            return amendments.HDR
        return amendments.GAMUT if self.wide_gamut and self.transfer == _SRGB else None


def tone_map(frame: av.VideoFrame, trust_mastering: bool) -> NDArray[np.uint8]:
    """Map a 16-bit RGB frame that is HDR or has a wide gamut to 8-bit BT.709, [H, W, 3]."""
    tags = ColourTags.of(frame)
    if not tags.amendment:
        return _map_gamut(frame if trust_mastering else _without_side_data(frame))
    signal = frame.to_ndarray().reshape(-1, 3)
    pixels = np.empty(signal.shape, np.uint8)
    for start in range(0, len(signal), _PIXELS_AT_ONCE):
        part = slice(start, start + _PIXELS_AT_ONCE)
        pixels[part] = _map_light(signal[part].T, tags).T
    return pixels.reshape(frame.height, frame.width, 3)


def _map_light(signal: NDArray[np.generic], tags: ColourTags) -> NDArray[np.uint8]:
    """The 8-bit BT.709 of a 16-bit signal, both [3, pixels].

    Shadows and mid-tones keep their light, so that HDR clips match the SDR ones beside them. The curve is the same
    whatever the mastering data, so that it cannot change between frames or clips.
    """
    light = _light(tags.transfer).take(cast(NDArray[np.uint16], signal))
    if tags.transfer == _HLG:  # It records the scene's light, and a display adds a gamma of 1.2.
        light *= _PEAK * np.einsum("c,cp->p", _LUMINANCE_2020, light) ** 0.2
    light = np.einsum("dc,cp->dp", np.array(_TO_709.get(tags.primaries, _FROM_2020), np.float32), light)
    if tags.hdr:
        # A Möbius curve leaves the knee at a slope of 1 and takes the peak to 1. Channels share a gain, to keep hues.
        brightest = light.max(0).clip(min=_KNEE)
        excess = brightest - _KNEE
        rolled_off = _KNEE + excess / (1 + excess * (1 / (1 - _KNEE) - 1 / (_PEAK - _KNEE)))
        light *= rolled_off.clip(max=1) / brightest
    return _levels(srgb=not tags.hdr).take((light.clip(0, 1) * 65535 + 0.5).astype(np.uint16))


@cache
def _light(transfer: int) -> NDArray[np.float32]:
    """The linear light of each 16-bit code, by the equations of ITU-R BT.2100 or of sRGB."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        ratio = (root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)
        light = 10_000 / _WHITE_NITS * ratio ** (1 / 0.1593017578125)
    elif transfer == _HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _levels(*, srgb: bool) -> NDArray[np.uint8]:
    """The 8-bit level for each of 65,536 steps of light, on an sRGB display or else on one of gamma 2.4."""
    light = np.linspace(0, 1, 2**16)
    signal = np.interp(light, _light(_SRGB), light) if srgb else light ** (1 / 2.4)
    return (255 * signal).round().astype(np.uint8)


class _Mapper:
    """Has FFmpeg map SDR frames of one transfer curve, wide gamut and mastering display.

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


def _map_gamut(frame: av.VideoFrame) -> NDArray[np.uint8]:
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
