"""Writing videos that browsers play, images and sound."""

import wave
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from io import BytesIO
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from PIL import Image

from kinoloom.core.errors import InputError
from kinoloom.core.files import atomic
from kinoloom.core.geometry import Size
from kinoloom.io.media.convert import Pixels
from kinoloom.io.media.limits import MAX_SAMPLE_RATE
from kinoloom.io.media.samples import Samples, cut, resample
from kinoloom.io.media.timeline import Number, checked_rate, whole

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_ENCODER_THREADS = 2  # Fixed, because x264's output depends on it.
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
_UNBIASED = _EXACT | Interpolation.FULL_CHR_H_INT  # Without it, RGB comes out two levels too dark.
_AUDIO_RATE = 48_000  # At a low rate AAC's blocks are so long that they smear a click.
_AUDIO_BITS = 96_000  # A second, for each channel.


def write_video(
    path: str | Path,
    frames: Pixels | Iterable[Pixels],
    fps: Number,
    *,
    audio: Samples | None = None,
    audio_rate: int | None = None,
) -> None:
    """Write uint8 RGB frames, `[H, W, 3]` each, as H.264 in MP4. The same frames always give the same bytes.

    Browsers need even sides, so an odd one grows by a copy of its last row or column.

    `audio` is float `[channels, samples]`, mono or stereo, at `audio_rate` samples a second. It starts with the first
    frame, is cut or filled with silence to end with the last, and is written as AAC at 48 kHz.
    """
    sound = None if audio is None else _checked_sound(path, audio, audio_rate)
    rate = checked_rate(fps).limit_denominator(65535)  # FFmpeg's fractions have 32 bits.
    rest = (_checked(path, frame) for frame in frames)
    first = next(rest, None)
    if first is None:
        raise InputError(f"There are no frames to write to {path}; give at least one.")
    height, width, _ = first.shape

    with (
        atomic(Path(path)) as partial,
        av.open(f"file:{partial}", "w", format="mp4", options={"movflags": "+faststart", "fflags": "+bitexact"}) as mp4,
    ):
        # Without cpu-independent, x264 gives different files for the same frames on some CPUs.
        options = {"crf": "16", "preset": "fast", "x264-params": "cpu-independent=1"}
        stream = mp4.add_stream("libx264", rate, options=options)
        assert isinstance(stream, av.VideoStream)
        _set_up(stream, (width, height), _ENCODER_THREADS)
        track = None if sound is None else _Track(mp4, sound)
        reformatter = VideoReformatter()
        for number, pixels in enumerate(chain([first], rest)):
            if pixels.shape != first.shape:
                raise InputError(f"Frame {number} for {path} has shape {pixels.shape}; make all {first.shape}.")
            frame = _to_yuv(pixels, reformatter)
            frame.pts = number
            mp4.mux(stream.encode(frame))
            if track:
                mp4.mux(track.encode_until((number + 1) / rate))
        mp4.mux(stream.encode(None))
        if track:
            mp4.mux(track.stream.encode(None))


@contextmanager
def timed_video(path: Path, size: Size, ticks_per_second: int, crf: int) -> Iterator[Callable[[Pixels, int], None]]:
    """Write frames that each have their own time. Yields `add(frame, tick)`, whose ticks must rise."""
    time_base, reformatter = Fraction(1, ticks_per_second), VideoReformatter()
    with atomic(path) as partial, av.open(f"file:{partial}", "w", format="mp4", options={"fflags": "+bitexact"}) as mp4:
        # No frame is reordered, as one that is held for minutes would then shift the file's start.
        options = {"crf": str(crf), "preset": "superfast", "bf": "0", "g": "50", "x264-params": "cpu-independent=1"}
        stream = mp4.add_stream("libx264", options=options, time_base=time_base)
        assert isinstance(stream, av.VideoStream)
        _set_up(stream, size, threads=1)

        def add(pixels: Pixels, tick: int) -> None:
            frame = _to_yuv(pixels, reformatter)
            frame.pts, frame.time_base = tick, time_base
            mp4.mux(stream.encode(frame))

        yield add
        mp4.mux(stream.encode(None))


