"""Read 93 frames from the middle of a 1080p H.264 file to 848×480 on one thread, beside other readers.

    python -m benchmarks.read_video [FOOTAGE] [--rounds 5]

FOOTAGE is any clip, which is scaled to 1080p and looped; without it the input is synthetic. Times are CPU times, and
each ratio is taken within a round, so a busy machine widens the spread without favouring a reader.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, count, islice
from pathlib import Path

import av
import cv2
import numpy as np

from kinoloom.io.media import read_video

FPS, SOURCE_FRAMES, KEY_INTERVAL = 30, 480, 60
START, FRAMES, WIDTH, HEIGHT = 150, 93, 848, 480
OUTPUT_MB = FRAMES * HEIGHT * WIDTH * 3 / 1e6


def kinoloom(path: str, numbers: range) -> object:
    return read_video(path, start_seconds=START / FPS, frames=FRAMES, fps=FPS / numbers.step, size=(WIDTH, HEIGHT))


def decoded(path: str, numbers: range) -> Iterator[av.VideoFrame]:
    """Seek to the key frame before the window, and decode everything from there."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        assert stream.time_base is not None
        container.seek(int(numbers[0] / stream.time_base / FPS), stream=stream)
        yield from islice((frame for frame in container.decode(stream) if round(frame.time * FPS) in numbers), FRAMES)


def decoding_alone(path: str, numbers: range) -> object:
    return sum(1 for _ in decoded(path, numbers))


def pyav_opencv(path: str, numbers: range) -> object:
    cv2.setNumThreads(1)
    frames = (frame.to_ndarray(format="rgb24", threads=1) for frame in decoded(path, numbers))
    return np.stack([cv2.resize(frame, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA) for frame in frames])


def decord_resize(path: str, numbers: range) -> object:
    import decord  # type: ignore[import-untyped]

    return decord.VideoReader(path, width=WIDTH, height=HEIGHT, num_threads=1).get_batch(list(numbers)).asnumpy()


def decord_torch(path: str, numbers: range) -> object:
    import decord
    import torch

    torch.set_num_threads(1)
    frames = torch.from_numpy(decord.VideoReader(path, num_threads=1).get_batch(list(numbers)).asnumpy())
    pixels = frames.permute(0, 3, 1, 2).float()
    return torch.nn.functional.interpolate(pixels, (HEIGHT, WIDTH), mode="bilinear", antialias=True)


Reader = Callable[[str, range], object]
READERS: dict[str, Reader] = {
    "kinoloom": kinoloom,
    "decoding alone": decoding_alone,
    "PyAV, OpenCV resize": pyav_opencv,
    "decord, its own resize": decord_resize,
    "decord, torch resize": decord_torch,
}


def synthetic() -> Iterator[av.VideoFrame]:
    """A pan across a texture with detail at every scale, which costs a decoder about as much as real footage."""
    rng = np.random.default_rng(0)
    octaves = [rng.normal(0, 22, (2400 // cell, 4200 // cell, 3)).astype(np.float32) for cell in (6, 24, 96, 300)]
    texture = np.sum([cv2.resize(octave, (4200, 2400), interpolation=cv2.INTER_CUBIC) for octave in octaves], axis=0)
    texture = (texture + 128).clip(0, 255).astype(np.uint8)
    for n in count():
        motion = cv2.getRotationMatrix2D((960, 540), n / 50, 1.0) - [[0, 0, 400 + 2.3 * n], [0, 0, 400 + 0.7 * n]]
        yield av.VideoFrame.from_ndarray(cv2.warpAffine(texture, motion, (1920, 1080)).astype(np.uint8), "rgb24")


def played(footage: str) -> Iterator[av.VideoFrame]:
    with av.open(footage) as container:
        yield from container.decode(video=0)


def make_input(path: str, footage: str | None) -> None:
    frames = chain.from_iterable(played(footage) for _ in count()) if footage else synthetic()
    options = {"preset": "veryfast", "x264-params": f"keyint={KEY_INTERVAL}:scenecut=0"}
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, options=options, width=1920, height=1080)
        assert isinstance(stream, av.VideoStream)
        for n, frame in enumerate(islice(frames, SOURCE_FRAMES)):
            # Through an array, to shed the source's timestamps and frame types.
            planes = frame.to_ndarray(width=1920, height=1080, format="yuv420p", interpolation="BICUBIC")
            fresh = av.VideoFrame.from_ndarray(planes, "yuv420p")
            fresh.pts = n
            container.mux(stream.encode(fresh))
        container.mux(stream.encode(None))


def resident_mb(field: str) -> float:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024 / 1e6


def measure(name: str, path: str, stride: int) -> tuple[float, float]:
    """CPU seconds and peak extra megabytes, imports aside. It needs a fresh process."""
    if "torch" in name:
        import torch  # noqa: F401
    if "decord" in name:
        import decord  # noqa: F401
    before, start = resident_mb("VmRSS"), time.process_time()
    READERS[name](path, range(START, START + FRAMES * stride, stride))
    return time.process_time() - start, resident_mb("VmHWM") - before


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):5.2f} ({min(values):.2f}–{max(values):.2f})"


def compare(path: str, stride: int, rounds: int) -> None:
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in READERS}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for _ in range(rounds):
            for name in READERS:
                results[name].append(pool.submit(measure, name, path, stride).result())
    print(f"\n{f'Stride {stride}':24}{'CPU seconds':22}{'÷ kinoloom':22}Extra memory ÷ output")
    for name, runs in results.items():
        seconds, memory = zip(*runs, strict=True)
        ratios = [theirs / ours for theirs, (ours, _) in zip(seconds, results["kinoloom"], strict=True)]
        print(f"{name:24}{spread(list(seconds)):22}{spread(ratios):22}{max(memory) / OUTPUT_MB:5.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("footage", nargs="?")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/1080p.mp4"
        make_input(path, arguments.footage)
        megabits = Path(path).stat().st_size * 8e-6 * FPS / SOURCE_FRAMES
        print(f"Input: {megabits:.1f} Mbit/s. Output: {OUTPUT_MB:.0f} MB. Median (range) of {arguments.rounds} rounds.")
        for stride in (1, 3):
            compare(path, stride, arguments.rounds)


if __name__ == "__main__":
    main()
