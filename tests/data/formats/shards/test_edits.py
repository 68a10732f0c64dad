"""Shards that are changed after they were packed, scanned or trained on."""

import tarfile
from pathlib import Path

import pytest

import kinoloom
from kinoloom.data.formats.shards.index import index_shards
from kinoloom.data.index.rewrites import rewritten
from kinoloom.data.index.scanner import Scanner
from tests.data.formats.shards.tars import outcome, scan, table, video, write
from tests.support import write_recipe

LENGTH = 20_000


def padded(content):
    assert len(content) < LENGTH
    return content.ljust(LENGTH, b"\0")


@pytest.fixture
def packed(tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.mp4").write_bytes(padded(video()))
    (tmp_path / "clips/a.txt").write_text("a red car")
    return Path(kinoloom.pack(tmp_path / "clips", tmp_path / "out"))


def members(path):
    with tarfile.open(path) as tar:
        return [(each, tar.extractfile(each).read()) for each in tar]


def overwrite(path, suffix, old, new):
    """Change a member where it lies, which leaves the tar's size, headers and index as they were."""
    [(header, content)] = [each for each in members(path) if each[0].name.endswith(suffix)]
    assert old in content
    with path.open("r+b") as file:
        file.seek(header.offset_data)
        file.write(content.replace(old, new))


@pytest.mark.parametrize("edited", [[".json"], [".txt"], [".json", ".txt"]], ids="+".join)
def test_an_edited_caption_is_seen(packed, tmp_path, site, edited):
    url = f"{site.url}/out/{packed.name}"
    assert outcome(scan(url, tmp_path)) == [("a.mp4", "a red car")]
    for suffix in edited:
        overwrite(packed, suffix, b"red", b"tan")
    right = [("a.mp4", "a tan car")]
    assert outcome(scan(packed, tmp_path)) == right
    assert outcome(index_shards(table(url), Scanner(tmp_path / "new", deep=True))) == right
    assert outcome(scan(url, tmp_path)) == right


def test_a_caption_of_another_length_is_seen(packed, tmp_path):
    longer = "\ufeffein Café\r\n".encode()
    write(packed, [(each.name, longer if each.name.endswith(".txt") else data) for each, data in members(packed)])
    assert outcome(scan(packed, tmp_path)) == [("a.mp4", "ein Café")]


def test_captions_that_disagree_are_listed(packed, tmp_path):
    overwrite(packed, ".json", b"red", b"tan")
    overwrite(packed, ".txt", b"red", b"big")
    clip, unused = scan(packed, tmp_path)
    assert (clip.captions[0].text, unused.fault) == ("a tan car", "unused caption")


def test_a_replaced_video_is_measured_again(packed, tmp_path):
    overwrite(packed, ".mp4", padded(video()), padded(video(width=128)))
    assert scan(packed, tmp_path)[0].target.width == 128


def test_a_rewritten_member_is_told_from_a_moved_one(tmp_path, site):
    def indexes(name, first):
        path = write(tmp_path / name, [("a.mp4", padded(video())), ("b.mp4", padded(video(first)))])
        return [scan(source, tmp_path / str(first)) for source in (path, f"{site.url}/{name}")]

    before, moved, after = indexes("s.tar", 10), indexes("moved.tar", 10), indexes("s.tar", 20)
    for then in before:
        assert [rewritten(then, now) for now in moved + after] == [[], [], ["b"], ["b"]]


def test_an_unread_member_counts_as_rewritten_if_its_shard_was(packed, tmp_path, site):
    """As in an index of the first release, which has no checksums."""
    url = f"{site.url}/out/{packed.name}"
    then = scan(url, tmp_path)
    streams = [[{key: x for key, x in each.items() if key != "checksum"} for each in then.table["streams"][0].as_py()]]
    then.table = then.table.drop("streams").append_column("streams", [streams])
    assert rewritten(then, scan(packed, tmp_path)) == []
    overwrite(packed, ".mp4", padded(video()), padded(video(10)))
    assert rewritten(then, scan(url, tmp_path)) == ["a.mp4"]


def test_a_run_does_not_resume_over_a_rewritten_shard(tmp_path):
    def shard(first):
        return write(tmp_path / "s.tar", [("a.mp4", padded(video())), ("b.mp4", padded(video(first)))])

    train = {"steps": 1, "batch": 1, "optimizer": "adamw", "check_memory": False}
    model = {"family": "nano", "blocks": 1, "heads": 1}
    recipe = write_recipe(
        tmp_path, shard(10), data={"frames": [5], "fps": 16, "default_caption": "a clip"}, model=model, train=train
    )
    kinoloom.train(recipe)
    shard(20)
    with pytest.raises(kinoloom.InputError, match=r"data\[0\] clips rewritten in their shard: b\n"):
        kinoloom.train(recipe, "train.steps=2")
    kinoloom.train(recipe, "train.steps=2", "train.exclude=[{clip='b', from_step=2}]")
