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

from kinoloom.errors import InputError, UnusableError
from kinoloom.media import probe, read_video
from tests.media.clips import numbered, numbered_clip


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
    with pytest.raises(InputError, match="check the scheme"):
        probe("nonsense://clip.mp4")


class FailingFile(io.BytesIO):
    def __init__(self, data: bytes, reads: int) -> None:
        super().__init__(data)
        self.reads_left = reads

    def read(self, size: int | None = -1) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise OSError(errno.EIO, "Input/output error")
        return super().read(size)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "photo.jpg"])
def test_an_outage_at_any_read_stays_an_os_error(tmp_path: Path, name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    path = tmp_path / name
    if path.suffix == ".jpg":
        Image.fromarray(numbered(0)).save(path)
    else:
        numbered_clip(path, 20)
    file = FailingFile(path.read_bytes(), 1000)
    monkeypatch.setattr("kinoloom.media.source._open_url", lambda _: file)
    read_video("flaky://clip")
    for reads in range(1000 - file.reads_left):
        file = FailingFile(path.read_bytes(), reads)
        with pytest.raises(OSError, match="Input/output error"):
            read_video("flaky://clip")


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
    code = "import sys, kinoloom.media; sys.exit(bool({'torch', 'cv2', 'fsspec', 'pillow_heif'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
