"""Bringing HDR and wide-gamut frames to BT.709."""

import threading

import av
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, ColorTrc

from kinoloom.media.filters import FilterChain

_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_WIDE_GAMUT = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
_FILTERS = ("scale=out_transfer=bt709:out_primaries=bt709:intent=perceptual:threads=1", "format=rgb24")

# A chain spends seconds on its colour table and then milliseconds on a frame, so chains outlive the read.
_chains: dict[object, FilterChain] = {}
_chains_lock = threading.Lock()
_MAX_CHAINS = 16


def needs_tone_map(frame: av.VideoFrame) -> bool:
    return frame.color_trc in _HDR or frame.color_primaries in _WIDE_GAMUT


def tone_map(frame: av.VideoFrame, trust_mastering: bool) -> av.VideoFrame:
    """Map a 16-bit RGB frame to 8-bit BT.709, rolling highlights off towards the peak that it was mastered for."""
    if not trust_mastering:
        frame = _without_side_data(frame)
    mastering = frame.side_data.get(SideData.MASTERING_DISPLAY_METADATA)
    key = (frame.width, frame.height, frame.color_trc, frame.color_primaries, mastering and bytes(mastering))
    with _chains_lock:
        if key not in _chains:
            if len(_chains) >= _MAX_CHAINS:
                del _chains[next(iter(_chains))]
            _chains[key] = FilterChain(frame, _FILTERS)
        return _chains[key](frame)


def _without_side_data(frame: av.VideoFrame) -> av.VideoFrame:
    bare = av.VideoFrame.from_ndarray(frame.to_ndarray(), frame.format.name)
    bare.colorspace, bare.color_range = frame.colorspace, frame.color_range
    bare.color_trc, bare.color_primaries = frame.color_trc, frame.color_primaries
    return bare
