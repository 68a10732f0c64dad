"""Clips in which a beep starts with each flash, written with plain PyAV so that tests need not trust our writer."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from kinoloom.io.media import read_video

FPS, SECONDS, FLASHES = 25, 9, (2, 7)
_BLOCK = 1024


def beep_clip(
    path: Path,
    codec: str = "aac",
    rate: int = 48000,
    layout: str = "mono",
    *,
    picture_from: float = 0,
    heard: Callable[[float], bool] = lambda seconds: True,
    stamp: Callable[[int], int] = lambda sample: sample,
    shift: int = 0,
) -> Path:
    """Sound is written only where it is `heard`, under the timestamps that `stamp` gives. `shift` moves both clocks."""
    times = np.arange(SECONDS * rate) / rate
    beeps = sum((times >= flash) & (times < flash + 0.1) for flash in FLASHES) * 0.5 * np.sin(2000 * np.pi * times)
    samples = np.tile(beeps.astype(np.float32), (av.AudioLayout(layout).nb_channels, 1))
    with av.open(path, "w") as container:
        quick = ("libvpx", {"deadline": "realtime"}) if path.suffix == ".webm" else ("libx264", {"preset": "veryfast"})
        video = container.add_stream(quick[0], FPS, options=quick[1] | {"g": str(FPS)}, width=32, height=32)
        audio = container.add_stream(codec, rate, layout=layout, options={"strict": "-2", "aac_coder": "fast"})
        video.thread_count = audio.thread_count = 1
        packets = []
        for number in range(round(picture_from * FPS), SECONDS * FPS):
            pixels = np.full((48, 32), 128, np.uint8)
            pixels[:32] = 235 if number / FPS in FLASHES else 16
            picture = av.VideoFrame.from_ndarray(pixels, "yuv420p")
            picture.pts, picture.time_base = number + shift * FPS, Fraction(1, FPS)
            packets += video.encode(picture)
        for start in range(0, len(times), _BLOCK):
            block = av.AudioFrame.from_ndarray(samples[:, start : start + _BLOCK].copy(), "fltp", layout)
            block.sample_rate, block.pts, block.time_base = rate, start, Fraction(1, rate)
            packets += audio.encode(block)
        packets += [*video.encode(None), *audio.encode(None)]
        for packet in sorted(
            packets, key=lambda packet: packet.dts * packet.time_base - shift * (packet.stream is video)
        ):
            if packet.stream is audio:
                if not heard(float(packet.pts * packet.time_base)):
                    continue
                packet.pts = packet.dts = stamp(packet.pts) + int(shift / packet.time_base)
            container.mux(packet)
    return path


def flashes(path: Path) -> list[float]:
    """When each flash begins, on the clock of `read_video`."""
    lit = read_video(path, fps=FPS)[:, 8, 8, 0] > 128
    return ((np.flatnonzero(lit[1:] & ~lit[:-1]) + 1) / FPS).tolist()


def onset(samples: np.ndarray, rate: int, near: float) -> float:
    """When the beep begins that lies within 0.4 s of a time."""
    first = round((near - 0.4) * rate)
    levels = np.abs(samples[0, first : first + round(0.8 * rate)])
    assert levels.max() > 0.1
    return (first + int(np.argmax(levels > 0.4 * levels.max()))) / rate
