"""Previews as video and image files, with a listing that says what each one shows."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.files import write_text
from kinoloom.core.workers import cores, ordered_map
from kinoloom.data.decode import decode_sound
from kinoloom.data.specs import FrameSlice, Pixels, SoundSlice
from kinoloom.io.console import progress, warn
from kinoloom.io.media import write_image, write_video
from kinoloom.io.storage import redact
from kinoloom.tools.report.previews import Preview, View, filmstrip

LISTING = "previews.json"

_OWN_NAME = re.compile(r"\d{4,}(-[\w-]+)?\.(mp4|png)")
_STRIP_FRAMES = 4
_SOUND_RATE = 48_000
_FEW = 8
"""Workers would take longer to start than so few previews take to make."""


def check_folder(folder: Path, sources: Sequence[str]) -> None:
    """Refuse a folder where previews could replace other files, or be taken for clips by the next scan."""
    if folder.exists() and not (folder / LISTING).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} holds other things than previews; give --previews a new or empty folder.")
    for source in sources:
        if folder.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(f"{folder} is inside the source {source}, and would be trained on; choose another folder.")


@dataclass(frozen=True)
class PreviewFiles:
    folder: Path
    width: int | None = None
    """None keeps the size as trained, up to `widest`."""
    widest: int | None = None
    stills: bool = False
    """Write a strip of frames in place of each video."""

    def write(self, previews: Sequence[Preview]) -> list[dict[str, Any]]:
        """Replace the folder's previews, and return its listing. One that cannot be decoded has a `fault` there."""
        write_text(self.folder / LISTING, "[]")
        for file in self.folder.iterdir():
            if _OWN_NAME.fullmatch(file.name):
                file.unlink()
        entries = []
        workers = min(cores(), _FEW) if len(previews) > _FEW else 0
        with (
            ordered_map(self._entry, enumerate(previews), workers) as made,
            progress("Previews", len(previews)) as step,
        ):
            for entry in made:
                entries.append(entry)
                if entry["fault"]:
                    warn(f"No preview of {entry['clip']}: {entry['fault']}")
                step()
        write_text(self.folder / LISTING, json.dumps(entries, indent=1))
        return entries

    def _entry(self, numbered: tuple[int, Preview]) -> dict[str, Any]:
        number, preview = numbered
        entry = {"clip": redact(preview.clip), "task": preview.task, "window": preview.window}
        try:
            views = [self._view(view, _stem(f"{number:04d}", view.camera)) for view in preview.views]
        except InputError as error:
            return entry | {"views": [], "fault": redact(str(error))}
        return entry | {"views": views, "fault": None}

    def _view(self, view: View, stem: str) -> dict[str, Any]:
        own = view.target.size[0]
        target, *others = view.pixels(self.width or (self.widest if self.widest and own > self.widest else None))
        inputs = [
            {"name": name, "file": self._file(_stem(stem, str(place), name), pixels, frame_slice)}
            for place, ((name, frame_slice), pixels) in enumerate(zip(view.inputs, others, strict=True), 1)
        ]
        file = self._file(stem, target, view.target, view.sound)
        return {"camera": view.camera, "caption": view.caption, "file": file, "inputs": inputs}

    def _file(self, stem: str, pixels: Pixels, frame_slice: FrameSlice, sound: SoundSlice | None = None) -> str:
        if self.stills or len(pixels) == 1:
            write_image(self.folder / f"{stem}.png", filmstrip(pixels, _STRIP_FRAMES))
            return f"{stem}.png"
        audio = decode_sound(sound.at(_SOUND_RATE, channels=2)) if sound else None
        write_video(self.folder / f"{stem}.mp4", pixels, frame_slice.fps, audio=audio, audio_rate=_SOUND_RATE)
        return f"{stem}.mp4"


def _stem(*parts: str) -> str:
    """A safe file name. Cameras and controls are named by the data, which must not choose where a file goes."""
    return re.sub(r"\W+", "-", " ".join(parts))[:120].strip("-")
