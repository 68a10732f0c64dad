import subprocess
import sys
from fractions import Fraction

import pytest

from kinoloom.data.formats.cosmos import members
from kinoloom.data.formats.cosmos.keys import keys_of
from kinoloom.data.index.clip import Caption, Stream
from kinoloom.data.settings import DataSettings
from tests.data.formats.cosmos.sets import as_bytes, faults, metas, scanned, video, write


def settings(**keys):
    return DataSettings.parse({"source": "set", "tasks": {"control": 1}} | keys)


def clip_of(fields, **keys):
    streams = {field: Stream(field) for field in fields}
    return members.to_clip("a", streams, lambda stream: as_bytes(fields[stream.location]), settings(**keys))


def roles(clip):
    return [(stream.location, stream.role, stream.name) for stream in clip.streams]


def test_a_plain_sample_has_its_caption_and_conditions():
    clip = clip_of({"source.mp4": b"", "txt": "\ufeffa cat\n", "mp4": b"", "depth.mp4": b"", "cls": b"3"})
    assert clip.captions == (Caption("a cat"),)
    assert roles(clip) == [("mp4", "target", ""), ("source.mp4", "source", ""), ("depth.mp4", "control", "depth")]
    assert clip_of({"jpg": b"", "json": {"prompt": "a dog"}}).captions == (Caption("a dog"),)


def test_stored_controls_objects_and_embeddings_are_read_only_when_asked_for():
    asked = settings(controls=["depth", "hdmap", "inpaint", "edge"], embeddings="umt5_xxl")
    expected = ["video", "metas", "depth_pervideo_video_depth_anything", "hdmap_bbox", "segmentation_sam2", "umt5_xxl"]
    assert keys_of(asked).usual == expected
    assert all(keys_of(asked).wanted(key) for key in expected)
    assert not any(keys_of(asked).wanted(key) for key in ("t5_xxl.pkl", "segmentation_sam2_color_video_v2"))
    assert keys_of(settings()).usual == ["video", "metas"]
    assert members.identity(asked) != members.identity(settings()) == members.identity(settings(frames=[9]))


@pytest.mark.parametrize(
    ("caption_type", "listed", "key"),
    [
        ("t2w_qwen2p5_7b", "t2w_windows", "qwen2p5_7b_caption"),
        ("i2w_qwen2p5_7b_later_frames", "i2w_windows_later_frames", "qwen2p5_7b_caption"),
        ("vila_caption", "windows", "vila_caption"),
    ],
)
def test_each_caption_type_reads_its_own_windows(caption_type, listed, key):
    window = {"start_frame": 3, "end_frame": 9, key: "L", f"{key}_short": "S", f"{key}_user": "U"}
    clip = clip_of({"video.mp4": b"", "metas.json": {listed: [window]}}, caption_type=caption_type)
    expected = [("L", 7, "long"), ("S", 1, "short"), ("U", 90, "user")]
    assert clip.captions == tuple(Caption(*each, "", 3, 9) for each in expected)


@pytest.mark.parametrize(("broken", "text"), [(False, "V"), (True, "K")])
def test_an_image_falls_back_to_its_second_captioner(broken, text):
    document = {"captions": {"vfc": "V", "kosmos_2": "K"}, "had_parse_issue": broken}
    clip = clip_of({"images.jpg": b"", "captions_ai_v3p1.json": document}, caption_type="ai_v3p1")
    assert [caption.text for caption in clip.captions] == [text]


EMPTY = {"t2w_windows": [{"start_frame": 0, "end_frame": 9, "qwen2p5_7b_caption": ""}]}


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"video.mp4": b""}, "missing member"),
        ({"metas.json": metas((0, 9))}, "missing member"),
        ({"txt": "alone"}, "missing member"),
        ({"video.mp4": b"", "metas.json": b"{"}, "unreadable captions"),
        ({"video.mp4": b"", "metas.json": [1]}, "unreadable captions"),
        ({"video.mp4": b"", "metas.json": {"windows": []}}, "no caption windows"),
        ({"video.mp4": b"", "metas.json": metas((9, 9))}, "bad caption window"),
        ({"video.mp4": b"", "metas.json": metas((0, "9"))}, "bad caption window"),
        ({"video.mp4": b"", "metas.json": EMPTY}, "empty caption"),
        ({"video.mp4": b"", "metas.json": metas((0, 9)), "keys_to_skip.txt": b"1"}, "marked to skip"),
        ({"mp4": b"", "txt": b"\xff\xfe\x00"}, "unknown encoding"),
        ({"mp4": b"", "json": {"kinoloom": 2}}, "unreadable captions"),
    ],
)
def test_a_bad_sample_is_rejected_by_name(fields, fault):
    clip = clip_of(fields)
    assert clip.fault == fault and " a" in f" {clip.reason}" and ";" in clip.reason


def test_a_packed_record_gives_back_its_clip():
    streams = {"mp4": {"role": "target"}, "1.png": {"role": "key_frame", "name": "", "view": "", "at_seconds": 1.5}}
    captions = [vars(Caption("a cat", 2.0, "short", "", 0, 9))]
    record = {"kinoloom": 1, "id": "x/y.mp4", "captions": captions, "start": "1/3", "end": None, "streams": streams}
    clip = clip_of({"json": record, "mp4": b"", "1.png": b""})
    assert (clip.id, clip.start, clip.end, vars(clip.captions[0])) == ("x/y.mp4", Fraction(1, 3), None, captions[0])
    assert clip.streams == (Stream("mp4"), Stream("1.png", "key_frame", at_seconds=1.5))


def test_a_single_view_folder_finds_captions_and_controls_beside_its_videos(tmp_path):
    files = {f"videos/{name}.mp4": video() for name in "abcde"} | {f"depth/{name}.mp4": video() for name in "abce"}
    files |= {"captions/a.json": {"text": "json"}, "captions/a.txt": "unused", "metas/b.txt": "text"}
    folder = write(tmp_path / "set", files | {"captions/e.json": b"]"})
    source = scanned(folder, tmp_path, tasks={"control": 1}, controls=["depth"])
    assert [clip.captions[0].text for clip in source.index if clip.captions] == ["json", "text", "a video", "a video"]
    assert list(faults(source).values()) == [None, None, None, "no depth", "unreadable captions"]


def test_checking_a_recipe_loads_nothing_heavy():
    script = "import sys, kinoloom.data.settings; print({'cv2', 'pyarrow', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
