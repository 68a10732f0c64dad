"""Changing the rate and the channels of sound."""

from collections.abc import Sequence
from math import gcd

import av
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]
"""Sound, [channels, samples], at full scale from -1 to 1."""

SAMPLES_VERSION = 1
"""It goes into the cache keys of sound. Raise it when a file would give other samples."""

_MARGIN = 64  # Samples at the lower rate, which is more than the resampler's filter reaches.
_HALF_POWER = 0.5**0.5
_LEFT = frozenset({"FLC", "BL", "SL", "WL", "SDL", "SSL", "TFL", "TBL", "TSL"})
_RIGHT = frozenset({"FRC", "BR", "SR", "WR", "SDR", "SSR", "TFR", "TBR", "TSR"})


def mix(samples: Samples, speakers: Sequence[str], channels: int) -> Samples:
    """Sound for the `speakers` that FFmpeg names, in another number of channels. It is never louder than full scale.

    Mono is doubled, and is the mean of left and right. Channels beyond those two are left silent.
    """
    if channels == len(speakers):
        return samples
    if len(speakers) == 2:
        speakers = "FL", "FR"  # as a WAV file may not name them
    gains = np.array([_stereo_gains(speaker) for speaker in speakers], np.float32).T
    gains /= gains.sum(axis=1).max() or 1
    matrix = gains.mean(axis=0, keepdims=True) if channels == 1 else np.pad(gains, ((0, channels - 2), (0, 0)))
    return np.einsum("os,sn->on", matrix, samples)


def _stereo_gains(speaker: str) -> tuple[float, float]:
    """How much of a speaker goes to the left and to the right, as in ITU-R BS.775."""
    if speaker in _LEFT | _RIGHT:
        return _HALF_POWER * (speaker in _LEFT), _HALF_POWER * (speaker in _RIGHT)
    own = {"FL": (1.0, 0.0), "FR": (0.0, 1.0), "LFE": (0.0, 0.0), "LFE2": (0.0, 0.0)}
    return own.get(speaker, (_HALF_POWER, _HALF_POWER))


def resample(samples: Samples, first: int, rate: int, new_rate: int, wanted: range) -> Samples:
    """The `wanted` samples at `new_rate`, of sound that begins at sample `first` and is silent on either side.

    Sample 0 is the same instant at both rates, so windows that are resampled apart join up.
    """
    if rate == new_rate:
        return cut(samples, wanted.start - first, len(wanted))
    step, new_step = rate // gcd(rate, new_rate), new_rate // gcd(rate, new_rate)
    margin = _MARGIN * -(-new_rate // rate)
    low, high = (wanted.start - margin) // new_step, -(-(wanted.stop + margin) // new_step)
    padded = cut(samples, low * step - first, (high - low) * step)
    resampled = np.stack([_resample_channel(channel, rate, new_rate) for channel in padded])
    return cut(resampled, wanted.start - low * new_step, len(wanted))


def _resample_channel(channel: Samples, rate: int, new_rate: int) -> Samples:
    # A forked worker that collects a filter graph with threads would wait for them for ever.
    resampler, frames = av.AudioResampler("flt", "mono", new_rate, threads=1), []
    for start in range(0, len(channel), 1 << 20):
        frame = av.AudioFrame.from_ndarray(channel[None, start : start + (1 << 20)], format="flt", layout="mono")
        frame.sample_rate = rate
        frames += resampler.resample(frame)
    return np.concatenate([each.to_ndarray()[0] for each in (*frames, *resampler.resample(None))], dtype=np.float32)


def cut(samples: Samples, start: int, length: int) -> Samples:
    """`length` samples from `start`, with silence for those that are out of range."""
    part = np.zeros((len(samples), length), np.float32)
    low, high = max(start, 0), min(start + length, samples.shape[1])
    if low < high:
        part[:, low - start : high - start] = samples[:, low:high]
    return part
