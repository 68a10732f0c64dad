import json
from collections import Counter
from pathlib import Path

import pytest
import tomli_w

from kinoloom.core.errors import InputError
from kinoloom.data.decode import decode
from kinoloom.data.formats.registry import is_config
from kinoloom.data.plan.draws import Draws, DrawSettings
from tests.data.formats.cosmos.sets import drawn
from tests.data.formats.files import entries, image, jsonl, outcomes, video, write
from tests.io.media.clips import numbered_clip, numbers

VECTORS = json.loads((Path(__file__).parents[2] / "vectors/musubi.json").read_text())


def config(root, *datasets, name="dataset.toml", **general):
    tables = {"general": general, "datasets": list(datasets)}
    return write(root / name, tomli_w.dumps(tables) if name.endswith("toml") else json.dumps(tables))


def test_a_config_gives_the_windows_that_musubi_recorded(root, corpus):
    cases = [case for case in VECTORS["frame_extraction"] if 1 < case["frame_count"] <= 140]
    assert {case["mode"] for case in cases} == {"head", "chunk", "slide", "uniform", "full"}
    datasets = []
    for number, case in enumerate(cases):
        video(root / f"{number}/a.mp4", "x", frames=case["frame_count"])
        keys = {key: case[key] for key in ("target_frames", "frame_stride", "frame_sample", "max_frames")}
        datasets.append({"video_directory": str(number), "frame_extraction": case["mode"], **keys})
    for case, source in zip(cases, corpus(config(root, *datasets)).sources, strict=True):
        [entry] = entries(source).values()
        assert {(w["start"], w["frames"]) for w in entry.get("windows", ())} == set(map(tuple, case["clips"])), case


@pytest.mark.parametrize("name", ["dataset.toml", "dataset.json"])
def test_each_data_set_keeps_its_own_sizes_lengths_and_repeats(root, corpus, name):
    video(root / "videos/a.mp4", "moving")
    image(root / "stills/a.png")
    write(root / "stills/a.caption", "still")
    videos = {"video_directory": "videos", "target_frames": [12], "enable_bucket": True, "bucket_no_upscale": True}
    stills = {"image_directory": ".\\stills\\", "caption_extension": ".caption", "resolution": 50, "num_repeats": 3}
    found = corpus(config(root, videos, stills, name=name, resolution=[960, 544], caption_extension=".txt"))
    draws = Draws(found, DrawSettings(caption_dropout=0), 0)
    examples = (draws.at(step, 0).example for step in range(1, 41))
    assert Counter((e.clip, *e.spec.captions, e.spec.size, e.spec.frames) for e in examples) == {
        ("videos/a.mp4", "moving", (144, 64), 9): 10,
        ("stills/a.png", "still", (48, 48), 1): 30,
    }


def test_keys_that_the_recipe_sets_win_even_at_their_defaults(root, scan):
    video(root / "v/a.mp4", "x")
    path = config(root, {"video_directory": "v", "target_frames": [9], "num_repeats": 4, "frame_extraction": "head"})
    settings = scan(path, windows="chunk", frames=[5]).settings
    assert (settings.windows, settings.frames, settings.repeats, settings.resolution) == ("chunk", (5,), 4, (960, 544))


def test_paths_resolve_from_the_working_directory_and_then_from_around_the_config(root, scan, monkeypatch):
    video(root / "v/a.mp4", "above the config")
    video(root.parent / "work/v/a.mp4", "working directory")
    path = config(root / "configs", {"video_directory": "v"})
    assert outcomes(scan(path)) == {"a.mp4": "above the config"}
    monkeypatch.chdir(root.parent / "work")
    assert outcomes(scan(path)) == {"a.mp4": "working directory"}


def controls(source):
    return {clip.id: [Path(each.location).name for each in clip.having("control")] for clip in source.index}


