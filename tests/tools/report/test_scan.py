import json
import re

import numpy as np
import pytest

from kinoloom import read_video
from kinoloom.app.cli import main
from kinoloom.app.commands.scan import scan
from kinoloom.core.errors import InputError
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.io.media import probe, write_image
from tests.support import frames_of, write_clip, write_clips, write_recipe
from tests.tools.report.folders import MARKUP, ODD_NAME


def previews(source, folder, **options):
    scan(source, previews=folder, **options)
    return json.loads((folder / "previews.json").read_text())


def distance(first, second):
    return np.abs(first.astype(int) - second).mean()


def test_the_summary_is_the_text_and_the_clips_are_the_json(recipe, capsys):
    main(["scan", str(recipe)])
    assert "4 clips used, 2 rejected" in capsys.readouterr().out.splitlines()[0]
    main(["scan", str(recipe), "--json", "--show", "--count", "1"])
    assert [clip["status"] for clip in json.loads(capsys.readouterr().out)["clips"]] == ["used"] * 4 + ["rejected"] * 2
    assert list(scan(recipe, full=False)) == ["summary"]


def test_a_preview_is_the_window_that_training_cuts(tmp_path):
    write_clip(tmp_path / "clips/wide.mp4", 3, "a square", frames=20, size=(64, 32))
    data = {"buckets": False, "frames": [5], "fps": 12, "windows": "head", "trigger": "ohwx"}
    (entry,) = previews(write_recipe(tmp_path, "clips", data=data), tmp_path / "out")
    assert (entry["window"], entry["views"][0]["caption"]) == (
        "32×32, 5 frames at 12 fps from 0.00 s",
        "ohwx, a square",
    )
    drawn, seen = frames_of(3, 20, (64, 32)), read_video(tmp_path / "out/0000.mp4")
    assert probe(tmp_path / "out/0000.mp4").fps == 12
    assert distance(seen, drawn[:10:2, :, 16:48]) < 3 < distance(seen, drawn[:10:2, :, :32])
    assert distance(seen, drawn[:10:2, :, 16:48]) < distance(seen, drawn[:5, :, 16:48])


def test_conditions_controls_and_masks_are_beside_their_clip(recipe, tmp_path):
    found = {(each["clip"], each["task"]): each["views"][0] for each in previews(recipe, tmp_path)}
    assert len(found) == 8
    assert [each["name"] for each in found["1.mp4", "i2v"]["inputs"]] == ["first_frame"]
    view = found[f"{ODD_NAME}.mp4", "control"]
    files = {each["name"]: tmp_path / each["file"] for each in view["inputs"]}
    assert (view["caption"], list(files)) == (MARKUP, ["depth", "edge", "loss mask"])
    assert distance(read_video(files["depth"]), frames_of(100)) < 5


def test_each_view_of_a_rig_has_a_file_inside_the_folder(tmp_path):
    for number, camera in enumerate(["top", "side view"]):
        write_clip(tmp_path / f"rig/videos/{camera}/a.mp4", number)
    (tmp_path / "rig/captions/top").mkdir(parents=True)
    (tmp_path / "rig/captions/top/a.json").write_text('{"caption": "two views"}')
    rig = [{"name": "top", "id": 0}, {"name": "side view", "id": 1}]
    (entry,) = previews(write_recipe(tmp_path, "rig", data={"rig": rig}), tmp_path / "out")
    assert [view["file"] for view in entry["views"]] == ["0000-top.mp4", "0000-side-view.mp4"]
    assert distance(read_video(tmp_path / "out/0000-side-view.mp4"), frames_of(1)) < 5


def test_a_rare_bucket_is_previewed_before_a_common_one_repeats(tmp_path):
    write_clip(write_clips(tmp_path / "clips", 8) / "tall.mp4", 9, "tall", size=(16, 64))
    assert previews(write_recipe(tmp_path, "clips"), tmp_path / "out", count=2)[1]["clip"] == "tall.mp4"


def test_a_source_with_no_recipe_is_shown_as_stored(recipe, tmp_path):
    found = {each["clip"]: each for each in previews(recipe.parent / "clips/rows.jsonl", tmp_path)}
    (view,) = found["1.mp4"]["views"]
    assert read_video(tmp_path / view["file"]).shape == (9, 16, 64, 3)
    assert {each["name"] for each in view["inputs"]} == {"source", "reference", "depth"}


def test_width_count_and_stills_replace_the_earlier_previews_only(tmp_path):
    clips, out = write_clips(tmp_path / "clips", 3), tmp_path / "out"
    previews(clips, out, width=64)
    assert read_video(out / "0002.mp4").shape == (9, 64, 64, 3)
    (out / "notes.txt").touch()
    previews(clips, out, width=16, count=1, stills=True)
    assert sorted(file.name for file in out.iterdir()) == ["0000.png", "notes.txt", "previews.json"]
    assert read_video(out / "0000.png").shape == (1, 16, 4 * 16, 3)


def test_a_clip_that_fails_to_decode_costs_only_its_own_preview(tmp_path, monkeypatch):
    from kinoloom.app.commands import scan as module

    clips, choose = write_clips(tmp_path / "clips", 2), module.choose
    monkeypatch.setattr(module, "choose", lambda *args, **kwargs: (clips / "0.mp4").unlink() or choose(*args, **kwargs))
    lost, kept = previews(clips, tmp_path / "out", report=tmp_path / "scan.html")
    assert "0.mp4" in lost["fault"]
    assert kept["views"][0]["file"] == "0001.mp4"


def test_the_terminal_shows_the_pixels_and_spells_out_control_characters(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLORTERM", "truecolor")
    write_image(tmp_path / "a.png", np.tile(np.array([[[250, 0, 0]], [[0, 0, 250]]], np.uint8), (8, 16, 1)))
    (tmp_path / "a.txt").write_text("red \x1b[2J blue")
    scan(tmp_path, show=True, width=16)
    shown = capsys.readouterr().err
    assert "red \\x1b[2J blue" in shown
    assert re.findall(r"\[([\d;]+)m▀", shown) == ["38;2;250;0;0;48;2;0;0;250"] * 16 * 8


def test_only_the_first_rank_writes(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("kinoloom.core.workers.Ranks.rank", 1)
    monkeypatch.setattr("kinoloom.app.commands.scan.open_corpus", lambda *_, **__: Corpus([]))
    scan(recipe, report=tmp_path / "scan.html", previews=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"previews": "clips"}, "holds other things"),
        ({"previews": "clips/new"}, "would be trained on"),
        ({"report": "clips/0.mp4"}, "is not a page"),
        ({"width": 0}, "--width is 0"),
        ({"count": -1}, "--count is -1"),
        ({"stills": True}, "add --previews"),
    ],
)
def test_bad_options_are_refused_and_the_clips_are_untouched(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    before = {file: file.read_bytes() for file in write_clips(tmp_path / "clips", 1).iterdir()}
    with pytest.raises(InputError, match=message):
        scan("clips", **options)
    assert {file: file.read_bytes() for file in (tmp_path / "clips").iterdir()} == before
