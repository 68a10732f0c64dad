"""A folder of videos and images, each beside a `.txt` caption of the same name."""

import os
from collections.abc import Iterator
from pathlib import Path

from kinoloom.data.clip import Caption, Clip, Stream
from kinoloom.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES


def list_folder(root: Path) -> Iterator[Clip]:
    for folder, subfolders, names in os.walk(root):
        if "recipe.toml" in names and "checkpoints" in subfolders:  # a run's samples are not training data
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() in VIDEO_SUFFIXES | IMAGE_SUFFIXES:
                text = path.with_suffix(".txt")
                captions = (Caption(text.read_text("utf-8-sig").strip()),) if text.name in names else ()
                yield Clip(path.relative_to(root).as_posix(), (Stream(str(path)),), captions)
