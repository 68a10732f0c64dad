"""Indexing a data set. Nothing says when an item has changed, so every scan reads them all."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom.core.errors import UnusableError
from kinoloom.core.geometry import Geometry, exact_rate
from kinoloom.data.formats.datasets.items import LATENTS, Address, Value, as_list, digest_values, malformed
from kinoloom.data.formats.datasets.objects import open_dataset, read_item
from kinoloom.data.index.clip import TARGET, Caption, Clip, Stream, rejection
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings
from kinoloom.io.console import count, warn
from kinoloom.io.media import probe


def index_dataset(settings: DataSettings, scanner: Scanner, geometry: Geometry) -> tuple[DataSettings, Index]:
    """Index a data set. Unless the recipe says otherwise, each item is one window, at its own size and length."""
    source = settings.source
    fps = exact_rate(settings.fps) if isinstance(settings.fps, float) else Fraction(geometry.fps)
    found = scanner.map("Reading items", _Lister(source, geometry, fps), range(len(open_dataset(source))))
    if spelled := sum(spells for _, spells in found):
        warn(
            f"{Path(source).name}: byt5_text_ids, in {count(spelled, 'item')}, is not read; quote those words in text."
        )
    of_pictures = {name: value for name, value in vars(geometry).items() if name != "audio"}
    clips, path = [clip for clip, _ in found], scanner.path(source, of_pictures, fps)
    scanner.ranks.on_rank0(lambda: bool(Index.write(path, clips)))
    targets = [clip.target for clip in clips if not clip.fault]
    own = {
        "windows": "full",
        "frames": (max((geometry.round_frames(each.frames) for each in targets), default=1),),
        "resolution": max(((each.width, each.height) for each in targets), key=np.prod, default=None),
        "upscale": False,
    }
    unset = {key: value for key, value in own.items() if key not in settings.model_fields_set}
    return settings.replace(**unset), scanner.opened(path)


@dataclass(frozen=True)
class _Lister:
    """Reads one item into a clip, in a worker process."""

    source: str
    geometry: Geometry
    fps: Fraction

    def __call__(self, index: int) -> tuple[Clip, bool]:
        """The clip, and whether its item has glyph tokens of its own."""
        name = f"item {index}"
        try:
            item = {key: value for key, value in read_item(self.source, index).items() if value is not None}
            text = item.get("text")
            if not isinstance(text, str):
                fault = "is missing" if text is None else f"is a {type(text).__name__}"
                raise malformed(self.source, index, "text", f"{fault}; give a string")
            if item.get("data_type", "video") not in ("video", "image"):
                raise malformed(self.source, index, "data_type", f'is {item["data_type"]!r}; use "video" or "image"')
            captions = (Caption(text.strip()),) if text.strip() else ()
            return Clip(name, tuple(self._streams(index, item)), captions), any(as_list(item.get("byt5_text_mask")))
        except UnusableError as error:
            return rejection(name, str(Address(self.source, index, ())), error.kind, error.message), False

    def _streams(self, index: int, item: Mapping[str, Any]) -> Iterator[Stream]:
        def stream(role: str, *keys: str) -> Stream:
            address = Address(self.source, index, tuple(key for key in keys if key.partition(".")[0] in item))
            return self._stream(address, address.values(item), role)

        if not {"latents", "pixel_values"} & item.keys():
            raise malformed(self.source, index, "pixel_values", "is missing, and so is latents; give either or both")
        yield (target := stream(TARGET, "latents", "pixel_values"))
        if {"input_video_latents", "input_video_path"} & item.keys():
            yield (source := stream("source", "input_video_latents", "input_video_path"))
            if "input_video_latents" in item and _shape(source) != _shape(target):
                fault = f"stands for {_shape(source)}, but the target is {_shape(target)}; make them alike"
                raise malformed(self.source, index, "input_video_latents", fault)
        pictures, places = (as_list(item.get(key)) for key in ("condition", "frame_id"))
        last = self.geometry.latent_frames(target.frames)
        valid = len(places) == len(pictures) and all(type(at) is int and -last <= at < last for at in places)
        if places and not valid:
            fault = f"is {places}; give each of the {len(pictures)} condition images a latent frame below {last}"
            raise malformed(self.source, index, "frame_id", fault)
        for number, at in enumerate(places):
            seconds = float(at % last * self.geometry.temporal / self.fps)
            yield replace(stream("key_frame", f"condition.{number}"), at_seconds=seconds)
        for key in ("input_img",) if places else ("condition", "input_img"):
            yield from (stream("reference", f"{key}.{number}") for number in range(len(as_list(item.get(key)))))

    def _stream(self, address: Address, values: Mapping[str, Value], role: str) -> Stream:
        shapes = {key: self._measure(address, key, value) for key, value in values.items()}
        width, height, frames = shape = shapes[address.keys[0]]
        if shapes.get("pixel_values", shape) != shape:
            latents, pixels = ("×".join(map(str, each)) for each in shapes.values())
            fault = f"stands for {latents}, but pixel_values is {pixels}; make them alike"
            raise malformed(self.source, address.index, "latents", fault)
        stream = Stream(str(address), role, digest=digest_values(values))
        if isinstance(file := values.get(address.pixels or ""), Path):
            stream = replace(stream, amendment=probe(file).amendment)
        return replace(stream, width=width, height=height, frames=frames, fps=self.fps, duration=frames / self.fps)

    def _measure(self, address: Address, key: str, value: Value) -> tuple[int, int, int]:
        """A value's width and height in pixels, and its frames. For latents, those of the video that they encode."""
        if isinstance(value, Path):
            try:
                info = probe(value)
            except UnusableError as error:
                raise malformed(self.source, address.index, key, f"is unusable: {error}".rstrip(".")) from error
            return info.width, info.height, info.frames
        if key not in LATENTS:
            return value.shape[2], value.shape[1], len(value)
        _, frames, height, width = value.shape
        return width * self.geometry.spatial, height * self.geometry.spatial, (frames - 1) * self.geometry.temporal + 1


def _shape(stream: Stream) -> str:
    return f"{stream.width}×{stream.height}×{stream.frames}"
