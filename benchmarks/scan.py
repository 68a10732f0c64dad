"""Time a scan and a rescan of many small clips: `python -m benchmarks.scan [COUNT]`.

The targets are 60 s and 2 s for 10,000 clips on two cores. Run it with ten times as many to see how cost grows.
"""

import argparse
import resource
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from kinoloom.core.geometry import Geometry
from kinoloom.core.workers import cores
from kinoloom.data.corpus.accounts import summary
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.io.media import write_video

TARGET_COUNT = 10_000
TARGET_SECONDS = {"scan": 60, "rescan": 2}


def write_clips(root: Path, count: int) -> None:
    """Two seconds of H.264 at 128×72 each. A numbered MP4 padding box makes every file's content its own."""
    picture = np.random.default_rng(0).integers(0, 256, (9, 16, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    write_video(root / "clip.mp4", (np.roll(picture, shift, 1) for shift in range(49)), 24)
    clip = (root / "clip.mp4").read_bytes()
    for number in range(count):
        path = root / f"clips/{number // 1000:03}/{number:07}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(clip + struct.pack(">I4sQ", 16, b"free", number))
        path.with_suffix(".txt").write_text(f"Coloured squares slide to the right, take {number}.")


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=TARGET_COUNT)
    count = parser.parse_args().count
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_clips(root, count)
        settings = DataSettings.parse({"source": "clips"}, root)
        print(f"{count:,} clips on {cores()} cores, with a peak of {peak_megabytes():.0f} MB before scanning")
        for name, target in TARGET_SECONDS.items():
            began, cpu = time.perf_counter(), cpu_seconds()
            [source] = Corpus.scan([settings], Geometry(), Scanner(root / "indexes")).sources
            text = summary(source)
            seconds, cpu = time.perf_counter() - began, cpu_seconds() - cpu
            assert source.used.sum() == count, text
            print(f"{name:>6}: {seconds:7.2f} s, {cpu:7.2f} s of CPU, peak {peak_megabytes():.0f} MB")
            if seconds >= target * max(count / TARGET_COUNT, 1):
                missed.append(name)
    if missed:
        sys.exit(f"Over the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
