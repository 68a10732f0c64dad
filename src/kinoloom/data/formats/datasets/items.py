"""Checking and converting the values in a data set's items, and addressing those of one stream."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kinoloom.core.errors import UnusableError
from kinoloom.core.files import digest, digest_file
from kinoloom.data.formats.datasets.objects import label
from kinoloom.data.specs import Pixels

SCHEME = "dataset://"
LATENTS = ("latents", "input_video_latents")
_OVERSHOOT = 1.5
"""Bicubic resizing leaves values a little outside [-1, 1], but never this far."""

Value = Pixels | NDArray[np.float32] | Path


@dataclass(frozen=True)
class Address:
    """The location of a stream in a data set: an item, and the keys of its pixels, its latents or both.

    As text it is like `dataset://module:object#3#latents+pixel_values`. The key `condition.1` is a place in a list.
    """

    source: str
    index: int
    keys: tuple[str, ...]

    @classmethod
    def parse(cls, location: str) -> Self:
        source, index, keys = location.removeprefix(SCHEME).rsplit("#", 2)
        return cls(source, int(index), tuple(keys.split("+")))

    def __str__(self) -> str:
        return f"{SCHEME}{self.source}#{self.index}#{'+'.join(self.keys)}"

    @property
    def latents(self) -> str | None:
        return next((key for key in self.keys if key in LATENTS), None)

    @property
    def pixels(self) -> str | None:
        return next((key for key in self.keys if key not in LATENTS), None)

    def values(self, item: Mapping[str, Any]) -> dict[str, Value]:
        values = {}
        for key in self.keys:
            name, _, place = key.partition(".")
            try:
                values[key] = _CONVERTERS[name](as_list(item[name])[int(place)] if place else item[name])
            except (ValueError, LookupError) as error:
                raise malformed(self.source, self.index, key, str(error)) from error
        return values


def malformed(source: str, index: int, key: str, fault: str) -> UnusableError:
    return UnusableError("malformed", f"{label(source, index)}: {key} {fault}.")


def as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def digest_values(values: Mapping[str, Value]) -> str:
    def of(value: Value) -> Any:
        return digest_file(value) if isinstance(value, Path) else (value.shape, hashlib.sha256(value.data).hexdigest())

    return digest(*map(of, values.values()))


def _floats(value: Any) -> NDArray[np.float32]:
    """A tensor as float32 [C, F, H, W]."""
    if hasattr(value, "is_floating_point") and value.is_floating_point():
        value = value.detach().cpu().float().numpy()
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        raise ValueError(f"is {getattr(value, 'dtype', type(value).__name__)}; give a floating-point tensor")
    if value.ndim not in (3, 4) or not value.size:
        raise ValueError(f"has the shape {list(value.shape)}; give [C, F, H, W], or [C, H, W] for an image")
    if not np.isfinite(value).all():
        raise ValueError("holds NaN or infinity; correct it")
    return np.ascontiguousarray(value if value.ndim == 4 else value[:, None], np.float32)


def _video(value: Any) -> Pixels:
    """`pixel_values`, [3, F, H, W] in [-1, 1], as uint8 [F, H, W, 3]."""
    video = _floats(value)
    if len(video) != 3:
        raise ValueError(f"has the shape {list(value.shape)}; put 3 colour channels first")
    if max(-video.min(), video.max()) > _OVERSHOOT:
        raise ValueError(f"runs from {video.min():.3g} to {video.max():.3g}; scale it to [-1, 1]")
    frames = video.transpose(1, 2, 3, 0)
    return np.stack([np.rint((frame + 1) * 127.5).clip(0, 255).astype(np.uint8, order="C") for frame in frames])


def _picture(value: Any) -> Pixels:
    """A PIL image as uint8 [1, H, W, 3]."""
    if not isinstance(value, Image.Image):
        raise ValueError(f"is a {type(value).__name__}; give a PIL image")
    try:
        return np.array(value.convert("RGB"))[None]
    except OSError as error:
        raise ValueError(f"cannot be decoded ({error}); replace the image") from error


def _file(value: Any) -> Path:
    if not isinstance(value, str | Path) or not Path(value).is_file():
        raise ValueError(f"is {str(value)[:200]!r}, which is no file; correct the path")
    return Path(value)


_CONVERTERS: dict[str, Any] = {
    "pixel_values": _video,
    "condition": _picture,
    "input_img": _picture,
    "input_video_path": _file,
    **dict.fromkeys(LATENTS, _floats),
}
