"""Previews from before the first step to the choice of a checkpoint."""

import json

import numpy as np
import pytest

import kinoloom
from kinoloom.app.recipe import load_recipe
from kinoloom.app.runs.retention import keeping_as_before
from kinoloom.engine.checkpoint.run import Run
from tests.app.runs.conftest import QUICK
from tests.engine.sampling.fixtures import MODEL
from tests.support import metrics, write_clip, write_clips, write_recipe


def pixels(file):
    return np.asarray(kinoloom.read_video(file)).astype(int)


def same(first, second):
    return np.array_equal(pixels(first), pixels(second))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The recipe and run of a LoRA over a trained base, with a trigger. Of its steps 2 and 4, only 4 is kept whole."""
    folder = tmp_path_factory.mktemp("previews")
    clips = write_clips(folder / "clips", 6)
    base = kinoloom.train(write_recipe(folder, clips, name="base", model=MODEL, train=QUICK | {"steps": 4}))
    (folder / "prompts.txt").write_text("# mine\n[trigger] walks\na cat --w 48 --f 5 --d 7 --s 1 --l 2 --n blur\n")
    recipe = write_recipe(
        folder,
        clips,
        data={"trigger": "ohwx", "held_out": 0.4},
        model=MODEL | {"path": str(base)},
        train=QUICK | {"steps": 4, "save_every": 2, "keep": 1, "learning_rate": 0.1},
        lora={"rank": 2, "export": "diffusers"},
        validation={"prompts_file": "prompts.txt", "every": 2},
        eval={"sigmas": [0.5]},
    )
    return recipe, kinoloom.train(recipe)


def test_a_recipe_samples_what_its_first_round_shows_and_writes_no_run(project, tmp_path, capsys):
    recipe, run = project
    files = kinoloom.sample(recipe, f"output={tmp_path / 'run'}", out=tmp_path / "tried")
    assert 'the trigger "ohwx" is not in 1 prompt ("a cat")' in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
    listed = json.loads((run / "samples/step-00000000/samples.json").read_text())
    assert [(each["prompt"], each["seed"]) for each in listed] == [("ohwx walks", 0), ("a cat", 7)]
    assert all(same(file, run / "samples/step-00000000" / file.name) for file in files)
    assert not same(files[0], run / "samples/step-00000004/0000.mp4")


def test_a_prompts_flags_do_what_the_commands_own_do(project, tmp_path):
    flags = {"size": (48, 32), "frames": 5, "seed": 7, "steps": 1, "guidance": 2, "negative_prompt": "blur"}
    (file,) = kinoloom.sample(project[1], prompt="a cat", out=tmp_path / "cat.mp4", **flags)
    assert same(file, project[1] / "samples/step-00000004/0001.mp4")


def test_the_first_round_shows_the_starting_lora_and_changes_no_step(project, tmp_path):
    recipe, run = project
    start = f"lora.path={run / 'loras/recipe-4.safetensors'}", "train.steps=1"
    (tried, _) = kinoloom.sample(recipe, *start, f"output={tmp_path / 'a'}", out=tmp_path / "tried")
    second = kinoloom.train(recipe, *start, f"output={tmp_path / 'a'}")
    for file in (tried, second / "samples/step-00000000/0000.mp4"):
        distances = [abs(pixels(file) - pixels(run / f"samples/step-0000000{step}/0000.mp4")).mean() for step in (0, 4)]
        assert distances[1] < distances[0] / 4
    quiet = kinoloom.train(recipe, *start, f"output={tmp_path / 'b'}", "validation.at_start=false")
    assert metrics(quiet, "loss") == metrics(second, "loss")
    assert [each.name for each in (quiet / "samples").iterdir()] == ["step-00000001"]


def test_previews_are_videos_though_stills_outnumber_them(tmp_path):
    for number in range(5):
        write_clip(write_clips(tmp_path / "data", 1) / f"still-{number}.png", number, "a still", frames=1)
    recipe = write_recipe(tmp_path, "data", data={"frames": [1, 9]}, model=MODEL, train=QUICK | {"steps": 1})
    run = kinoloom.train(recipe, 'validation.prompts=["a"]')
    assert len(pixels(run / "samples/step-00000001/0000.mp4")) == 9


def test_drift_is_logged_and_is_nothing_while_the_lora_is(project, tmp_path):
    recipe, run = project
    entries = Run(run).held_out.read()
    assert all(entry["drift"] > 0 for entry in entries)
    assert np.mean([*entries[0]["by_clip"].values()]) == pytest.approx(entries[0]["loss"])
    unmoved = "train.learning_rate=0", "train.steps=1", "validation.prompts_file=", "eval.keep_best=true"
    still = kinoloom.train(recipe, f"output={tmp_path}", *unmoved)
    assert Run(still).held_out.read()[0]["drift"] == 0
    assert keeping_as_before(load_recipe(recipe, [f"output={tmp_path}"]), []).eval.keep_best


def test_the_grid_has_every_step_by_every_strength_even_a_pruned_one(project):
    _, run = project
    result = kinoloom.evaluate(run, grid=True)
    files = {(x["prompt"], x["settings"]["step"], x["settings"]["strength"]): x["file"] for x in result["cells"]}
    assert {*files} == {(p, step, s) for p in ("ohwx walks", "a cat") for step in (2, 4) for s in (0.6, 0.8, 1)}
    for number, prompt in enumerate(("ohwx walks", "a cat")):
        for step in (2, 4):
            preview = pixels(run / f"samples/step-0000000{step}/000{number}.mp4")
            full, weak = (abs(pixels(run / "eval/grid" / files[prompt, step, s]) - preview).mean() for s in (1, 0.6))
            assert full < weak / 4
    page = (run / "report.html").read_text("utf-8")
    assert page.count('<span class="tag">strength 0.8</span>') == 2
    assert "too thin" in page
