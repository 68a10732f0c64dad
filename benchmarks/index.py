"""How fast a large index opens, and whether workers share it. Linux only.

python -m benchmarks.index [SAMPLES]
"""

import argparse
import os
import re
import time
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from kinoloom.core.workers import ordered_map
from kinoloom.data.index.clip import Caption, Clip, Stream
from kinoloom.data.index.table import Index, tabulate
from kinoloom.io.console import byte_size

PER_SHARD, WORKERS, LOOKUPS = 1000, 4, 10_000


def shards(samples: int) -> Iterator[pa.Table]:
    """One shard's rows over and over, under new ids."""
    timing = {"width": 1280, "height": 720, "frames": 300, "fps": Fraction(30), "duration": Fraction(10)}
    place = {"length": 4 << 20, "stamp": f"4194304000:{0:032x}", "digest": f"{0:032x}"}
    streams = (
        Stream("s3://clips/walks/shard-000000.tar", offset=row << 22, **place, **timing) for row in range(PER_SHARD)
    )
    rows = tabulate([Clip("", (stream,), (Caption("a dog walks along a beach at dusk"),)) for stream in streams])
    for start in range(0, samples, PER_SHARD):
        ids = pa.array(np.arange(start, min(start + PER_SHARD, samples))).cast(pa.string())
        yield rows.slice(0, len(ids)).set_column(0, "id", ids)


def own_bytes() -> int:
    """Memory that no file backs, which is where a copy of the index would be."""
    return int(re.findall(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def look_up(path: Path, seed: int) -> tuple[float, int]:
    """Open the index afresh, as a worker that was not forked would, and read clips from all over it."""
    before, index = own_bytes(), Index(path)
    rows = np.random.default_rng(seed).integers(len(index), size=LOOKUPS).tolist()
    began = time.process_time()
    assert all(index[row].id == str(row) for row in rows)
    return (time.process_time() - began) / LOOKUPS, own_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=int, nargs="?", default=10_000_000)
    samples = parser.parse_args().samples
    with TemporaryDirectory() as folder:
        path = Index.join(Path(folder, "index.arrow"), shards(samples)).path
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        print(f"{samples:,} samples, {byte_size(path.stat().st_size)}")
        for state in ("from the disk", "from the page cache"):
            began = time.perf_counter()
            assert Index(path)[samples - 1].id == str(samples - 1)
            print(f"open and read the last clip, {state}: {time.perf_counter() - began:.3f} s")
        with ordered_map(partial(look_up, path), range(WORKERS), WORKERS) as results:
            seconds, grown = zip(*results, strict=True)
        print(f"read one clip: {max(seconds) * 1e6:.0f} µs of CPU")
        print(f"memory of its own in each of {WORKERS} workers after {LOOKUPS:,} clips: {byte_size(max(grown))}")


if __name__ == "__main__":
    main()
