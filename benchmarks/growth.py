"""Work whose cost must not grow with the length of a run, or be repeated on unchanged data. Linux only.

python -m benchmarks.growth [ROW...] [--share 0.1]

Each row runs in a forked process, after the imports. It gives the CPU seconds of that process and its workers, and how
far its memory rose. The large inputs are made of hard links, and their first scans are stood in for.
"""

import argparse
import json
import logging
import multiprocessing
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa

import kinoloom
from benchmarks.scan import cpu_seconds
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.core.files import digest, stamp
from kinoloom.core.workers import Ranks
from kinoloom.data.corpus.accounts import summary
from kinoloom.data.formats.shards import index as shard_index
from kinoloom.data.index import scanner
from kinoloom.data.index.table import Index
from kinoloom.io.media import write_video

STEPS, BATCH, SAVE_EVERY, ROWS, SHARDS = 200_000, 16, 250, 100_000, 1_000_000
RECIPE = """
output = "run"
model = {{ family = "nano", blocks = 1, heads = 1 }}
train = {{ steps = 10, batch = 1, warmup_steps = 1, schedule = "constant" }}
cache.workers = 0
[[data]]
source = "{source}"
resolution = [32, 32]
frames = [9]
"""

Cost = tuple[float, float]
"""CPU seconds and megabytes."""


def measured(work: Callable[[], object]) -> Cost:
    """Do some work in a process of its own, which also keeps its memory out of the next row's."""

    def megabytes(name: str) -> float:
        return int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1e3

    def child() -> None:
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        began, held = cpu_seconds(), megabytes("VmRSS")
        work()
        theirs.send((cpu_seconds() - began, megabytes("VmHWM") - held))

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    theirs.close()
    cost = ours.recv()
    process.join()
    return cost


def project(folder: Path, source: str) -> Path:
    """A recipe, with one small clip beside it."""
    (folder / "clips").mkdir(parents=True)
    write_video(folder / "clips/clip.mp4", np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8), 24)
    (folder / "clips/clip.txt").write_text("Noise flickers.")
    (folder / "recipe.toml").write_text(RECIPE.format(source=source))
    return folder / "recipe.toml"


def link_many(original: Path, folder: Path, names: list[str]) -> None:
    """Make a file of each of `names`, which come a thousand to a folder."""
    for number, name in enumerate(names):
        path = f"{folder}/{name}"
        if number % 1000 == 0:
            Path(path).parent.mkdir(parents=True)
        if number % 50_000 == 0:  # a file may have only so many links
            original = Path(shutil.copy(original, path))
        else:
            os.link(original, path)


def start(recipe: Path, clips: int) -> None:
    """What `train` does with its data before it loads a model."""
    settings = load_recipe(recipe)
    (source,) = draws_of(settings, family_of(settings), Ranks()).sources
    assert source.used.sum() == clips, summary(source)
    summary(source)


def extend_log(run: Path, steps: range) -> None:
    with (run / "metrics.jsonl").open("r+") as log:
        entry = json.loads(log.readline()) | {"sample_losses": [0.1234] * BATCH}
        log.seek(0, 2)
        for step, loss in zip(steps, np.random.default_rng(0).lognormal(-2, 0.2, len(steps)), strict=True):
            clips = [f"part-{step % 997:03}/{step * BATCH + slot:09}.mp4" for slot in range(BATCH)]
            log.write(json.dumps(entry | {"step": step, "samples": clips, "loss": loss}) + "\n")


def log_rows(folder: Path, share: float) -> Iterator[tuple[str, Cost]]:
    """A run of ten steps is given a long log, and its checkpoint the number of that log's last step."""
    kinoloom.train(project(folder / "first", "clips"))  # for its imports
    for steps in (10, round(STEPS * share)):
        run = kinoloom.train(recipe := project(folder / str(steps), "clips"))
        saved = (run / "checkpoints/step-00000010").rename(run / f"checkpoints/step-{steps:08}")
        for path in filter(Path.exists, (saved / "checkpoint.json", run / "saves.json")):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"step": steps}))
        extend_log(run, range(11, earlier := max(steps - SAVE_EVERY, 10) + 1))
        yield f"A first report, at step {steps:,}", measured(partial(kinoloom.write_report, run))
        extend_log(run, range(earlier, steps + 1))
        yield f"Refreshing the report at step {steps:,}", measured(partial(kinoloom.write_report, run))
        yield (
            f"Resuming for one step at step {steps:,}",
            measured(partial(kinoloom.train, recipe, f"train.steps={steps + 1}")),
        )


