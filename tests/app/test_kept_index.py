"""A run's draws when its clips are excluded or renamed, or are read better than the first release read them."""

import json
import shutil
from pathlib import Path

import pytest

import kinoloom
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.core.workers import Ranks
from kinoloom.data.formats.folder import listing
from kinoloom.data.formats.manifest import rows
from kinoloom.data.formats.manifest.spans import Span
from tests.support import metrics, write_clip, write_clips, write_recipe


def draws(recipe, *overrides):
    settings = load_recipe(recipe, overrides)
    return draws_of(settings, family_of(settings), Ranks())


def examples(recipe, *overrides):
    found = draws(recipe, *overrides)
    return [found.at(step, 0).example for step in range(1, 41)]


def seen(recipe, *overrides):
    """The prompts and pixels of some steps."""
    return [(each.spec.captions, each.targets[0].identity()) for each in examples(recipe, *overrides)]


def test_an_exclusion_can_name_its_source_and_is_told_to_where_it_hits_several(tmp_path):
    for number, name in enumerate(("one/a.mp4", "one/b.mp4", "two/a.mp4", "two/b.mp4")):
        write_clip(tmp_path / name, number, name)
    data = [{"source": str(tmp_path / name), "frames": [9]} for name in ("two", "one")]
    recipe = {"model": {"family": "nano"}, "data": data, "cache": {"path": str(tmp_path / "cache")}}
    recipe |= {"output": str(tmp_path / "run"), "train": {"caption_dropout": 0.0}}
    left = {each.spec.captions[0] for each in examples(recipe, "train.exclude=[{clip='a.mp4',source=1}]")}
    assert left == {"one/b.mp4", "two/a.mp4", "two/b.mp4"}
    [note] = draws(recipe, "train.exclude=[{clip='a.mp4'}]").exclusion_notes()
    assert "leaves a.mp4 out of data[0] and data[1]; to mean one, add `source`" in note


def test_a_clip_that_is_renamed_stays_excluded(tmp_path):
    clips = write_clips(tmp_path / "clips", 3)
    recipe = write_recipe(tmp_path, clips, train={"steps": 1, "exclude": [{"clip": "1.mp4"}]})
    kinoloom.train(recipe)
    before = seen(recipe)
    for ending in ("mp4", "txt"):
        (clips / f"1.{ending}").rename(clips / f"1b.{ending}")
    assert seen(recipe) == before
    assert {clip for [clips] in metrics(kinoloom.train(recipe, "train.steps=4"), "samples") for clip in clips} == {
        "0.mp4",
        "2.mp4",
    }
    [note] = draws(recipe, "output=new").exclusion_notes()
    assert "names 1.mp4, but no clip has that id" in note


def test_a_run_of_the_first_release_leaves_out_the_clips_that_it_did_not_find(tmp_path, capsys):
    project = shutil.copytree(Path(__file__).parents[1] / "stable/format-1", tmp_path / "project")
    for name in ("recipe.toml", "checkpoints/notes"):
        (project / "clips/more" / name).parent.mkdir(exist_ok=True)
        (project / "clips/more" / name).touch()
    write_clip(project / "clips/more/3.mp4", 3, "once skipped")
    unbroken = json.loads((project / "unbroken.json").read_text())
    resumed = metrics(kinoloom.train(project / "recipe.toml"), "step", "task", "samples", "loss")
    assert resumed == [[*drawn, pytest.approx(loss, rel=1e-4)] for *drawn, loss in unbroken]
    assert "keeps the clips and captions that it began with" in capsys.readouterr().err
    assert "more/3.mp4" in {each.clip for each in examples(project / "recipe.toml", "output=new")}
    (project / "clips/0.txt").write_text("edited")
    with pytest.raises(kinoloom.InputError, match=r"changed in content or caption: 0\.mp4"):
        kinoloom.train(project / "recipe.toml", "train.steps=9")


@pytest.mark.parametrize("source", ["clips", pytest.param("rows.jsonl", marks=pytest.mark.slow)])
def test_such_a_run_keeps_its_captions_spans_and_the_clips_that_are_now_rejected(tmp_path, monkeypatch, source):
    folder = tmp_path / "project"
    for number, sidecar in enumerate(['{"caption": "unread"}', "{broken"]):
        write_clip(folder / f"clips/{number}.mp4", number, frames=20).with_suffix(".json").write_text(sidecar)
    listed = [
        {"video": f"clips/{n}.mp4", "caption": "x", "timestamp": t} for n, t in enumerate([[0.2, 0.8], [1, 2, 3]])
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, listed)))
    recipe = write_recipe(folder, source, data={"trigger": "zephyr", "edition": 1}, train={"steps": 1})
    with monkeypatch.context() as first_release:
        first_release.setattr(listing, "SIDECARS", (".txt",))
        first_release.setattr(rows, "spans_in", lambda values: [Span()])
        kinoloom.train(recipe)
        before = seen(recipe)
    recipe = folder.rename(tmp_path / "moved") / recipe.name
    assert seen(recipe) == before != seen(recipe, "output=new")
    assert len(metrics(kinoloom.train(recipe, "train.steps=3"))) == 3
    assert seen(recipe) == before
