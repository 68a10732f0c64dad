"""Small data sets to scan."""

import json
import tempfile
from functools import cache
from pathlib import Path

from PIL import Image

from kinoloom.data.corpus.accounts import accounts
from tests.io.media.clips import numbered, numbered_clip


@cache
def video_bytes(frames=12, fps=24):
    with tempfile.TemporaryDirectory() as folder:
        return numbered_clip(Path(folder, "clip.mp4"), frames, fps=fps).read_bytes()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def video(path, caption=None, frames=12, fps=24):
    if caption is not None:
        write(path.with_suffix(".txt"), caption)
    return write(path, video_bytes(frames, fps))


def image(path, caption=None, number=0):
    if caption is not None:
        write(path.with_suffix(".txt"), caption)
    Image.fromarray(numbered(number)).save(write(path, b""))
    return path


def jsonl(path, *rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def entries(source):
    found = list(accounts(source, windows=True))
    assert len({entry["id"] for entry in found}) == len(found)
    return {entry["id"]: entry for entry in found}


def outcomes(source):
    """Each used clip's caption, and each rejected one's fault in brackets."""
    return {name: each["caption"] if "caption" in each else [each["fault"]] for name, each in entries(source).items()}
