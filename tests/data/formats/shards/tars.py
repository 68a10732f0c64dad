"""Shards written with `tarfile`, and short ways to scan and read them."""

import hashlib
import io
import json
import tarfile
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from kinoloom.core.geometry import Geometry
from kinoloom.core.workers import ordered_map
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.decode import decode
from kinoloom.data.formats.shards.index import index_shards
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.plan.draws import Draws, DrawSettings
from kinoloom.data.settings import DataSettings
from tests.io.media.clips import encode, numbered


@cache
def video(first=0, width=144, height=64):
    """Nine frames, numbered from `first`."""
    with TemporaryDirectory() as folder:
        frames = [numbered(first + number)[:height, :width] for number in range(9)]
        return encode(Path(folder, "clip.mp4"), frames, fps=16).read_bytes()


def archive(members, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as tar:
        for name, content in members:
            data = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


def write(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(archive(members))
    return path


def samples(numbers):
    return [each for n in numbers for each in ((f"{n}.mp4", video(n % 8 * 10)), (f"{n}.txt", f"clip {n}"))]


def plain_shards(folder, shards=3, each=4):
    for shard in range(shards):
        write(folder / f"s-{shard:02d}.tar", samples(range(shard * each, (shard + 1) * each)))
    return folder


def metas(caption):
    window = {"start_frame": 0, "end_frame": 9, "qwen2p5_7b_caption": caption}
    return json.dumps({"framerate": 16, "nb_frames": 9, "t2w_windows": [window]})


def cosmos_set(bucket, root, shards, *, clip=None, key="video", wdinfo=None):
    """A set whose shards hold the samples with these ids. Its root names a bucket that it is no longer in."""
    names = [f"part_000000/{number:06d}.tar" for number in range(len(shards))]
    for name, ids in zip(names, shards, strict=True):
        write(bucket / root / key / name, [(f"{each}.mp4", clip or video()) for each in ids])
        write(bucket / root / "metas" / name, [(f"{each}.json", metas(f"about {each}")) for each in ids])
    path = bucket / (wdinfo or root) / "wdinfo.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    counts = {"total_key_count": sum(map(len, shards)), "chunk_size": 1}
    path.write_text(json.dumps({"root": f"s3://elsewhere/{root}/", "data_list": names, "data_keys": [key], **counts}))
    return path


def table(source, **keys):
    return DataSettings.parse({"source": str(source), "frames": [5], "resolution": [48, 32], "fps": 16.0, **keys})


def scan(source, folder, **keys):
    return index_shards(table(source, **keys), Scanner(folder / ".kinoloom"))


def outcome(index):
    return [(clip.id, clip.fault or clip.captions[0].text) for clip in index]


def draws(source, folder, batch=4, **keys):
    corpus = Corpus([[Source(table(source, **keys), scan(source, folder, **keys), Geometry())]])
    return Draws(corpus, DrawSettings(batch=batch), seed=1)


def batches(draws, steps, workers=0):
    """The id, captions and a hash of the pixels of each sample in the first steps."""
    slots = [(step, slot) for step in range(1, steps + 1) for slot in range(draws.settings.batch)]
    with ordered_map(partial(_sample, draws), slots, workers) as results:
        return list(results)


def _sample(draws, slot):
    example = draws.at(*slot).example
    return example.clip, example.spec.captions, hashlib.sha256(decode(example.targets)[0].tobytes()).hexdigest()
