import os
import signal
import sys
import time
from pathlib import Path

import pytest

from kinoloom.core.errors import OutageError
from kinoloom.core.files import stamp
from kinoloom.data.index.scanner import findings, isolation
from kinoloom.data.index.table import Index
from tests.data.formats.files import entries, outcomes, video, video_bytes, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the patches reach workers only by a fork")


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """A function that gives the names of the files probed since it was last called."""
    log, inspect = write(tmp_path / "opened", ""), findings.inspect

    def logged(stream):
        with log.open("a") as file:
            print(Path(stream.location).name, file=file)
        return inspect(stream)

    def opened():
        names = sorted(log.read_text().split())
        log.write_text("")
        return names

    monkeypatch.setattr(findings, "inspect", logged)
    return opened


def test_a_rescan_reads_only_what_changed(root, scan, opened):
    path = video(root / "a.mp4", "first")
    write(root / "bad.mp4", "not a video")
    written = stamp(scan(root).index.path)
    assert opened() == ["a.mp4", "bad.mp4"]
    assert stamp(scan(root).index.path) == written
    write(root / "a.txt", "second")
    assert outcomes(scan(root)) == {"a.mp4": "second", "bad.mp4": ["unreadable"]}
    assert opened() == []

    before = path.stat()
    video(path, frames=20)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (root / "bad.mp4").unlink()
    assert [entry["frames"] for entry in entries(scan(root)).values()] == [20]
    assert opened() == ["a.mp4"]


@pytest.mark.parametrize("suffix", [".arrow", ".json"])
def test_a_damaged_index_is_made_again(root, scan, suffix):
    video(root / "a.mp4", "a")
    os.truncate(scan(root).index.path.with_suffix(suffix), 40)
    assert outcomes(scan(root)) == {"a.mp4": "a"}


def test_damage_that_a_deep_scan_finds_stays_rejected_until_the_file_changes(root, scan):
    data = bytearray(video_bytes(100))
    middle = (data.index(b"mdat") + data.index(b"moov")) * 3 // 4
    data[middle : middle + 200] = b"\xff" * 200
    write(root / "a.txt", "a")
    write(root / "a.mp4", data)
    assert outcomes(scan(root)) == {"a.mp4": "a"}
    assert outcomes(scan(root, scanner={"deep": True})) == {"a.mp4": ["damaged"]}
    video(root / "b.mp4", "b")
    assert outcomes(scan(root)) == {"a.mp4": ["damaged"], "b.mp4": "b"}
    video(root / "a.mp4")
    assert outcomes(scan(root))["a.mp4"] == "a"


def test_a_file_that_hangs_or_crashes_its_decoder_stops_nothing(root, scan, opened, monkeypatch):
    inspect = findings.inspect

    def crash():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    faults = {"b": lambda: time.sleep(60), "c": crash, "d": lambda: 1 / 0}

    def failing(stream):
        found = inspect(stream)
        faults.get(Path(stream.location).stem, int)()
        return found

    monkeypatch.setattr(findings, "inspect", failing)
    for name in "abcde":
        video(root / f"{name}.mp4", name)
    expected = ["a", ["too slow"], ["crashed"], ["crashed"], "e"]
    assert list(outcomes(scan(root, scanner={"seconds_per_file": 3})).values()) == expected
    assert len(opened()) == 5
    assert list(outcomes(scan(root)).values()) == expected
    assert opened() == []


def test_an_outage_stops_the_scan_and_rejects_nothing(root, scan, monkeypatch):
    def down(stream):
        raise OutageError("The store is down.")

    video(root / "a.mp4", "a")
    with monkeypatch.context() as patch:
        patch.setattr(findings, "inspect", down)
        with pytest.raises(OutageError):
            scan(root)
    assert outcomes(scan(root)) == {"a.mp4": "a"}


def test_an_interrupted_scan_carries_on_and_leaves_no_stale_index(root, scan, opened, monkeypatch):
    def interrupted_at(name):
        def stopping(stream):
            if Path(stream.location).name == name:
                raise OutageError("The store is down.")
            return inspect(stream)

        with monkeypatch.context() as patch, pytest.raises(OutageError):
            patch.setattr(findings, "inspect", stopping)
            scan(root)

    inspect = findings.inspect
    monkeypatch.setattr(isolation, "cores", lambda: 1)
    for name in "abcd":
        video(root / f"{name}.mp4", name)
    interrupted_at("c.mp4")
    assert opened() == ["a.mp4", "b.mp4"]
    [logger] = root.parent.glob("indexes/*.jsonl")
    logger.write_bytes(logger.read_bytes() + b'\n{"torn')
    assert list(outcomes(scan(root)).values()) == list("abcd")
    assert opened() == ["c.mp4", "d.mp4"]
    assert not logger.exists()

    video(root / "a.mp4", frames=20)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Index, "write", lambda *_: 1 / 0)
        scan(root)
    assert entries(scan(root))["a.mp4"]["frames"] == 20
    assert opened() == ["a.mp4"]