def test_controls_are_found_by_musubis_rules(root, corpus):
    for name in ("v/a.mp4", "v/b.mp4", "v/c.mp4", "v/d.mp4"):
        video(root / name, "x", frames=5)
    for name in ("vc/a.mp4", "vc/a.mov", "vc/b.mov", "vc/c.mov"):
        video(root / name, frames=5)
    for name in (*(f"vc/b/{n}.png" for n in range(5)), "i/a.png", "i/a_1.png"):
        image(root / name, "x")
    for name in ("a_10.png", "a_2.png", "a.jpg", "a_1.png", "a_1_0.png"):
        image(root / "ic" / name)
    sets = {"video_directory": "v", "control_directory": "vc"}, {"image_directory": "i", "control_directory": "ic"}
    videos, images = corpus(config(root, *sets), tasks={"control": 1}).sources
    assert list(controls(videos).values())[:3] == [["a.mp4"], ["b"], ["c.mov"]]
    assert list(outcomes(videos).values()) == ["x", "x", "x", ["unusable control"]]
    assert controls(images) == {"i/a.png": ["a.jpg", "a_2.png", "a_10.png"], "i/a_1.png": ["a_1.png", "a_1_0.png"]}


def test_a_short_control_is_extended_with_its_last_frame(root, scan):
    video(root / "v/a.mp4", "x", frames=9)
    numbered_clip(write(root / "vc/a.mp4", ""), 6, fps=24)
    path = config(root, {"video_directory": "v", "control_directory": "vc", "target_frames": [9]})
    [control] = drawn(scan(path, tasks={"control": 1}, resolution=[144, 64], buckets=False))[0].spec.conditions
    assert numbers(decode(control.slices)[0]) == [0, 1, 2, 3, 4, 5, 5, 5, 5]
    strict = scan(path, tasks={"control": 1}, control={"hold_last_frame": False})
    assert outcomes(strict) == {"a.mp4": ["short control"]}


def test_jsonl_sets_take_folders_of_frames_and_numbered_controls(root, corpus):
    for number in range(5):
        image(root / f"frames/{number}.png", number=number)
    jsonl(root / "lists/v.jsonl", {"video_path": "frames", "caption": "x"})
    row = {"image_path_0": "frames/0.png", "control_path_0010": "frames/2.png", "control_path_2": "frames/1.png"}
    jsonl(root / "lists/i.jsonl", row | {"caption": "y"})
    sets = {"video_jsonl_file": "lists/v.jsonl", "target_frames": [5]}, {"image_jsonl_file": "lists/i.jsonl"}
    videos, images = corpus(config(root, *sets)).sources
    assert entries(videos)["frames"]["frames"] == 5
    assert controls(images) == {"frames/0.png": ["1.png", "2.png"]}


def test_files_of_the_other_kind_are_accounted_for_once(root, corpus):
    video(root / "both/a.mp4", "video")
    image(root / "both/b.png", "image")
    [alone] = corpus(config(root, {"video_directory": "both"})).sources
    assert outcomes(alone) == {"a.mp4": "video", "b.png": ["image in the wrong data set"]}
    both = corpus(config(root, {"video_directory": "both"}, {"image_directory": "both"})).sources
    assert list(map(outcomes, both)) == [{"a.mp4": "video"}, {"b.png": "image"}]


def test_what_differs_from_musubi_is_said(root, scan, capsys):
    video(root / "v/a.mp4", "x", frames=30, fps=30)
    path = config(root, {"video_directory": "v", "frame_extraction": "full", "fp_latent_window_size": 9}, batch_size=2)
    assert entries(scan(path))["a.mp4"]["windows"][0]["frames"] == 21
    notes = capsys.readouterr().err
    assert all(part in notes for part in ("fp_latent_window_size", "batch_size = 2", 'fps = "source"'))
    assert entries(scan(path, fps="source"))["a.mp4"]["windows"][0]["frames"] == 29
    assert "resampled" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("video_directory = '.'\nnum_repeat = 2", "num_repeat is not a known key; did you mean num_repeats"),
        ("video_directory = '.'\nframe_extraction = 'all'", "frame_extraction is 'all'"),
        ("video_directory = 'nowhere'", "'nowhere', which is not found"),
        ('video_directory = "C:\\Users\\me"', "backslash"),
        ("resolution = 512", "names no files"),
    ],
)
def test_a_mistake_in_a_config_is_named(root, scan, text, cause):
    with pytest.raises(InputError, match=cause):
        scan(write(root / "dataset.toml", f"[[datasets]]\n{text}"))


def test_a_config_is_told_from_a_recipe_and_a_manifest(root):
    assert is_config(str(write(root / "a.TOML", "[[datasets]]\n".encode("utf-16"))))
    assert not is_config(str(write(root / "b.toml", "[[data]]\nsource = 'datasets'")))
    assert not is_config(str(write(root / "c.json", '[{"video": "a.mp4", "datasets": "mine"}]')))
    assert not is_config(str(root / "missing.toml"))
