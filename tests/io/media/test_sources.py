"""Paths, URLs and bytes read alike, and an outage is never called damage."""

import errno
import gc
import io
import subprocess
import sys
from pathlib import Path

import av.filter
import fsspec
import numpy as np
import pytest
from PIL import Image

from kinoloom.core.errors import InputError, OutageError, UnusableError
from kinoloom.io import storage
from kinoloom.io.media import probe, read_video
from tests.io.media.clips import encode, numbered, numbered_clip


def test_a_path_a_url_and_bytes_give_the_same_frames(tmp_path: Path) -> None:
    path = numbered_clip(tmp_path / "clip.mp4", 20)
    url = f"memory://{tmp_path.name}/clip.mp4"
    with fsspec.open(url, "wb") as file:
        file.write(path.read_bytes())
    for source in (str(path), f"file://{path}", url, path.read_bytes()):
        assert np.array_equal(read_video(source, start_seconds=0.2), read_video(path, start_seconds=0.2))


def test_bad_urls_are_named() -> None:
    with pytest.raises(UnusableError, match="does not exist"):
        probe("memory://absent.mp4")
    with pytest.raises(InputError, match="check its scheme"):
        probe("nonsense://clip.mp4")


class FailingFile(io.BytesIO):
    def __init__(self, data: bytes, reads: int, error: BaseException) -> None:
        super().__init__(data)
        self.reads_left, self.error = reads, error

    def read(self, size: int | None = -1) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise self.error
        return super().read(size)


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()])
@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "photo.jpg"])
def test_a_failing_disk_or_ctrl_c_at_any_read_is_raised_as_it_came(tmp_path, name, error, monkeypatch) -> None:
    path = tmp_path / name
    if path.suffix == ".jpg":
        Image.fromarray(numbered(0)).save(path)
    else:
        numbered_clip(path, 20)
    file = FailingFile(path.read_bytes(), 1000, error)
    monkeypatch.setattr("kinoloom.io.media.source._open_path", lambda _: file)
    read_video(path)
    for reads in range(1000 - file.reads_left):
        file = FailingFile(path.read_bytes(), reads, error)
        with pytest.raises(type(error)) as caught:
            read_video(path)
        assert caught.value is error


WINDOW = {"start_seconds": 5, "frames": 5}


@pytest.fixture
def noisy(tmp_path, monkeypatch):
    """Ten seconds with a key frame in each, and pages that are as small beside it as real ones beside a real video."""
    monkeypatch.setattr("kinoloom.io.media.source._PAGE_BYTES", 1 << 15)
    frames = list(np.random.default_rng(0).integers(256, size=(300, 64, 96, 3), dtype=np.uint8))
    return encode(tmp_path / "noisy.mp4", frames, options={"g": "30", "preset": "ultrafast"})


def test_a_url_is_read_only_where_the_window_is(site, noisy) -> None:
    assert np.array_equal(read_video(f"{site.url}/noisy.mp4", **WINDOW), read_video(noisy, **WINDOW))
    assert site.sent < noisy.stat().st_size / 2
    assert probe(f"{site.url}/noisy.mp4") == probe(noisy)


def test_a_server_without_ranges_is_not_asked_again_and_again(site, noisy) -> None:
    site.ranges = False
    assert np.array_equal(read_video(f"{site.url}/noisy.mp4", **WINDOW), read_video(noisy, **WINDOW))
    assert len(site.requests) == 2


def test_an_outage_at_any_request_is_retried_and_never_called_damage(site, noisy) -> None:
    url = storage.register(f"{site.url}/noisy.mp4", storage.Access(retries=1))
    site.fault = lambda request: "cut" if len(site.requests) % 2 else None
    assert np.array_equal(read_video(url, **WINDOW), read_video(noisy, **WINDOW))
    for good in range(0, len(site.requests) // 2, 3):
        site.requests.clear()
        site.fault = lambda request, good=good: 503 if len(site.requests) > good else None
        with pytest.raises(OutageError):
            read_video(url, **WINDOW)


def test_finished_reads_do_not_pile_up_in_memory(tmp_path: Path) -> None:
    path = numbered_clip(tmp_path / "clip.mp4", 2)
    gc.collect()
    gc.disable()
    try:
        for _ in range(40):
            read_video(path, frames=1, size=(1920, 1080))
        assert sum(type(item) is av.filter.Graph for item in gc.get_objects()) < 25
    finally:
        gc.enable()


def test_importing_loads_nothing_heavy() -> None:
    code = "import sys, kinoloom.io.media; sys.exit(bool({'torch', 'cv2', 'fsspec', 'pillow_heif'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
