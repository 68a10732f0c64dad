"""Naming shards, and keeping their index."""

import os
import pickle
import shutil

import pytest

from kinoloom.core.errors import InputError, OutageError, UnusableError
from kinoloom.data.formats.shards import index as indexing
from kinoloom.data.formats.shards.listing import is_shards
from kinoloom.data.index.streams import loose_stream, open_stream
from kinoloom.io import storage
from tests.data.formats.shards.tars import outcome, plain_shards, samples, scan, table, video, write


def ids(index):
    return [int(clip.id) for clip in index]


def test_patterns_lists_and_folders(tmp_path):
    folder = plain_shards(tmp_path / "takes [2]", each=1)
    for pattern in ("", "s-{00..02}.tar", "*.tar", "s-0?.tar", "{s-00.tar,s-01.tar,s-02.tar}", "**/s-*.tar"):
        assert is_shards(table(folder / pattern))
        assert ids(scan(folder / pattern, tmp_path)) == [0, 1, 2]
    assert ids(scan(folder / "s-{02,00}.tar", tmp_path)) == [2, 0]
    assert ids(scan(folder, tmp_path, shards=["s-02.tar", str(folder / "s-0[01].tar")])) == [2, 0, 1]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("s-{00..03}.tar", r"s-03\.tar does not exist"),
        ("t-*.tar", "matches no tar"),
        ("s-{00..02.tar", "brace with no partner"),
        ("s-{0..99999999999}.tar", "names more than"),
    ],
)
def test_a_wrong_pattern_is_refused(tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        scan(plain_shards(tmp_path, each=1) / pattern, tmp_path)


def test_a_folder_of_videos_with_a_stray_tar_is_not_shards(tmp_path):
    assert not is_shards(table(tmp_path))
    (plain_shards(tmp_path, 1, 1) / "walk.mp4").write_bytes(video())
    assert not is_shards(table(tmp_path))
    assert not is_shards(table("s3://clips/rows.jsonl"))


def test_an_id_in_several_shards_names_one_clip(tmp_path):
    for name in ("a/0.tar", "b/0.tar"):
        write(tmp_path / name, samples([0, 1] if name < "b" else [0, 2]))
    assert [clip.id for clip in scan(tmp_path, tmp_path)] == ["0", "1", "b/0.tar/0", "2"]


def test_only_new_and_changed_shards_are_read(tmp_path, monkeypatch):
    folder, log, write_part = plain_shards(tmp_path / "data", each=1), tmp_path / "log", indexing._write_part

    def read():
        return log.read_text().split()

    def watched(*arguments):
        part = arguments[-1]
        with log.open("a") as file:
            print(part.shard.location[-6:-4], file=file)
        if read() == ["00", "01"]:
            raise OutageError("The store is down.")
        write_part(*arguments)

    monkeypatch.setattr(indexing, "_write_part", watched)
    monkeypatch.setattr("kinoloom.data.index.scanner.isolation.cores", lambda: 1)
    with pytest.raises(OutageError):
        scan(folder, tmp_path)
    written = scan(folder, tmp_path).path.stat().st_mtime_ns
    assert scan(folder, tmp_path).path.stat().st_mtime_ns == written
    assert read() == ["00", "01", "01", "02"]

    write(folder / "s-01.tar", samples([7, 8]))
    write(folder / "s-03.tar", samples([9]))
    assert ids(scan(folder, tmp_path)) == [0, 7, 8, 2, 9]
    assert read()[4:] == ["01", "03"]

    for path in (tmp_path / ".kinoloom").rglob("*.arrow"):
        os.truncate(path, 100)
    assert ids(scan(folder, tmp_path)) == [0, 7, 8, 2, 9]


def test_a_local_shard_that_changes_or_goes(tmp_path):
    path = write(tmp_path / "data/a.tar", samples([0]))
    stream = scan(path, tmp_path)[0].target
    os.utime(path, (1, 1))
    assert open_stream(stream) == video(0)
    for change, kind in [
        (lambda: write(path, samples([1])), "changed"),
        (lambda: os.truncate(path, 600), "changed"),
        (path.unlink, "missing"),
    ]:
        change()
        with pytest.raises(UnusableError, match=r"a\.tar") as caught:
            open_stream(stream)
        assert caught.value.kind == kind
    shutil.rmtree(path.parent)
    with pytest.raises(OutageError):
        open_stream(stream)


def test_a_remote_shard_that_changes_or_goes(tmp_path, site):
    path = write(tmp_path / "a.tar", samples([0]))
    stream = scan(f"{site.url}/a.tar", tmp_path)[0].target
    write(path, samples([1]))
    with pytest.raises(UnusableError, match="has changed"):
        open_stream(stream)
    assert outcome(index := scan(f"{site.url}/a.tar", tmp_path)) == [("1", "clip 1")]
    assert index[0].target.digest != stream.digest
    path.unlink()
    with pytest.raises(storage.MissingError, match=r"a\.tar"):
        open_stream(stream)


def test_secrets_stay_out_of_the_index_and_reach_an_unforked_worker(tmp_path, site):
    write(tmp_path / "s-0.tar", [*samples([0]), ("1.txt", "no video")])
    site.fault = lambda request: None if request.path.endswith("?token=hunter2") else 403
    index = scan(f"{site.url}/s-{{0..0}}.tar?token=hunter2", tmp_path)
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*.arrow"))
    sent = pickle.dumps(index)
    storage.access.table.clear()
    assert open_stream(pickle.loads(sent)[0].target) == video(0)


def test_a_file_named_by_url(tmp_path, site):
    (tmp_path / "walk.mp4").write_bytes(video())
    stream = loose_stream(f"{site.url}/walk.mp4", "source")
    assert (stream.frames, stream.width, open_stream(stream)) == (9, 144, video())
    with pytest.raises(InputError, match=r"run\.mp4\?\*\*\* does not exist"):
        loose_stream(f"{site.url}/run.mp4?token=1", "source")