def compressed(frames: Pixels, crf: int) -> Pixels:
    """Frames [T, H, W, 3] as they are after H.264 at this CRF has compressed each as a video of its own."""
    height, width, results = *frames.shape[1:3], []
    for pixels in frames:
        with av.open(file := BytesIO(), "w", format="mp4") as mp4:
            options = {"crf": str(crf), "preset": "veryfast", "x264-params": "cpu-independent=1"}
            stream = mp4.add_stream("libx264", 1, options=options)
            assert isinstance(stream, av.VideoStream)
            _set_up(stream, (width, height), threads=1)
            mp4.mux([*stream.encode(_to_yuv(pixels, VideoReformatter())), *stream.encode(None)])
        with av.open(BytesIO(file.getvalue()), "r") as written:
            decoded = next(written.decode(video=0))
            results.append(decoded.to_ndarray(format="rgb24", interpolation=_UNBIASED)[:height, :width])
    return np.stack(results)


def _set_up(stream: av.VideoStream, size: Size, threads: int) -> None:
    """Set an encoder to take what `_to_yuv` makes of frames of this size."""
    encoder, (width, height) = stream.codec_context, size
    encoder.width, encoder.height, encoder.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
    encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
    encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
    encoder.thread_count, encoder.thread_type = threads, "FRAME"


class _Track:
    """The sound of an MP4, which is encoded in step with the frames so that the two are interleaved."""

    def __init__(self, mp4: OutputContainer, sound: Samples) -> None:
        self._sound, self._layout, self._written = sound, "mono" if len(sound) == 1 else "stereo", 0
        self.stream = mp4.add_stream("aac", _AUDIO_RATE, layout=self._layout, bit_rate=_AUDIO_BITS * len(sound))
        self.stream.codec_context.thread_count = 1  # Its filter graph takes as many; see `samples.py`.

    def encode_until(self, seconds: Fraction) -> Sequence["av.Packet[av.AudioStream]"]:
        length = round(seconds * _AUDIO_RATE) - self._written
        if not length:
            return []
        frame = av.AudioFrame.from_ndarray(cut(self._sound, self._written, length), format="fltp", layout=self._layout)
        frame.sample_rate, frame.time_base, frame.pts = _AUDIO_RATE, Fraction(1, _AUDIO_RATE), self._written
        self._written += length
        return self.stream.encode(frame)


def write_image(path: str | Path, frame: Pixels) -> None:
    """Write one uint8 RGB frame, `[H, W, 3]`, in the format that the suffix names."""
    format = _IMAGE_FORMATS.get(Path(path).suffix.lower())
    if format is None:
        raise InputError(f"{path} names no image format that can be written; end it in {', '.join(_IMAGE_FORMATS)}.")
    image = Image.fromarray(_checked(path, frame))
    with atomic(Path(path)) as partial:
        image.save(partial, format, quality=92)


def write_wave(path: str | Path, audio: Samples, audio_rate: int) -> None:
    """Write sound as `write_video` takes it, as a 16-bit WAV file at 48 kHz."""
    sound = _checked_sound(path, audio, audio_rate).clip(-1, 1)  # resampling may overshoot
    with atomic(Path(path)) as partial, wave.open(str(partial), "wb") as file:
        file.setparams((len(sound), 2, _AUDIO_RATE, 0, "NONE", ""))
        file.writeframes((sound.T * 32767).round().astype(np.int16).tobytes())


def _checked(path: str | Path, frame: Pixels) -> Pixels:
    frame = np.asarray(frame)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or frame.size == 0:
        raise InputError(f"A frame for {path} is {frame.dtype} of shape {frame.shape}; give uint8 [H, W, 3].")
    return frame


def _checked_sound(path: str | Path, audio: Samples, audio_rate: int | None) -> Samples:
    """Sound at the rate that is written, within full scale. An untrained model may give any value."""
    audio, rate = np.asarray(audio), whole(audio_rate, "audio_rate", least=1, most=MAX_SAMPLE_RATE)
    if audio.dtype.kind != "f" or audio.ndim != 2 or len(audio) not in (1, 2):
        raise InputError(f"The sound for {path} is {audio.dtype} of shape {audio.shape}; give float [1 or 2, samples].")
    audio = np.nan_to_num(audio).clip(-1, 1).astype(np.float32)
    return resample(audio, 0, rate, _AUDIO_RATE, range(audio.shape[1] * _AUDIO_RATE // rate))


def _to_yuv(pixels: Pixels, reformatter: VideoReformatter) -> av.VideoFrame:
    height, width, _ = pixels.shape
    even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    return reformatter.reformat(
        av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24"),
        format="yuv420p",
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
        interpolation=_EXACT,
        threads=1,
    )
