"""Files and arguments that cannot be used are refused quickly, with a reason."""

import os
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.io.media import IMAGE_SUFFIXES, Source, limits, probe, read_frames, read_video, verify
from tests.io.media.clips import encode, numbered, numbered_clip

NOISE = list(np.random.default_rng(0).integers(256, size=(30, 64, 64, 3), dtype=np.uint8))
FASTSTART = {"muxer": {"movflags": "faststart"}}


def refusal(source: Source, action: Callable[[Source], object] = probe) -> str:
    with pytest.raises(UnusableError) as caught:
        action(source)
    assert isinstance(source, bytes) or str(source) in str(caught.value)
    assert "; " in str(caught.value), "a remedy follows the fault"
    return caught.value.kind


def test_things_that_are_not_media(tmp_path: Path) -> None:
    (tmp_path / "frames").mkdir()
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.mp4").write_text("<html>Access denied</html>")
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "loop.mp4").symlink_to("loop.mp4")
    assert refusal(tmp_path / "frames") == "no frames"
    assert refusal(tmp_path / "empty.mp4") == refusal(b"") == "empty"
    assert refusal(tmp_path / "page.mp4") == "unreadable"
    assert refusal(tmp_path / "pipe.mp4") == "not a file"
    assert refusal(tmp_path / "absent.mp4") == refusal(tmp_path / "loop.mp4") == "missing"


@pytest.mark.parametrize("cover", [False, True])
def test_sound_alone_has_no_video_stream(tmp_path: Path, cover: bool) -> None:
    with av.open(tmp_path / "song.mp4", "w") as container:
        audio = container.add_stream("aac", 8000, layout="mono")
        assert isinstance(audio, av.AudioStream)
        if cover:
            art = container.add_stream("png", width=144, height=64, pix_fmt="rgb24")
            assert isinstance(art, av.VideoStream)
            art.disposition = av.stream.Disposition.attached_pic
            container.mux(art.encode(av.VideoFrame.from_ndarray(numbered(0), "rgb24")) + art.encode(None))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(audio.encode(silence) + audio.encode(None))
    assert refusal(tmp_path / "song.mp4") == "no video stream"


@pytest.mark.parametrize("padded", [False, True], ids=["cut", "preallocated"])
@pytest.mark.parametrize(
    ("name", "settings"), [("plain.mp4", {}), ("web.mp4", FASTSTART), ("clip.mkv", {}), ("clip.avi", {})]
)
def test_a_half_copied_video_is_truncated(tmp_path: Path, name: str, settings: dict[str, Any], padded: bool) -> None:
    data = encode(tmp_path / name, NOISE, **settings).read_bytes()
    assert refusal(data[: len(data) // 2].ljust(len(data) * padded, b"\0")) == "truncated"


@pytest.mark.parametrize("name", ["fragmented.mp4", "clip.flv"])
def test_a_streamed_video_cut_within_a_frame_is_truncated(tmp_path: Path, name: str) -> None:
    muxer = {"movflags": "frag_keyframe+empty_moov"} if name.endswith("mp4") else None
    data = encode(tmp_path / name, NOISE, options={"g": "5"}, muxer=muxer).read_bytes()
    assert refusal(data[: len(data) * 4 // 7]) == "truncated"


def test_data_after_an_mp4_is_harmless(tmp_path: Path) -> None:
    assert probe(numbered_clip(tmp_path / "clip.mp4", 5).read_bytes() + b"a camera's own trailer").frames == 5


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".gif", ".webp", ".avif", ".heic"])
def test_a_half_copied_image_is_refused(tmp_path: Path, suffix: str) -> None:
    pillow_heif.register_heif_opener()
    Image.fromarray(NOISE[0]).save(tmp_path / f"photo{suffix}")
    data = (tmp_path / f"photo{suffix}").read_bytes()
    assert refusal(data[: len(data) // 2]) in ("truncated", "unreadable")


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("b.mp4", "libx265")])
def test_damage_in_mid_file_is_found_by_decoding(tmp_path: Path, name: str, codec: str) -> None:
    path = encode(tmp_path / name, NOISE, codec=codec, options={"g": "10"})
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 8000] = bytes(8000)
    path.write_bytes(data)
    assert len(read_video(path, frames=5)) == 5
    assert refusal(path, verify) == "damaged"


@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile other.ts\n",
    ],
    ids=["hls", "concat"],
)
def test_a_playlist_is_not_followed(tmp_path: Path, playlist: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "list.m3u8"
    path.write_text(playlist.format(path=numbered_clip(tmp_path / "other.ts", 5)))
    assert refusal(path) == "unreadable"


def test_a_name_is_never_a_pattern_or_a_protocol(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    numbered_clip(tmp_path / "clip.mp4", 5).rename("concat:%d [犬].mp4")
    assert probe("concat:%d [犬].mp4").frames == 5


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path: Path, side: int) -> None:
    Image.new("L", (1, 1)).save(tmp_path / "bomb.png")
    data = bytearray((tmp_path / "bomb.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert refusal(bytes(data)) == "too large"


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_a_huge_video_is_refused(tmp_path: Path, suffix: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(limits, "MAX_PIXELS", 4000)
    assert refusal(numbered_clip(tmp_path / f"clip{suffix}", 20)) == "too large"


def test_limits_on_time(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    assert refusal(numbered_clip(tmp_path / "days.mkv", 2, milliseconds=[0, 10**8])) == "too long"
    monkeypatch.setattr(limits, "MAX_CPU_SECONDS", -1)
    assert refusal(numbered_clip(tmp_path / "clip.mp4", 3)) == "too slow"


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.ts", "clip.gif", "clip.png", "clip.tif"])
def test_random_corruption_raises_nothing_else(tmp_path: Path, name: str) -> None:
    path = tmp_path / name
    if path.suffix in IMAGE_SUFFIXES:
        Image.fromarray(numbered(0)).save(path, save_all=True, append_images=[Image.fromarray(numbered(1))])
    else:
        numbered_clip(path, 8)
    rng = np.random.default_rng(0)
    for _ in range(40):
        data = np.fromfile(path, np.uint8)
        data[rng.integers(len(data), size=4)] = rng.integers(256, size=4)
        with suppress(UnusableError):
            assert probe(data.tobytes()).frames == len(read_video(data.tobytes(), size=(16, 16)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"fps": 0},
        {"fps": float("nan")},
        {"fps": "24"},
        {"start_seconds": -1},
        {"size": (0, 16)},
        {"size": 256},
        {"size": (10**5, 10**5)},
        {"indices": []},
        {"indices": [2, 1]},
        {"indices": [0.5]},
        {"fit": "pad"},
    ],
    ids=str,
)
def test_a_bad_argument_is_not_blamed_on_the_file(arguments: dict[str, Any]) -> None:
    with pytest.raises(InputError) as caught:
        read_frames("unopened.mp4", **{"fps": 24, "indices": [0], "size": (16, 16), **arguments})
    assert not isinstance(caught.value, UnusableError)
