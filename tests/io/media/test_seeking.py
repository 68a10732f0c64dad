"""Seeking and skipping change what a read costs, never what it returns."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import pytest

from kinoloom.io.media import probe, read_frames, read_video, verify
from kinoloom.io.media.video import Video
from tests.io.media.clips import HEIGHT, WIDTH, encode, numbered, numbered_clip, numbers, plain_decode, remux

OPEN_GOP = {"x264-params": "open-gop=1:keyint=16:min-keyint=16:scenecut=0:bframes=3:b-adapt=0"}
HEVC_LAYERS = {"x265-params": "log-level=none:pools=none:temporal-layers=3:keyint=16"}

SEEKABLE: dict[str, dict[str, Any]] = {
    "h264.mp4": {},
    "h264.mkv": {},
    "h264.ts": {},
    "h264.flv": {},
    "open_gop.mp4": {"options": OPEN_GOP},
    "open_gop.mkv": {"options": OPEN_GOP},
    "open_gop.ts": {"options": OPEN_GOP},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "live.mkv": {"muxer": {"live": "1"}},
    "hevc.mp4": {"codec": "libx265"},
    "hevc_layers.mp4": {"codec": "libx265", "options": HEVC_LAYERS},
    "hevc_10bit.mkv": {"codec": "libx265", "pix_fmt": "yuv420p10le"},
    "vp8.webm": {"codec": "libvpx"},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "av1.mp4": {"codec": "libsvtav1"},
    "av1.mkv": {"codec": "libsvtav1"},
    "prores.mov": {"codec": "prores", "pix_fmt": "yuv422p10le"},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "wmv.wmv": {"codec": "wmv2"},
}
AWKWARD: dict[str, dict[str, Any]] = {
    "h264.avi": {},
    "bare.h264": {},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "intra_refresh.mp4": {"options": {"intra-refresh": "1"}},
}


def clip(folder: Path, name: str) -> Path:
    settings = (SEEKABLE | AWKWARD)[name]
    return numbered_clip(folder / name, 60, **settings | {"options": {"g": "16"} | settings.get("options", {})})


def check_windows(path: Path) -> None:
    whole = read_video(path)
    assert numbers(whole) == list(range(60))
    for indices in ([13, 14, 15, 16, 17], [31], [2, 47, 59], range(1, 60, 3)):
        assert np.array_equal(read_frames(path, fps=30, indices=indices, size=(WIDTH, HEIGHT)), whole[list(indices)])


@pytest.mark.parametrize("name", SEEKABLE)
def test_common_formats_are_read_by_seeking(tmp_path: Path, name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    path = clip(tmp_path, name)
    info = probe(path)
    assert (info.frames, info.fps) == (60, Fraction(30))
    verify(path)
    monkeypatch.setattr(Video, "_from_start", lambda *_: pytest.fail("seeking gave up"))
    check_windows(path)


@pytest.mark.parametrize("name", AWKWARD)
def test_formats_that_seek_badly_are_still_read_right(tmp_path: Path, name: str) -> None:
    path = clip(tmp_path, name)
    info = probe(path)
    assert (info.frames, info.fps) == (60, Fraction(30))
    verify(path)
    check_windows(path)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_a_cut_at_an_open_gop_starts_with_the_first_whole_frame(tmp_path: Path, codec: str, suffix: str) -> None:
    whole = clip(tmp_path, f"open_gop{suffix}" if codec == "h264" else "hevc.mp4")
    with av.open(whole) as container:
        second_key = [n for n, packet in enumerate(container.demux(video=0)) if packet.is_keyframe][1]
    path = remux(whole, tmp_path / f"cut{suffix}", skip=second_key)
    _, shown = plain_decode(path)
    assert probe(path).frames == len(shown)
    assert numbers(read_video(path)) == shown
    verify(path)


def test_a_capture_that_starts_between_key_frames(tmp_path: Path) -> None:
    whole = numbered_clip(tmp_path / "whole.ts", 60, options={"g": "16", "sc_threshold": "0"})
    path = remux(whole, tmp_path / "capture.ts", skip=5)
    assert numbers(read_video(path)) == list(range(16, 60))
    verify(path)


def test_threads_change_no_pixel(tmp_path: Path) -> None:
    path = clip(tmp_path, "open_gop.mp4")
    assert np.array_equal(read_video(path, fps=10, size=(50, 30), threads=3), read_video(path, fps=10, size=(50, 30)))


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return numbered_clip(tmp_path_factory.mktemp("long") / "long.mp4", 1300, options=OPEN_GOP)


def test_a_long_mp4_is_laid_out_from_its_index(long_clip: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("kinoloom.io.media.layout._from_packets", lambda *_: pytest.fail("read every packet"))
    monkeypatch.setattr(Video, "_from_start", lambda *_: pytest.fail("seeking gave up"))
    assert probe(long_clip).duration == Fraction(1300, 30)
    for first in (0, *range(630, 646), 1297):
        assert numbers(read_video(long_clip, start_seconds=Fraction(first, 30), frames=3)) == [*range(first, first + 3)]


def test_a_long_mp4_cut_between_reordered_frames_is_not_taken_for_steady(long_clip: Path, tmp_path: Path) -> None:
    path = remux(long_clip, tmp_path / "cut.mp4", stop=1202)
    assert numbers(read_video(path, start_seconds=39)) == plain_decode(path)[1][1170:]


def test_a_long_video_is_laid_out_again_only_when_it_changes(
    long_clip: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    path = remux(long_clip, tmp_path / "long.mkv")
    assert probe(path).frames == 1300
    with monkeypatch.context() as patch:
        patch.setattr("kinoloom.io.media.layout._from_packets", lambda *_: pytest.fail("read every packet again"))
        assert numbers(read_video(path, start_seconds=20, frames=2)) == [600, 601]
    assert probe(numbered_clip(path, 5)).frames == 5


def test_the_best_of_several_streams_is_read(tmp_path: Path) -> None:
    small = encode(tmp_path / "small.mp4", [numbered(0)[:16, :16]] * 10)
    with av.open(tmp_path / "both.mkv", "w") as both:
        sources = [av.open(small), av.open(numbered_clip(tmp_path / "main.mp4", 10))]
        streams = [both.add_stream_from_template(source.streams.video[0]) for source in sources]
        streams[0].disposition, streams[1].disposition = av.stream.Disposition(0), av.stream.Disposition.default
        for source, stream in zip(sources, streams, strict=True):
            with source:
                for packet in source.demux(video=0):
                    if packet.size:
                        packet.stream = stream
                        both.mux(packet)
    assert numbers(read_video(tmp_path / "both.mkv")) == list(range(10))
