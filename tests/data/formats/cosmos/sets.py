"""Data in Cosmos's formats, written without our own writers."""

import io
import json
import tarfile
import tempfile
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from kinoloom.core import rng
from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.clip import Caption, Clip, Stream
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.index.table import Index
from kinoloom.data.plan.examples import draw_example
from kinoloom.data.settings import DataSettings
from tests.io.media.clips import encode, numbered

SIZE = (144, 64)
EXACT = {"resolution": SIZE, "buckets": False}


def encoded(frames, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return encode(Path(folder, "clip.mp4"), frames, **settings).read_bytes()


@cache
def video(count=40, first=0, fps=10, milliseconds=None):
    """An MP4 whose frames show the numbers from `first` on."""
    return encoded([numbered(first + number) for number in range(count)], fps=fps, milliseconds=milliseconds)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def metas(*windows, label="window", suffixes=("",)):
    listed = [
        {"start_frame": start, "end_frame": end}
        | {f"qwen2p5_7b_caption{suffix}": f"{label} {number}{suffix}" for suffix in suffixes}
        for number, (start, end) in enumerate(windows)
    ]
    return {"t2w_windows": listed}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(as_bytes(content))
    return root


def as_bytes(content):
    return (
        content
        if isinstance(content, bytes)
        else (content if isinstance(content, str) else json.dumps(content)).encode()
    )


def wdinfo(root, samples):
    """One shard with a tar for each key, from {sample id: {"key.ext": content}}."""
    tars = {}
    for sample, members in samples.items():
        for field, content in members.items():
            key, _, extension = field.partition(".")
            tars.setdefault(key, {})[f"{sample}.{extension}"] = as_bytes(content)
    for key, members in tars.items():
        (root / "set" / key).mkdir(parents=True)
        with tarfile.open(root / "set" / key / "000000.tar", "w") as tar:
            for name, data in members.items():
                header = tarfile.TarInfo(name)
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
    document = {"root": "set", "data_list": ["000000.tar"], "total_key_count": len(samples), "chunk_size": len(samples)}
    return write(root, {"set/wdinfo.json": document}) / "set/wdinfo.json"


def scanned(location, folder, **keys):
    settings = DataSettings.parse({"source": str(location), **EXACT, "frames": [5], "fps": "source"} | keys)
    return Corpus.scan([settings], Geometry(), Scanner(folder / "index")).sources[0]


def imagined(name, frames, fps=10, windows=(), size=SIZE, captions=None, streams=()):
    """A clip as a scan would find it, with no file behind it."""
    rate = Fraction(fps)
    stream = Stream(name, digest=name, width=size[0], height=size[1], frames=frames, fps=rate, duration=frames / rate)
    described = [Caption(f"window {n}", start_frame=start, end_frame=end) for n, (start, end) in enumerate(windows)]
    return Clip(name, (stream, *streams), tuple(captions or described or [Caption("all")]))


def source_of(folder, clips, **keys):
    settings = DataSettings.parse({"source": "clips", "frames": [5]} | keys)
    return Source(settings, Index.write(Path(tempfile.mkdtemp(dir=folder), "index.arrow"), clips), Geometry())


def first_window(source, task=None):
    return source.windows(task or next(iter(source.tasks)), source.used).at(np.array([0]))[0]


def drawn(source, count=1):
    """Examples of the first window, each from a step of its own."""
    task, window = next(iter(source.tasks)), first_window(source)
    return [draw_example(source, window, task, partial(rng.generator, step)) for step in range(count)]


def source_frames(frame_slice):
    return [(frame_slice.start + frame / frame_slice.fps) * frame_slice.stream.fps for frame in frame_slice.frames]


def faults(source):
    task = next(iter(source.tasks))
    clips = ((row, clip) for row, clip in enumerate(source.index) if source.listed[row])
    refusals = {clip.id: source.refusal(row, clip, task) for row, clip in clips}
    return {name: refusal and refusal.fault for name, refusal in refusals.items()}
