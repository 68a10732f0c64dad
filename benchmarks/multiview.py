"""Load samples of seven 1080p views, 93 frames each, at 848×480, beside webdataset with decord and a torch resize.

    python -m benchmarks.multiview [FOOTAGE] [--views 7] [--frames 93] [--samples 1]

Both read one tar on one thread, in a process of their own, and deliver uint8 [1, 3, V·T, H, W]. Opening is reported
apart: for Kinoloom it is the scan, which is done once for a data set.
"""

import argparse
import io
import json
import multiprocessing
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.read_video import HEIGHT, WIDTH, make_input, resident_mb
from kinoloom.data.settings.rigs import RIGS
from kinoloom.loaders import multiview_loader


def make_shard(arguments: argparse.Namespace) -> None:
    """Every view is the same file, which neither reader can take advantage of."""
    video = arguments.tar.with_name("1080p.mp4")
    make_input(str(video), arguments.footage)
    metas = {"t2w_windows": [{"start_frame": 0, "end_frame": arguments.frames, "qwen2p5_7b_caption": "a road"}]}
    members = {f"video_{camera.number}.mp4": video.read_bytes() for camera in RIGS["driving7"][: arguments.views]}
    with tarfile.open(arguments.tar, "w") as tar:
        for sample in range(arguments.samples):
            for field, data in (members | {"metas.json": json.dumps([metas] * 7).encode()}).items():
                header = tarfile.TarInfo(f"{sample:06d}.{field}")
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))


def kinoloom(arguments: argparse.Namespace) -> Iterable[dict[str, Any]]:
    return multiview_loader(
        arguments.tar,
        frames=arguments.frames,
        size=(WIDTH, HEIGHT),
        cameras=[camera.name for camera in RIGS["driving7"][: arguments.views]],
        index_folder=arguments.tar.parent / "index",
    )


def baseline(arguments: argparse.Namespace) -> Iterable[dict[str, Any]]:
    import decord  # type: ignore[import-untyped]
    import webdataset  # type: ignore[import-untyped]

    def view(data: bytes) -> torch.Tensor:
        frames = decord.VideoReader(io.BytesIO(data), num_threads=1).get_batch(list(range(arguments.frames))).asnumpy()
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2)
        # Through float32 and back, as torchvision's `resize` does it.
        resized = torch.nn.functional.interpolate(pixels.float(), (HEIGHT, WIDTH), mode="bilinear", antialias=True)
        return resized.round_().to(torch.uint8)

    def batches() -> Iterator[dict[str, Any]]:
        for sample in webdataset.WebDataset(str(arguments.tar), shardshuffle=False):
            keys = (f"video_{camera.number}.mp4" for camera in RIGS["driving7"][: arguments.views])
            yield {"video": torch.cat([view(sample[key]) for key in keys]).transpose(0, 1)[None]}

    return batches()


READERS = {"kinoloom": kinoloom, "webdataset, decord, torch": baseline}


def measure(name: str, arguments: argparse.Namespace) -> tuple[float, float, float]:
    """CPU seconds to open and for each sample, and peak extra megabytes. It needs a fresh process."""
    torch.set_num_threads(1)
    start = time.process_time()
    batches = READERS[name](arguments)
    before, opened = resident_mb("VmRSS"), time.process_time()
    shapes = set(map(lambda batch: batch["video"].shape, islice(batches, arguments.samples)))  # noqa: C417 (keeps none)
    assert shapes == {(1, 3, arguments.views * arguments.frames, HEIGHT, WIDTH)}
    return opened - start, (time.process_time() - opened) / arguments.samples, resident_mb("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("footage", nargs="?")
    parser.add_argument("--views", type=int, default=7, choices=range(1, 8))
    parser.add_argument("--frames", type=int, default=93)
    parser.add_argument("--samples", type=int, default=1)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        arguments.tar = Path(folder, "000000.tar")
        make_shard(arguments)
        results = {name: pool.submit(measure, name, arguments).result() for name in READERS}
    print(f"{'':28}{'CPU s to open':>15}{'CPU s a sample':>16}{'Peak extra MB':>15}")
    for name, (opening, seconds, memory) in results.items():
        print(f"{name:28}{opening:15.2f}{seconds:16.2f}{memory:15.0f}")
    (_, our_seconds, our_memory), (_, seconds, memory) = results.values()
    print(f"{seconds / our_seconds:.1f}× the samples per CPU second, in {our_memory / memory:.2f} of the memory.")


if __name__ == "__main__":
    main()
