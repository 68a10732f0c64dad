"""Stills, animations and folders of frames, read with Pillow."""

import io
import re
import struct
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

import av
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from kinoloom.core.errors import UnusableError
from kinoloom.core.geometry import Size
from kinoloom.io.media import amendments, limits
from kinoloom.io.media.convert import Picture, Pixels, flatten
from kinoloom.io.media.source import File, open_source
from kinoloom.io.media.stills import colour_tags, deep_signal
from kinoloom.io.media.timeline import Timeline
from kinoloom.io.media.truncation import truncated

IMAGE_SUFFIXES = frozenset(
    {".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
    | {".pbm", ".pgm", ".pnm", ".ppm"}
)

FOLDER_FPS = 24
"""The nominal rate of a folder of frames, and of a still."""

# Formats are told by content, since downloads are often misnamed. Pillow's others are left out: some run programs.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "BMP": rb"BM....\0\0\0\0",
    "PPM": rb"P[1-6]\s",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,8}?avi[fs])",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
}
# The further images of a JPEG, TIFF or HEIF file are pages, depth maps or thumbnails, not motion.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, TypeError, struct.error)


def image_format(file: File) -> str | None:
    head = file.read_at(0, 64)
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


class ImageFile:
    """A still or an animation."""

    def __init__(self, file: File, format: str) -> None:
        if file.size > limits.MAX_IMAGE_BYTES:
            raise UnusableError(
                "too large", f"{file.label} is an image of over {limits.MAX_IMAGE_BYTES:,} bytes; scale it down."
            )
        self._name = file.label
        self._format = format
        # Pillow says OSError for bad data too. Once the bytes are in memory, that is all it can mean.
        self._data = file.read_at(0, file.size)
        with self._open() as image:
            self.timeline = self._timeline(image)
            self._tags = colour_tags(image, self._data)

    def displayed_size(self) -> Size:
        with self._open() as image:
            width, height = image.size
            # Only decoding shows that an image is intact. JPEG can do it at an eighth of the size.
            image.draft(None, (1, 1))
            image.load()
            on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (height, width) if on_its_side else (width, height)

    def amendments(self) -> Iterator[str]:
        if self._tags:
            yield self._tags.amendment or amendments.GAMUT

    def pictures(self, numbers: Sequence[int]) -> Generator[Picture, None, None]:
        with self._open() as image:
            for number in numbers:
                if len(self.timeline) > 1:
                    image.seek(number)
                yield Picture(self._frame(image))

    def verify(self) -> None:
        for _ in self.pictures(range(len(self.timeline))):
            pass

    def _frame(self, image: Image.Image) -> av.VideoFrame:
        if not self._tags:
            return av.VideoFrame.from_ndarray(_to_rgb(image, image.info.get("icc_profile")), "rgb24")
        plain = len(self.timeline) == 1 and not image.has_transparency_data
        if plain and (signal := deep_signal(image, self._data)) is not None:
            frame = av.VideoFrame.from_ndarray(signal, "rgb48le")
        else:
            frame = av.VideoFrame.from_ndarray(_to_rgb(image), "rgb24")
        frame.color_primaries, frame.color_trc = self._tags
        return frame

    def _timeline(self, image: Image.Image) -> Timeline:
        count = getattr(image, "n_frames", 1) if self._format in _ANIMATED else 1
        if count == 1:
            return Timeline.steady(1, Fraction(FOLDER_FPS))
        budget, delays = limits.Budget(self._name), []
        for number in range(count):
            budget.check()
            image.seek(number)
            image.load()  # WebP and AVIF tell a frame's delay only once it is decoded.
            delay = round(image.info.get("duration", 0) * 1000)
            # Browsers hold a frame for 100 ms if it asks for 10 or less, and animations are made to look right there.
            delays.append(delay if delay > 10_000 else 100_000)
        *ticks, end = accumulate(delays, initial=0)
        return Timeline(ticks, Fraction(1, 1_000_000), Fraction(end, 1_000_000))

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        if self._format == "HEIF":
            import pillow_heif  # Loads a second HEVC decoder, which few runs need.

            pillow_heif.register_heif_opener()
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(io.BytesIO(self._data), formats=[self._format])
            with image:
                limits.check_pixels(self._name, *image.size)
                yield image
        except Image.DecompressionBombError:
            raise limits.too_many_pixels(self._name) from None
        except _PILLOW_ERRORS as error:
            if "truncated" in str(error).lower():
                raise truncated(self._name, "part of the image is missing") from error
            raise UnusableError(
                "unreadable", f"{self._name} is a broken or incomplete {self._format} image; copy it again."
            ) from error


def frame_files(folder: Path) -> list[Path]:
    """The images in a folder by name, with numbers by value: `8.75.png`, `9.png`, `10.png`."""
    images = (path for path in folder.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != ".")
    return sorted(images, key=lambda path: (re.sub(r"\d+(\.\d+)?", _padded, path.name), path.name))


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(24 + len(number[1] or ""))


class FrameFolder:
    """The images in a folder as a video, in the order of `frame_files`."""

    def __init__(self, folder: Path) -> None:
        self._paths = frame_files(folder)
        if not self._paths:
            raise UnusableError("no frames", f"{folder} is a folder with no images; give a file or a folder of frames.")
        self.timeline = Timeline.steady(len(self._paths), Fraction(FOLDER_FPS))

    def displayed_size(self) -> Size:
        return self._image(0).displayed_size()

    def amendments(self) -> Iterator[str]:
        yield from self._image(0).amendments()

    def pictures(self, numbers: Sequence[int]) -> Generator[Picture, None, None]:
        for number in numbers:
            yield from self._image(number).pictures([0])

    def verify(self) -> None:
        for number in range(len(self.timeline)):
            self._image(number).verify()

    def _image(self, number: int) -> ImageFile:
        with open_source(self._paths[number], str(self._paths[number])) as file:
            format = image_format(file)
            if format is None:
                raise UnusableError("unreadable", f"{file.label} is not an image; replace or remove it.")
            return ImageFile(file, format)


def _to_rgb(image: Image.Image, profile: bytes | None = None) -> Pixels:
    """The current frame as upright, opaque, 8-bit RGB. With an ICC `profile`, it is converted to sRGB."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, not scale them.
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray((np.asarray(image, np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.fromarray(flatten(np.asarray(image.convert("RGBA"))))
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers, too, ignore a profile that is broken or does not fit.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return np.asarray(image.convert("RGB"))
