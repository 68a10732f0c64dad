"""Which source frame answers for which moment."""

import statistics
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pytest

from kinoloom.core.errors import InputError
from kinoloom.io.media import MediaInfo, probe, read_frames, read_video, verify
from tests.io.media.clips import HEIGHT, WIDTH, numbered_clip, numbers, plain_decode, remux

NTSC_FILM = Fraction(24000, 1001)


def by_the_rule(path: Path, start: Fraction, fps: Fraction, count: int) -> list[int]:
    times, shown = plain_decode(path)
    slack = min(statistics.median(b - a for a, b in pairwise(times)), 1 / fps) / 2
    return [shown[sum(time < start + k / fps + slack for time in times) - 1] for k in range(count)]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("rate", ["steady", "variable"])
def test_resampling_follows_the_timestamp_rule(tmp_path: Path, suffix: str, rate: str) -> None:
    gaps = np.random.default_rng(0).choice([17, 33, 34, 100], 89).tolist()
    times = list(accumulate(gaps, initial=0)) if rate == "variable" else None
    path = numbered_clip(tmp_path / f"clip{suffix}", 90, milliseconds=times, options={"g": "12"})
    for start, fps in [("0", "16"), ("1/3", "20"), ("7/10", "24000/1001"), ("1", "60"), ("1/20", "3")]:
        found = numbers(read_video(path, start_seconds=Fraction(start), fps=Fraction(fps)))
        assert found == by_the_rule(path, Fraction(start), Fraction(fps), len(found))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".flv"])
@pytest.mark.parametrize("fps", [Fraction(24), NTSC_FILM, Fraction(30), Fraction(60000, 1001)], ids=str)
def test_a_clip_read_at_its_own_rate_gives_each_frame_once(tmp_path: Path, suffix: str, fps: Fraction) -> None:
    path = numbered_clip(tmp_path / f"clip{suffix}", 50, fps=fps)
    assert probe(path) == MediaInfo(WIDTH, HEIGHT, 50, fps, 50 / fps)
    assert numbers(read_video(path, fps=fps)) == list(range(50))


def test_asking_for_too_many_frames_shows_the_arithmetic(tmp_path: Path) -> None:
    path = numbered_clip(tmp_path / "film.mp4", 101, fps=NTSC_FILM)
    assert probe(path).frames_at(16) == len(read_video(path, fps=16)) == 68
    with pytest.raises(InputError, match=r"film.mp4 has 101 frames at 23.976 fps.*4.213 s × 16 fps = 68 frames.* 101;"):
        read_video(path, fps=16, frames=101)
    with pytest.raises(InputError, match="leaves 101 frames, but the read needs 102"):
        read_video(path, frames=102)
    for fps in (None, 16):
        with pytest.raises(InputError, match="From 5 s that leaves"):
            read_video(path, start_seconds=5, fps=fps)


def test_floats_mean_the_decimal_or_ratio_that_was_typed() -> None:
    info = MediaInfo(WIDTH, HEIGHT, 300, Fraction(30), Fraction(10))
    assert info.frames_at(0.1) == 1  # The float itself is a little over 1/10, which would give 2.
    assert MediaInfo(WIDTH, HEIGHT, 101, NTSC_FILM, 101 / NTSC_FILM).frames_at(24000 / 1001) == 101


def test_without_a_rate_every_source_frame_follows_the_start(tmp_path: Path) -> None:
    path = numbered_clip(tmp_path / "clip.mp4", 6, milliseconds=[0, 100, 200, 300, 900, 1000])
    assert numbers(read_video(path)) == [0, 1, 2, 3, 4, 5]
    assert numbers(read_video(path, start_seconds=0.2, frames=3)) == [2, 3, 4]
    assert numbers(read_video(path, start_seconds=0.6)) == [3, 4, 5]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_time_starts_at_the_first_frame_shown(tmp_path: Path, suffix: str) -> None:
    path = remux(numbered_clip(tmp_path / "whole.mp4", 30), tmp_path / f"late{suffix}", shift_seconds=7)
    assert probe(path).duration == 1
    assert numbers(read_video(path, start_seconds=0.5, fps=10)) == [15, 18, 21, 24, 27]


def test_frames_hidden_by_an_edit_list_do_not_count(tmp_path: Path) -> None:
    whole = numbered_clip(tmp_path / "whole.mp4", 90, options={"g": "40", "sc_threshold": "0"})
    path = remux(whole, tmp_path / "trimmed.mp4", shift_seconds=Fraction(-17, 30))
    assert probe(path).frames == 73
    assert numbers(read_video(path)) == list(range(17, 90))
    assert numbers(read_video(path, start_seconds=1, frames=3)) == [47, 48, 49]
    verify(path)


def test_recordings_joined_end_to_end_play_in_order(tmp_path: Path) -> None:
    path = tmp_path / "joined.ts"
    path.write_bytes(numbered_clip(tmp_path / "part.ts", 20).read_bytes() * 2)
    assert numbers(read_video(path, fps=30)) == [*range(20), *range(20)]


def test_sparse_and_repeated_indices_match_a_whole_read(tmp_path: Path) -> None:
    path = numbered_clip(tmp_path / "clip.mp4", 200, options={"g": "15"})
    indices = [0, 1, 1, 2, 40, 41, 70, 97]
    found = read_frames(path, fps=16, indices=indices, size=(72, 32), start_seconds=0.5)
    assert np.array_equal(found, read_video(path, fps=16, size=(72, 32), start_seconds=0.5)[indices])
    with pytest.raises(InputError, match="needs 108"):
        read_frames(path, fps=16, indices=[0, 107], size=(72, 32))


def test_a_rate_means_what_it_does_in_a_recipe() -> None:
    assert MediaInfo(2, 2, 10, Fraction(1), Fraction(100_100)).frames_at(29.97) == 3_000_000
