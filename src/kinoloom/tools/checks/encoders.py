"""Checks that the VAE and the other encoders load, and give usable results."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.sound import SILENT_BELOW
from kinoloom.data.decode import decode, decode_sound
from kinoloom.data.formats.registry import reader_of
from kinoloom.data.specs import FrameSlice, SoundSlice
from kinoloom.engine.cache.cache import Cache
from kinoloom.families.base import EncodeRequest
from kinoloom.io.console import count
from kinoloom.io.media import resize
from kinoloom.io.media.samples import Samples
from kinoloom.tools.checks.examples import Case
from kinoloom.tools.checks.findings import Verdict
from kinoloom.tools.evaluation.scores import psnr, squared_error

LEAST_DECIBELS = 20.0
"""The lowest PSNR of a VAE round trip that passes. It is an error of a tenth of the range in every pixel."""
MOST_SOUND_DECIBELS = 10.0
"""The largest mean error in the level of sound that passes, which is heard as twice or half as loud."""

_OCTAVES = 125, 250, 500, 1000, 2000, 4000
_CELLS_PER_SECOND = 8
_HEARD_DECIBELS = 40
"""What is further than this below a sound's loudest moment is not compared."""


def check_encoders(cache: Cache, requests: Sequence[EncodeRequest]) -> Verdict:
    """Check that every request encodes to finite values. Results are cached, and one encoder is loaded at a time."""
    names = sorted({request.encoder for request in requests})
    for name in names:
        try:
            results = (cache.result(request) for request in requests if request.encoder == name)
            finite = all(tensor.isfinite().all() for result in results for tensor in result.values())
        finally:
            cache.encoders.release()
        if not finite:
            remedy = 'check its weights, or set cache.dtype = "float32"'
            return Verdict("failed", f"the {name} encoder gave values that are not finite; {remedy}.")
    return Verdict(
        "passed", f"{' and '.join(names)} loaded, and gave finite values for {count(len(requests), 'input')}"
    )


def check_round_trip(cache: Cache, cases: Sequence[Case]) -> Verdict:
    """Check that the VAE reconstructs the clips from their latents, and the audio codec their sound."""
    verdict = _check_pictures(cache, cases)
    try:
        errors = [error for case in cases if case.whole.sound for error in _sound_errors(cache, case.whole.sound)]
    finally:
        cache.encoders.release()
    if verdict.status != "passed" or not errors:
        return verdict
    mean = fmean(errors)
    detail = f"{verdict.detail}, and their sound within {mean:.1f} dB (at most {MOST_SOUND_DECIBELS:.0f})"
    figures = {**verdict.figures, "sound_error": mean}
    if not mean <= MOST_SOUND_DECIBELS:
        return Verdict("failed", f"{detail}; check that the audio VAE and the vocoder are this model's own.", figures)
    return Verdict("passed", detail, figures)


def _check_pictures(cache: Cache, cases: Sequence[Case]) -> Verdict:
    slices = [case.right.example.targets[0] for case in cases]
    try:
        scores = [_round_trip(cache, each) for each in slices if reader_of(each.stream).has_pixels(each.stream)]
    finally:
        cache.encoders.release()
    if not scores:
        return Verdict("skipped", "the source holds latents, and no pixels to compare them with")
    mean = fmean(scores)
    detail = f"{count(len(scores), 'clip')} came back at a PSNR of {mean:.1f} dB (at least {LEAST_DECIBELS:.0f})"
    if not mean >= LEAST_DECIBELS:
        return Verdict("failed", f"{detail}; check that model.vae is this model's own, and whole.", {"psnr": mean})
    return Verdict("passed", detail, {"psnr": mean})


def _round_trip(cache: Cache, frame_slice: FrameSlice) -> float:
    (pixels,) = decode([frame_slice])
    returned = cache.encoders.decode(cache.result(cache.family.latent_request(frame_slice))["mean"])
    if returned.shape != pixels.shape:  # a VAE may work on a stretched picture
        returned = resize(returned, frame_slice.size, "stretch")
    return psnr(fmean(squared_error(*pair) for pair in zip(returned, pixels, strict=True)))


def _sound_errors(cache: Cache, sound: SoundSlice) -> list[float]:
    """How far a round trip changes each level that can be heard, in decibels. A codec need not keep the phase."""
    audio, request = cache.family.geometry.audio, cache.family.sound_request(sound)
    assert audio and request.sound
    if np.abs(samples := decode_sound(request.sound)).max() < SILENT_BELOW:
        return []
    given = _levels(samples, audio.rate)
    returned = _levels(cache.encoders.decode_sound(cache.result(request)["mean"]), audio.decoded_rate)
    if not (cells := min(len(given), len(returned))):
        return []
    floor = given.max() - _HEARD_DECIBELS
    given, returned = (np.maximum(each[:cells], floor) for each in (given, returned))
    return np.abs(given - returned)[(given != floor) | (returned != floor)].tolist()


def _levels(samples: Samples, rate: int) -> NDArray[np.float64]:
    """The power of each eighth of a second in each octave, in decibels, [cells, octaves]."""
    length = rate // _CELLS_PER_SECOND
    cells = samples[:, : samples.shape[1] // length * length].reshape(len(samples), -1, length)
    powers = (np.abs(np.fft.rfft(cells * np.hanning(length)) / length) ** 2).mean(0)
    octaves = np.add.reduceat(powers, np.array(_OCTAVES) // _CELLS_PER_SECOND, axis=1)[:, :-1]
    return 10 * np.log10(octaves + 1e-20)
