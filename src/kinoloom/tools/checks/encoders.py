"""Checks that the VAE and the other encoders load, and give usable results."""

from collections.abc import Sequence
from statistics import fmean

from kinoloom.data.decode import decode
from kinoloom.data.formats.registry import reader_of
from kinoloom.data.specs import FrameSlice
from kinoloom.engine.cache.cache import Cache
from kinoloom.families.base import EncodeRequest
from kinoloom.io.console import count
from kinoloom.io.media import resize
from kinoloom.tools.checks.examples import Case
from kinoloom.tools.checks.findings import Verdict
from kinoloom.tools.evaluation.scores import psnr, squared_error

LEAST_DECIBELS = 20.0
"""The lowest PSNR of a VAE round trip that passes. It is an error of a tenth of the range in every pixel."""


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
    """Check that the VAE reconstructs the clips from their latents."""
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
