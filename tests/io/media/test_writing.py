"""Written files play anywhere, and appear whole or not at all."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from kinoloom.core.errors import InputError
from kinoloom.io.media import probe, read_video, write_image, write_video
from tests.io.media.clips import RED, Pixels, distance, flat, numbered, numbers


def test_a_video_is_h264_that_browsers_play(tmp_path: Path) -> None:
    path = tmp_path / "new" / "clip.mp4"
    write_video(path, (numbered(number) for number in range(12)), 30000 / 1001)
    with av.open(path) as container:
        stream = container.streams.video[0]
        decoder = stream.codec_context
        assert (decoder.name, decoder.pix_fmt, stream.average_rate) == ("h264", "yuv420p", Fraction(30000, 1001))
        assert (decoder.colorspace, decoder.color_primaries, decoder.color_trc, decoder.color_range) == (1, 1, 1, 1)
    data = path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    capture = cv2.VideoCapture(str(path))
    assert numbers(capture.read()[1].astype(np.uint8) for _ in range(12)) == list(range(12))


@pytest.mark.parametrize("count", [1, 2, 9])
def test_colours_and_length_survive_and_odd_sides_grow(tmp_path: Path, count: int) -> None:
    write_video(tmp_path / "clip.mp4", np.stack([flat(RED, 33, 21)] * count), 8)
    assert probe(tmp_path / "clip.mp4").duration == Fraction(count, 8)
    assert distance(read_video(tmp_path / "clip.mp4"), [flat(RED, 34, 22)] * count) <= 2


@pytest.mark.parametrize("shape", [(9, 32, 32, 3), (30, 48, 80, 3), (12, 180, 320, 3)], ids=str)
def test_the_same_frames_give_the_same_bytes(tmp_path: Path, shape: tuple[int, int, int, int]) -> None:
    spec = np.random.default_rng(0).integers(256, size=shape[1:], dtype=np.uint8)
    frames = [np.roll(spec, shift, axis=1) for shift in range(shape[0])]
    for attempt in range(4):
        write_video(tmp_path / f"{attempt}.mp4", frames, 24)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_a_failure_leaves_the_old_file(tmp_path: Path) -> None:
    def frames() -> Iterator[Pixels]:
        yield from [numbered(0)] * 60
        yield flat(RED)

    path = tmp_path / "clip.mp4"
    path.write_bytes(b"old")
    with pytest.raises(InputError, match=r"Frame 60 .* has shape \(64, 64, 3\)"):
        write_video(path, frames(), 24)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_wrong_frames_are_refused(tmp_path: Path) -> None:
    with pytest.raises(InputError, match="no frames"):
        write_video(tmp_path / "clip.mp4", [], 24)
    with pytest.raises(InputError, match="give uint8"):
        write_video(tmp_path / "clip.mp4", np.zeros((2, 3, 8, 8), np.uint8), 24)


def test_an_image_takes_its_format_from_the_suffix(tmp_path: Path) -> None:
    write_image(tmp_path / "frame.png", numbered(3))
    write_image(tmp_path / "frame.JPG", numbered(3))
    assert np.array_equal(np.asarray(Image.open(tmp_path / "frame.png")), numbered(3))
    assert Image.open(tmp_path / "frame.JPG").format == "JPEG"
    with pytest.raises(InputError, match=r"end it in \.png"):
        write_image(tmp_path / "frame.txt", numbered(3))
