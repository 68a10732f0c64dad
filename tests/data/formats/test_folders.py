import os
import unicodedata

import pytest

from kinoloom.core.errors import InputError
from kinoloom.data.corpus.accounts import orphan_captions, summary
from kinoloom.data.decode import decode
from kinoloom.data.plan.draws import Draws, DrawSettings
from tests.data.formats.files import entries, image, jsonl, outcomes, video, video_bytes, write
from tests.io.media.clips import numbers


def test_names_of_any_form_find_their_captions(root, scan):
    video(root / "a b.v2.MP4", "spaces and dots")
    video(root / "深い/歩く.mp4", "script")
    video(root / "same.mp4", "shared")
    image(root / "same.png")
    video(root / "same.mov")
    write(root / "same.mov.txt", "its own")
    video(root / "Loud.mp4")
    write(root / "loud.TXT", "any case")
    video(root / unicodedata.normalize("NFD", "é.mp4"))
    write(root / "é.txt", "either accent")
    assert outcomes(scan(root)) == {
        "a b.v2.MP4": "spaces and dots",
        "深い/歩く.mp4": "script",
        "same.mp4": "shared",
        "same.png": "shared",
        "same.mov": "its own",
        "Loud.mp4": "any case",
        "e\u0301.mp4": "either accent",
    }


def test_a_name_that_is_not_unicode_is_trained_on(root, corpus):
    try:
        video(root / os.fsdecode(b"caf\xe9.mp4"), "old name")
    except OSError:
        pytest.skip("this file system takes only Unicode names")
    write(root / os.fsdecode(b"vid\xe9.mp4"), b"")
    found = corpus(root, windows="head", resolution=[144, 64])
    assert outcomes(found.sources[0]) == {"caf\\udce9.mp4": "old name", "vid\\udce9.mp4": ["empty"]}
    assert numbers(decode(Draws(found, DrawSettings(), 0).at(1, 0).example.targets)[0]) == [0, 1, 2, 3, 4]


def test_litter_is_passed_over_and_all_that_looks_like_media_is_listed(root, scan):
    video(root / "good.mp4", "good")
    for name in ("._good.mp4", "._good.txt", ".DS_Store", "Thumbs.db", "__MACOSX/x.mp4", ".git/x.png", "@eaDir/x.jpg"):
        write(root / name, b"\0\5\26\7")
    write(root / "run/recipe.toml", "")
    video(root / "run/checkpoints/sample.mp4")
    for name in (".trashed.mp4", "coming.mp4.part", "song.mp3", "photo.CR2", "list.m3u8"):
        video(root / name)
    write(root / "empty.mp4", b"")
    video(root / "bare.mp4")
    (root / "dangling.mp4").symlink_to("gone.mp4")
    os.mkfifo(root / "pipe.mp4")
    source = scan(root)
    assert outcomes(source) == {
        "good.mp4": "good",
        ".trashed.mp4": ["hidden"],
        "coming.mp4.part": ["truncated"],
        "song.mp3": ["no video stream"],
        "photo.CR2": ["unknown format"],
        "list.m3u8": ["playlist"],
        "empty.mp4": ["empty"],
        "bare.mp4": ["no caption"],
        "dangling.mp4": ["missing"],
        "pipe.mp4": ["not a file"],
    }
    assert orphan_captions(source) == []


def test_a_bad_file_or_caption_costs_only_its_own_clip(root, scan):
    write(root / "a.mp4", video_bytes()[:900])
    write(root / "a.txt", "of a")
    video(root / "b.mp4", "x" * 70_000)
    video(root / "c.mp4", b"in no code page: \x81 \x8d \x90")
    video(root / "d.mp4")
    os.mkfifo(root / "d.txt")
    video(root / "e.mp4", "the café’s dog\r\n".encode("cp1252"))
    found = entries(scan(root))
    assert [each["status"] for each in found.values()] == ["rejected"] * 4 + ["used"]
    assert "65,536 bytes" in found["b.mp4"]["reason"]
    assert "save it as UTF-8" in found["c.mp4"]["reason"]
    assert found["e.mp4"]["caption"] == "the café’s dog"


def test_linked_folders_are_followed_once_and_loops_are_not(root, scan):
    video(root / "real/a.mp4", "a")
    video(root.parent / "elsewhere/b.mp4", "b")
    video(root.parent / "neighbour/c.mp4", "c")
    links = {"alias": "real", "out": "../elsewhere", "real/back": "..", "up": "..", "self": "self", "out/in": root}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert outcomes(scan(root)) == {"real/a.mp4": "a", "out/b.mp4": "b"}


def test_folders_that_cannot_be_listed_or_lie_too_deep_are_reported(root, scan, monkeypatch):
    video(root / "locked/a.mp4", "a")
    video(root / ("d/" * 32) / "b.mp4", "b")
    video(root / ("d/" * 33) / "c.mp4", "c")
    scandir = os.scandir

    def guarded(path):  # permissions alone would not stop root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    assert outcomes(scan(root)) == {"d/" * 32 + "b.mp4": "b", "d/" * 33: ["too deep"], "locked/": ["unreadable folder"]}
    with pytest.raises(InputError, match="Permission denied"):
        scan(root / "locked")


def test_duplicates_and_captions_with_no_clip_are_reported(root, scan):
    video(root / "a.mp4", "one")
    video(root / "b.mp4", "two", frames=13)
    video(root / "c.mp4", "three")
    write(root / "lost.txt", "four")
    source = scan(root)
    assert {name: each["duplicate_of"] for name, each in entries(source).items()} == {
        "a.mp4": None,
        "b.mp4": None,
        "c.mp4": "a.mp4",
    }
    assert orphan_captions(source) == [str(root / "lost.txt")]
    assert "c.mp4 repeats a.mp4" in summary(source)
    assert "Captions with no clip: lost.txt" in summary(source)
    assert "rejected" not in summary(source)


def test_hugging_face_metadata_gives_the_captions(root, scan):
    for name in ("train/a.mp4", "train/more/b.mp4", "train/unlisted.mp4", "test/a.mp4"):
        video(root / name)
    rows = [{"file_name": name, "text": f"of {name}"} for name in ("a.mp4", "gone.mp4", "more/b.mp4")]
    jsonl(root / "train/metadata.jsonl", *rows)
    write(root / "test/metadata.csv", "file_name,prompt\na.mp4,tested\n")
    assert outcomes(scan(root)) == {
        "test/a.mp4": "tested",
        "train/a.mp4": "of a.mp4",
        "train/gone.mp4": ["missing"],
        "train/more/b.mp4": "of more/b.mp4",
        "train/unlisted.mp4": ["not in the metadata"],
    }


def test_an_unrelated_metadata_table_gives_way_to_text_captions(root, scan, capsys):
    video(root / "a.mp4")
    write(root / "metadata.csv", "camera,lens\nA,50\n")
    with pytest.raises(InputError, match=r"metadata\.csv has no header"):
        scan(root)
    write(root / "a.txt", "a")
    assert outcomes(scan(root)) == {"a.mp4": "a"}
    assert "used instead" in capsys.readouterr().err


def test_one_file_is_a_source(root, scan):
    video(root / "other.mp4", "other")
    assert outcomes(scan(video(root / "a.mp4", "a"))) == {"a.mp4": "a"}


def test_a_source_that_is_missing_or_of_no_known_kind_is_refused(root, scan):
    with pytest.raises(InputError, match="nowhere does not exist"):
        scan(root / "nowhere")
    with pytest.raises(InputError, match="no known kind"):
        scan(write(root / "clips.xlsx", "PK"))
