"""An unchanged source is not listed again, and any change still is noticed."""

import json
import os
import pickle
import shutil
import time
from contextlib import closing

import pytest

from kinoloom.data.formats import manifest
from kinoloom.data.formats.shards import index as shard_index
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.scanner import findings, stamps, watch
from kinoloom.data.index.table import Index
from kinoloom.io import storage
from tests.data.formats.files import entries, outcomes, video, write
from tests.data.formats.shards import tars
from tests.io.storage.fixtures import moto_server, s3, short_waits_and_no_stores  # noqa: F401


def settle():
    time.sleep(1.2 * findings.SETTLED_NS / 1e9)


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **more: calls.append(given) or function(*given, **more))
    return calls


def rewrite(path, old, new):
    """Edit a file, and leave its size and modification time as they were."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "row": (lambda root: rewrite(root / "m.jsonl", b"a.mp4", b"z.mp4"), "z.mp4", ["missing"]),
    "caption": (lambda root: rewrite(root / "a.txt", b"first", b"other"), "a.mp4", "other"),
    "new caption": (lambda root: write(root / "b.txt", "late"), "b.mp4", "late"),
    "removed file": (lambda root: (root / "a.mp4").unlink(), "a.mp4", ["missing"]),
    "new file": (lambda root: shutil.copy(root / "a.mp4", root / "c.mp4"), "c.mp4", "third"),
    "new file elsewhere": (lambda root: video(root / "d.mp4", "found"), "D:/clips/d.mp4", "found"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_manifest_is_parsed_again_only_after_a_change(root, scan, monkeypatch, name):
    video(root / "a.mp4", "first")
    shutil.copy(root / "a.mp4", root / "b.mp4")
    write(root / "c.txt", "third")
    rows = [{"video": each} for each in ("a.mp4", "b.mp4", "c.mp4", "D:/clips/d.mp4")]
    source = write(root / "m.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    settle()
    parsed, first = counted(monkeypatch, manifest, "list_manifest"), scan(source)
    first.index.save(root / "run/0.arrow")
    assert (entries(scan(source)), len(parsed)) == (entries(first), 1)
    change, clip, expected = CHANGES[name]
    change(root)
    assert outcomes(scan(source))[clip] == expected


def test_warnings_come_again_and_other_code_lists_again(root, scan, monkeypatch):
    video(root / "a.mp4")
    source = write(root / "m.csv", "video,words\na.mp4,a dog\n")
    settle()
    parsed, warned = counted(monkeypatch, manifest, "list_manifest"), counted(monkeypatch, watch, "warn")
    scan(source), scan(source)
    assert (len(parsed), ["no column of captions" in text for (text,) in warned]) == (1, [True])
    monkeypatch.setattr(watch, "source_digest", lambda: "another release")
    scan(source)
    assert len(parsed) == 2


def test_a_set_of_shards_is_surveyed_again_only_after_a_change(tmp_path, monkeypatch):
    source = tars.cosmos_set(tmp_path, "v0", [["a"], ["b"]])
    tars.scan(source, tmp_path)
    asked = counted(monkeypatch, shard_index, "_version")
    assert (len(tars.scan(source, tmp_path)), asked) == (2, [])
    rewrite(tmp_path / "v0/metas/part_000000/000001.tar", b"about b", b"about x")
    assert tars.outcome(tars.scan(source, tmp_path)) == [("a", "about a"), ("b", "about x")]
    rewrite(source, b"s3://elsewhere/v0/", b"s3://elsewhere//v0")
    assert set(tars.scan(source, tmp_path).roots.values()) == {"/v0"}


def test_many_objects_are_listed_and_get_the_stamps_that_asking_gives(s3, monkeypatch):  # noqa: F811
    names = [f"many/{number:02} é+.tar" for number in range(34)]
    with closing(s3.client()) as client:
        for name in names:
            client.put_object(Bucket=s3.url.removeprefix("s3://"), Key=name, Body=name.encode())
    urls = [f"{s3.url}/{name}" for name in (*names[1:], "many/gone.tar")]
    asked = counted(monkeypatch, storage, "version")
    found = stamps.stamps_of(urls)
    assert (len(asked), found[-1]) == (1, "missing")
    assert [found[0], found[-2]] == [stamps.stamp_of(urls[0]), stamps.stamp_of(urls[-2])]


def test_an_index_is_saved_as_a_link_and_sent_as_a_path_even_once_replaced(tmp_path):
    clips = [Clip(f"{number}.mp4", fault="missing") for number in range(500)]
    index, unsaved = Index.write(tmp_path / "a.arrow", clips), Index(tmp_path / "a.arrow")
    for _ in range(2):
        index.save(tmp_path / "run/0.arrow")
    assert (tmp_path / "run/0.arrow").samefile(index.path)
    assert [each.name for each in (tmp_path / "run").iterdir()] == ["0.arrow"]
    Index.write(index.path, clips[:1])
    for each in (index, unsaved, unsaved):
        assert len(sent := pickle.dumps(each)) < 2000
        assert list(pickle.loads(sent)) == clips
    assert len(list(tmp_path.glob("*.partial"))) == 1
    index.save(tmp_path / "run/1.arrow")
    assert list(Index(tmp_path / "run/1.arrow")) == clips
