"""`pack` writes shards that scan back to the same clips, and that WebDataset reads."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from kinoloom import read_video
from kinoloom.app.commands.common import open_corpus
from kinoloom.app.commands.pack import pack
from kinoloom.core.errors import InputError
from kinoloom.data.formats.shards.writer import ShardWriter
from kinoloom.data.index.streams import open_stream
from tests.data.formats.shards.tars import cosmos_set, outcome, scan, video
from tests.io.media.clips import numbered, numbers


@pytest.fixture
def manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.1.mp4").write_bytes(video(0))
    Path("b.mp4").write_bytes(video(10))
    Path("bad.mp4").write_bytes(b"no")
    Image.fromarray(numbered(5)).save("c.png")
    rows = [
        {"video": "a.1.mp4", "caption": "ein Café", "source_video": "b.mp4", "references": ["c.png", "c.png"]},
        {"video": "bad.mp4", "caption": "broken"},
        {"video": "b.mp4", "caption": "a part", "start": 0.125, "end": 0.5, "controls": {"depth": "a.1.mp4"}},
        {"image": "c.png", "caption": "a still"},
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "rows.jsonl"


def anywhere(clips, **changes):
    nowhere = {"location": "", "offset": 0, "length": None, "stamp": "", **changes}
    usable = (clip for clip in clips if not clip.fault)
    return [replace(clip, streams=tuple(replace(each, **nowhere) for each in clip.streams)) for clip in usable]


def test_shards_scan_back_to_the_same_clips(manifest, tmp_path, capsys):
    wdinfo = cosmos_set(tmp_path / "set", "walks", [["a", "b"], ["c"]])
    for source, dest in ((manifest, "rows"), (str(wdinfo), "cosmos")):
        before = anywhere(open_corpus(source).sources[0].index)
        assert len(before) == 3
        # The spans of one file stay together when they are packed, by a group.
        before = [replace(clip, group=clip.target.digest) if clip.start else clip for clip in before]
        packed = pack(source, dest, shard_clips=2)
        assert anywhere(open_corpus(packed).sources[0].index) == before
        assert anywhere(scan(packed, tmp_path)) == anywhere(before, track=None)  # this scan does not listen
    assert re.search(r"Left out 1: unreadable\. .*\.mp4", capsys.readouterr().err)


def test_webdataset_reads_them(manifest):
    import webdataset

    first, second, third = webdataset.WebDataset(pack(manifest, "out", shard_mb=0.001), shardshuffle=False)
    assert (first["mp4"], first["source.mp4"], first["txt"].decode()) == (video(0), video(10), "ein Café")
    assert json.loads(second["json"])["start"] == "1/8"
    assert third["png"] == Path("c.png").read_bytes()


def test_packing_is_repeatable_and_overwrites_nothing(manifest):
    assert Path(pack(manifest, "one")).read_bytes() == Path(pack(manifest, "two")).read_bytes()
    with pytest.raises(InputError, match="already holds shards"):
        pack(manifest, "one")


def test_a_bucket_that_does_not_exist_is_named_as_such(manifest, s3):
    with pytest.raises(InputError, match=r"The bucket of s3://absent/.* does not exist"):
        pack(manifest, "s3://absent/shards")


def test_an_interrupted_pack_leaves_no_shard(manifest, monkeypatch):
    def save(writer, path, save=ShardWriter.save):
        if path.name.endswith("1.tar"):
            raise KeyboardInterrupt
        save(writer, path)

    monkeypatch.setattr(ShardWriter, "save", save)
    with pytest.raises(KeyboardInterrupt):
        pack(manifest, "out", shard_clips=1)
    assert not list(Path("out").iterdir())


def test_the_index_spares_reading_the_media_until_the_shard_is_truncated(manifest, tmp_path, site):
    Path("b.mp4").write_bytes(video(10) + bytes(300_000))
    path = Path(pack(manifest, "out"))
    assert [clip.target.frames for clip in scan(f"{site.url}/out/{path.name}", tmp_path)] == [9, 9, 1]
    assert site.sent < 140_000 < path.stat().st_size / 4
    os.truncate(path, path.stat().st_size - 1024)
    assert outcome(scan(path, tmp_path))[-1] == (path.name, "truncated shard")


def test_a_folder_of_frames_becomes_a_video(manifest, tmp_path):
    Path("frames").mkdir()
    for number in range(40):
        Image.fromarray(numbered(number)).save(f"frames/{number:02d}.png")
    Path(manifest).write_text(json.dumps({"video": "frames", "caption": "stills"}))
    [clip] = scan(pack(manifest, "out"), tmp_path)
    assert numbers(read_video(open_stream(clip.target))) == list(range(40))
