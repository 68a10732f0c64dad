"""Scans with and without sound share what they find, so that no file is measured or decoded twice."""

import errno
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

import kinoloom
from kinoloom.data.index.scanner import findings
from kinoloom.io.media import listen, write_video
from tests.data.corpus.test_sound import RATE, pitch_of, tone, video, write_wav
from tests.data.formats.shards.tars import write as write_tar
from tests.io.storage.fixtures import site  # noqa: F401
from tests.support import frames_of, write_recipe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the patches reach workers only by a fork")

LOCAL = {"listens": "local"}


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A function that counts the files that were measured and listened to since it was last called."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (log := tmp_path / "work").touch()

    def logged(name, function):
        def call(*arguments, **keys):
            with log.open("a") as file:
                print(name, file=file)
            return function(*arguments, **keys)

        monkeypatch.setattr(findings, name, call)

    def work():
        names = log.read_text().split()
        log.write_text("")
        return len(names) - names.count("listen"), names.count("listen")

    for name in ("inspect", "measure", "listen"):
        logged(name, getattr(findings, name))
    return work


@pytest.fixture
def clips(root):
    """Two videos, of which one has its sound beside it."""
    video(root / "a.mp4", 0, tone(1))
    video(root / "b.mp4", 1)
    write_wav(root / "b.wav", tone(1, pitch=1200))
    return root


def as_shard(clips):
    write_tar(shard := clips.parent / "s.tar", [(each.name, each.read_bytes()) for each in sorted(clips.iterdir())])
    return shard


def test_a_scan_shows_sound_before_a_recipe_trains_on_it_and_nothing_is_read_again(clips, work, tmp_path):
    kinoloom.scan(clips)
    assert work() == (3, 3)
    recipe = write_recipe(tmp_path, clips)
    summary = kinoloom.scan(recipe, previews=tmp_path / "previews")["summary"]
    assert "Sound: 2 of 2 videos; it is trained on only with audio = true" in summary
    heard = {pitch_of(kinoloom.read_audio(each, rate=RATE)) for each in (tmp_path / "previews").rglob("*.mp4")}
    assert sorted(heard) == pytest.approx([500, 1200], abs=10)
    kinoloom.pack(recipe, tmp_path / "packed")
    assert "Sound: 2 of 2 videos\n" in kinoloom.scan(write_recipe(tmp_path, clips, data={"audio": True}))["summary"]
    assert work() == (0, 0)


@pytest.mark.parametrize("stored", [Path, as_shard])
def test_training_without_sound_has_the_same_index_after_a_scan_that_listened(clips, scan, work, stored, tmp_path):
    source = stored(clips)
    alone = scan(source).index.table
    assert work() == (2, 0)
    (tmp_path / "indexes").rename(tmp_path / "earlier")
    scan(source, scanner=LOCAL)
    assert work() == (3, 3)
    assert scan(source).index.table.equals(alone)
    assert scan(source, audio=True).checks.has_sound.all()
    assert work() == (0, 0)


def test_turning_sound_on_only_listens_and_a_changed_file_reaches_both_indexes(clips, scan, work):
    scan(clips)
    work()
    scan(clips, audio=True)
    assert work() == (1, 3)
    video(clips / "a.mp4", 0, frames=30)
    assert scan(clips).index[0].target.frames == 30
    assert work() == (1, 0)
    assert scan(clips, audio=True).checks.has_sound.tolist() == [False, True]
    assert work() == (0, 1)


@pytest.mark.parametrize("stored", [Path, as_shard])
def test_damage_that_a_deep_scan_finds_reaches_training_without_sound(clips, scan, stored):
    write_video(clips / "b.mp4", frames_of(1, 100), 24)
    data = bytearray((clips / "b.mp4").read_bytes())
    data[-len(data) // 4 :] = b"\xff" * len(data[-len(data) // 4 :])
    (clips / "b.mp4").write_bytes(data)
    source = stored(clips)
    assert scan(source).used.sum() == scan(source).used.sum() == 2
    assert scan(source, scanner=LOCAL | {"deep": True}).used.sum() == 1
    assert scan(source).used.sum() == scan(source, audio=True).used.sum() == 1


@pytest.mark.parametrize("stored", [Path, as_shard])
def test_sound_that_breaks_its_decoder_costs_a_silent_run_no_clip(clips, scan, stored, monkeypatch):
    monkeypatch.setattr(findings, "listen", lambda *_, **__: 1 / 0)
    source = stored(clips)
    assert scan(source, scanner=LOCAL).checks.sounds.unreadable.all()
    assert scan(source).used.sum() == 2
    assert not scan(source, audio=True).used.any()


@pytest.mark.parametrize("fault", [MemoryError(), PermissionError(errno.EACCES, "In use")], ids=["memory", "locked"])
def test_a_file_is_listened_to_again_after_a_passing_fault(clips, scan, work, monkeypatch, fault):
    def listen_as_opening_fails(*args, **options):
        with patch.object(Path, "open", side_effect=fault):
            return listen(*args, **options)

    with monkeypatch.context() as failing:
        failing.setattr(findings, "listen", listen_as_opening_fails)
        assert not scan(clips, audio=True).used.any()
    work()
    assert scan(clips).used.sum() == 2
    assert scan(clips, audio=True).checks.has_sound.all()
    assert work() == (0, 3)


def test_a_remote_shard_is_downloaded_again_only_for_a_source_that_trains_on_sound(clips, scan, work, site):  # noqa: F811
    url = f"{site.url}/{as_shard(clips).name}"
    scan(url)
    assert work() == (2, 0)
    assert scan(url, scanner=LOCAL).used.all()
    assert work() == (1, 1)  # the sound file, which the first scan passed over
    assert scan(url, audio=True).checks.has_sound.all()
    work()
    scan(url, audio=True), scan(url, scanner=LOCAL), scan(url)
    assert work() == (0, 0)
