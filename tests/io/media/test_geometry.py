"""Frames come out upright, in proportion and at the size asked for."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from kinoloom.io.media import probe, read_frames, read_video
from tests.io.media.charts import write_cropped
from tests.io.media.clips import BLUE, HEIGHT, RED, WIDTH, Pixels, distance, encode, flat, numbered, numbers


def lossless(path: Path, frame: Pixels) -> Path:
    return encode(path, [frame] * 2, codec="libx264rgb", pix_fmt="rgb24", options={"crf": "0"})


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_every_display_matrix_comes_out_upright(tmp_path: Path, degrees: int, mirrored: bool) -> None:
    upright = numbered(5)
    # PyAV's matrix turns a frame anticlockwise and then mirrors it.
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90)
    path = encode(
        tmp_path / "phone.mov", [stored] * 2, prepare=lambda stream: stream.set_display_rotation(degrees, mirrored)
    )
    info = probe(path)
    assert (info.width, info.height) == (WIDTH, HEIGHT)
    assert np.abs(read_video(path)[1].astype(int) - upright).mean() < 4
    assert np.abs(read_video(path, size=(32, 32))[1].astype(int) - upright[::2, 40:104:2]).mean() < 6


@pytest.mark.parametrize("degrees", [0, 90])
def test_non_square_pixels_are_shown_square(tmp_path: Path, degrees: int) -> None:
    def anamorphic(stream: av.VideoStream) -> None:
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees)

    path = encode(tmp_path / "dvd.mp4", [np.rot90(numbered(9), -degrees // 90)[:, ::2]] * 2, prepare=anamorphic)
    assert read_video(path).shape == (2, HEIGHT, WIDTH, 3)
    assert numbers(read_video(path, size=(72, 32))) == [9, 9]


@pytest.mark.parametrize("degrees", [0, 90])
@pytest.mark.parametrize("suffix", [".mov", ".mkv"])
def test_a_border_that_the_container_hides_is_not_shown(tmp_path: Path, suffix: str, degrees: int) -> None:
    stored = np.pad(np.rot90(numbered(5), -degrees // 90), ((3, 21), (10, 6), (0, 0)), constant_values=99)
    path = write_cropped(
        tmp_path / f"a{suffix}", [stored] * 2, 10, 3, 6, 21, prepare=lambda stream: stream.set_display_rotation(degrees)
    )
    info = probe(path)
    assert (info.width, info.height, info.amendment) == (WIDTH, HEIGHT, "crop")
    assert distance(read_video(path), numbered(5)) == 0
    assert distance(read_video(path, size=(64, 64)), numbered(5)[:, 40:104]) == 0


@pytest.mark.parametrize(("suffix", "margin"), [(".mov", 0), (".mkv", 0), (".mov", 100)])
def test_a_crop_that_hides_nothing_or_everything_is_ignored(tmp_path: Path, suffix: str, margin: int) -> None:
    path = write_cropped(tmp_path / f"a{suffix}", [numbered(5)] * 2, margin, 0, margin, 0)
    assert distance(read_video(path), numbered(5)) == 0 and not probe(path).amendment


def test_odd_sizes_are_kept(tmp_path: Path) -> None:
    path = encode(tmp_path / "odd.webm", [flat(RED, 35, 21)] * 2, codec="libvpx-vp9")
    assert read_video(path).shape == (2, 21, 35, 3)
    assert distance(read_video(path, size=(7, 9)), flat(RED, 7, 9)) <= 3


@pytest.mark.parametrize(("size", "kept"), [((40, 40), np.s_[:, 30:150]), ((90, 20), np.s_[40:80, :])])
def test_a_size_is_covered_and_cropped_about_the_centre(
    tmp_path: Path, size: tuple[int, int], kept: tuple[slice, slice]
) -> None:
    frame = cv2.resize(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8), (180, 120))
    found = read_video(lossless(tmp_path / "clip.mp4", frame.astype(np.uint8)), size=size)[0]
    assert np.abs(found.astype(int) - cv2.resize(frame[kept], size, interpolation=cv2.INTER_AREA)).mean() < 1


def test_stretching_keeps_the_whole_picture(tmp_path: Path) -> None:
    path = lossless(tmp_path / "clip.mp4", numbered(2049))
    assert numbers(read_frames(path, fps=30, indices=[0], size=(96, 200), fit="stretch")) == [2049]


def test_detail_too_fine_to_show_becomes_grey(tmp_path: Path) -> None:
    board = (np.indices((270, 480)).sum(0) % 2 * 255).astype(np.uint8)[..., None].repeat(3, 2)
    assert distance(read_video(lossless(tmp_path / "board.mp4", board), size=(212, 120)), 128) <= 6


def test_interlaced_motion_shows_no_combing(tmp_path: Path) -> None:
    combed = flat((30, 30, 30))
    combed[1::2] = 220
    path = encode(tmp_path / "tape.mp4", [combed] * 4, options={"flags": "+ildct", "x264-params": "tff=1"})
    assert distance(read_video(path), np.stack([flat((30, 30, 30))] * 4)) <= 3


def test_a_change_of_size_in_mid_stream_is_fitted_to_the_first(tmp_path: Path) -> None:
    parts = [encode(tmp_path / "a.ts", [flat(RED, 64, 48)] * 5), encode(tmp_path / "b.ts", [flat(BLUE, 96, 96)] * 5)]
    frames = read_video(b"".join(part.read_bytes() for part in parts))
    assert distance(frames, [flat(RED, 64, 48)] * 5 + [flat(BLUE, 64, 48)] * 5) <= 3