def manifest_rows(folder: Path, share: float) -> Iterator[tuple[str, Cost]]:
    from kinoloom.engine.cache.cache import Cache

    recipe, rows = project(folder, "clips.jsonl"), round(ROWS * share)
    names = [f"clips/{row // 1000:03}/{row:06}.mp4" for row in range(rows)]
    link_many(folder / "clips/clip.mp4", folder, names)
    lines = (json.dumps({"video": name, "caption": f"Noise flickers in {name}."}) + "\n" for name in names)
    (folder / "clips.jsonl").write_text("".join(lines))
    original = str(folder / "clips/clip.mp4")
    found = scanner.look(original, deep=False, seconds=60) | scanner.hear(original, seconds=60)

    def look_alike(location: str, **_: object) -> dict[str, object]:
        return found | {"stamp": stamp(location), "digest": digest(location)}

    with patch.object(scanner, "look", look_alike):
        measured(partial(start, recipe, rows))
    yield f"Starting on an unchanged manifest of {rows:,} rows", measured(partial(start, recipe, rows))

    def first_entry() -> None:
        with patch.object(Cache, "keep", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
            kinoloom.fill_cache(recipe)

    kinoloom.fill_cache(project(folder / "first", "clips"))  # for its imports
    yield "The same, and on to the first cache entry", measured(first_entry)


def repeated(row: pa.Table, count: int) -> pa.Table:
    """An index's one row over and over, each time with an id and a digest of its own."""
    rows, numbers = row.take(np.zeros(count, int)), pa.array(np.arange(count)).cast(pa.string())
    streams = rows["streams"].combine_chunks()
    fields = [numbers if name == "digest" else streams.values.field(name) for name in streams.type.value_type.names]
    own = pa.ListArray.from_arrays(streams.offsets, pa.StructArray.from_arrays(fields, fields=streams.type.value_type))
    return rows.set_column(0, "id", numbers).set_column(1, "streams", own)


def shard_rows(folder: Path, share: float) -> Iterator[tuple[str, Cost]]:
    """A wdinfo set whose shards each have one sample, in a tar of video and one of captions. All share one's row."""
    recipe, count = project(folder, "set/wdinfo.json"), round(SHARDS * share)
    names = [f"part_{number // 1000:06}/{number:08}.tar" for number in range(count)]
    window = {"start_frame": 0, "end_frame": 9, "qwen2p5_7b_caption": "Noise flickers."}
    (folder / "clips/clip.json").write_text(json.dumps({"framerate": 24, "nb_frames": 9, "t2w_windows": [window]}))
    for key, member in (("video", "clip.mp4"), ("metas", "clip.json")):
        with tarfile.open(folder / f"{key}.tar", "w") as tar:
            tar.add(folder / "clips" / member, member)
        link_many(folder / f"{key}.tar", folder / "set" / key, names)
    (folder / "set/wdinfo.json").write_text(json.dumps({"root": "set", "data_list": names[:1]}))
    start(recipe, 1)
    row = Index(next(folder.rglob("index/*.arrow"))).table
    (folder / "set/wdinfo.json").write_text(json.dumps({"root": "set", "data_list": names}))
    del names

    def index_alike(path: Path, meaning: str, settings: object, *_: object, **__: object) -> None:
        shards, left_out = shard_index.list_shards(settings)
        made_from = shard_index._made_from(shards, left_out, shard_index.digest_stamps(shards.tars(), shards.tar_count))
        Index.join(path, [repeated(row, count)], made_from)

    with patch.object(shard_index, "_survey", index_alike):
        measured(partial(start, recipe, count))
    yield f"Starting on an unchanged set of {count:,} shards", measured(partial(start, recipe, count))


def main() -> None:
    groups = {"log": log_rows, "manifest": manifest_rows, "shards": shard_rows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=", ".join(groups))
    parser.add_argument("--share", type=float, default=1, help="of the full sizes")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # a fork hangs once torch has started its threads
    logging.getLogger("kinoloom").setLevel(logging.ERROR)
    for name in options.rows or groups:
        with tempfile.TemporaryDirectory() as folder:
            for title, (seconds, megabytes) in groups[name](Path(folder), options.share):
                print(f"{title:56}{seconds:7.2f} s of CPU{megabytes:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
