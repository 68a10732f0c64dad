"""Planned stages and amendments: what a run trains on after a change, and that every step still replays."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import kinoloom
from kinoloom.app.recipe import load_recipe
from kinoloom.app.recipe.staging import staged
from kinoloom.app.runs import history
from kinoloom.app.runs import trained as opened
from kinoloom.app.runs.overriding import KeysRead
from kinoloom.data.index.table import lot_of
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.forecast.advice import CONTEXT_BYTES
from kinoloom.engine.training.loop import Loop
from kinoloom.tools.export.metadata import read_header
from tests.app.runs.conftest import QUICK
from tests.support import metrics, write_clip, write_clips, write_recipe

AMEND = "train.on_change=amend"
SMALL = {"family": "nano", "blocks": 1, "heads": 1}
CURRICULUM = [
    {"from_step": 3, "set": ["data.frames=[9]", "data.tasks={t2v=1, i2v=1}", "train.batch=3", "train.shift=5"]},
    {"from_step": 5, "set": ["data.resolution=[64,64]", "train.learning_rate=0.001", "train.weight_decay=0.5"]},
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    write_clips(folder / "clips", 8)
    train = QUICK | {"save_every": 2, "caption_dropout": 0.0}
    kinoloom.train(write_recipe(folder, "clips", model=SMALL, lora={"rank": 1}, train=train))
    return folder


@pytest.fixture
def recipe(trained, tmp_path):
    """A moved copy of a run that is half way through its first epoch: 2 steps of 2 of its 8 clips."""
    return shutil.copytree(trained, tmp_path / "project") / "recipe.toml"


def run_of(recipe):
    return Run(recipe.parent / "runs/recipe")


def clips_of(run, first=1, last=None):
    return [clip for (clips,) in metrics(run, "samples")[first - 1 : last] for clip in clips]


def planned(recipe, step, *overrides):
    return kinoloom.plan(recipe, *overrides, step=step)["samples"]


def assert_replays(recipe, run, *overrides):
    for step, clips, losses in metrics(run, "step", "samples", "sample_losses"):
        assert [(each["id"], each["loss"]) for each in planned(recipe, step, *overrides)] == [
            *zip(clips, losses, strict=True)
        ]


class Killed(BaseException):
    pass


def train_until_killed(monkeypatch, recipe, *overrides):
    """Take the steps, and lose them before they are saved."""

    def save(self, **_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Loop, "save", save)
        kinoloom.train(recipe, *overrides)


@pytest.mark.slow
def test_a_curriculum_trains_each_stage_as_planned_and_resumes_anywhere(tmp_path):
    clips, train = write_clips(tmp_path / "clips", 4), QUICK | {"steps": 6, "save_every": 9}
    recipe = write_recipe(tmp_path, clips, data={"frames": [1]}, model=SMALL, train=train, stages=CURRICULUM)
    whole = kinoloom.train(recipe)
    steps = [planned(recipe, step) for step in range(1, 7)]
    shapes = [(len(each), each[0]["frames"], each[0]["width"]) for each in steps]
    assert shapes == [(2, 1, 32)] * 2 + [(3, 9, 32)] * 2 + [(3, 9, 64)] * 2
    assert [rate for (rate,) in metrics(whole, "learning_rate")] == [0.02] * 4 + [0.001] * 2
    assert {task for (task,) in metrics(whole, "task")[2:]} == {"t2v", "i2v"}
    assert_replays(recipe, whole)
    assert kinoloom.fill_cache(recipe)["encoded"] == {"latents": 0, "text": 0}
    assert kinoloom.prune_cache(recipe, dry_run=True)["removed"] == []
    assert kinoloom.read_video(kinoloom.sample(whole, prompt="a", out=tmp_path / "a.mp4")[0]).shape == (9, 64, 64, 3)

    for steps in (3, 4, 6):
        resumed = kinoloom.train(recipe, "output=resumed", f"train.steps={steps}")
    assert metrics(resumed, "samples", "epoch", "loss") == metrics(whole, "samples", "epoch", "loss")
    with pytest.raises(kinoloom.InputError, match=r"train\.shift: 5\.0 → 4\.0"):
        kinoloom.train(recipe, "stages.0.set.3=train.shift=4")
    with pytest.raises(kinoloom.InputError, match=r"stages: from steps \[3, 5\] → \[3, 6\]"):
        kinoloom.train(recipe, "stages.1.from_step=6")

    forecast = kinoloom.plan(recipe, "output=new")
    assert [(each["first_step"], each["last_step"], each["batch"]) for each in forecast["stages"]] == [
        (1, 2, 2),
        (3, 4, 3),
        (5, 6, 3),
    ]
    assert forecast["tokens"] == forecast["stages"][2]["tokens"] > forecast["stages"][1]["tokens"]


def test_added_clips_join_the_epoch_removed_ones_leave_it_and_earlier_steps_replay(recipe):
    run, clips = run_of(recipe).folder, recipe.parent / "clips"
    before, seen = [planned(recipe, step) for step in (1, 2)], clips_of(run)
    gone, edited, *_ = (name for name in (f"{number}.mp4" for number in range(8)) if name not in seen)
    for name in (gone, seen[0]):
        (clips / name).unlink()
        (clips / name).with_suffix(".txt").unlink()
    for name in (edited, seen[1]):
        (clips / name).with_suffix(".txt").write_text(f"edited {name}")
    for number in range(3):
        write_clip(clips / f"0-new{number}.mp4", 20 + number, f"new {number}")
    assert kinoloom.fill_cache(recipe, AMEND)["encoded"] == {"latents": 3, "text": 5}

    kinoloom.train(recipe, AMEND, "train.epochs=1", "train.learning_rate=0.01")
    assert Counter(clips_of(run)) == Counter([seen[0], *(path.name for path in clips.glob("*.mp4"))])
    assert metrics(run, "epoch", "learning_rate") == [[1, 0.02]] * 2 + [[1, 0.01]] * 3
    now = ("train.learning_rate=0.01",)
    replayed = [planned(recipe, step, *now) for step in (1, 2)]
    before[0][0]["path"] = replayed[0][0]["path"]  # it is where the run last saw the file that has gone
    assert replayed == before
    assert f"edited {edited}" in [each["caption"] for step in (3, 4, 5) for each in planned(recipe, step, *now)]

    kinoloom.train(recipe, *now, "train.steps=6")  # it is recorded, and needs no more leave
    assert_replays(recipe, run, *now)
    page = run_of(recipe).report.read_text("utf-8")
    assert page.count('class="change ') == page.count('class="card chart"') > 0
    assert "train.learning_rate: 0.02 → 0.01" in page
    assert f"clips removed: {', '.join(sorted([gone, seen[0]]))}" in page

    branch = kinoloom.train(
        recipe, *now, "train.steps=6", "output=branch", "train.branch_from=runs/recipe/checkpoints/step-00000004"
    )
    assert metrics(branch, "samples", "loss") == metrics(run, "samples", "loss")
    shutil.rmtree(run / "history")
    with pytest.raises(kinoloom.InputError, match="restore the `history` folder"):
        kinoloom.train(recipe, *now)


def test_a_refusal_names_the_choices(recipe):
    with pytest.raises(kinoloom.InputError, match=r"(?s)on_change=amend.*on_change=ignore.*branch_from"):
        kinoloom.train(recipe, "train.batch=3")


@pytest.mark.parametrize(
    ("change", "keeps_optimizer"),
    [("lora.rank=2", False), ("train.optimizer=muon", True), ("seed=1", True), ("train.ema=0.9", True)],
)
def test_what_is_fixed_for_a_run_is_refused_with_the_way_to_branch(recipe, change, keeps_optimizer):
    recorded = run_of(recipe).stages.read_bytes()
    with pytest.raises(
        kinoloom.InputError, match=rf"(?s)No run can amend {change.partition('=')[0]}\b.*branch"
    ) as error:
        kinoloom.train(recipe, AMEND, change, "train.batch=3", "train.steps=4")
    assert ("branch_from" in str(error.value)) == keeps_optimizer
    assert run_of(recipe).stages.read_bytes() == recorded


def test_ignoring_goes_on_with_what_the_run_had(recipe, capsys):
    expected = [[each["id"] for each in planned(recipe, step)] for step in (3, 4)]
    write_clip(recipe.parent / "clips/0-new.mp4", 20, "new")
    for caption in recipe.parent.glob("clips/*.txt"):
        caption.write_text("edited")
    changes = "train.on_change=ignore", "train.batch=3", "lora.rank=4", "train.learning_rate=1", "data.frames=[5]"
    run = kinoloom.train(recipe, *changes, "train.steps=4")
    assert metrics(run, "samples", "learning_rate")[2:] == [[clips, 0.02] for clips in expected]
    assert all(each["caption"].startswith("clip") for each in planned(recipe, 4, *changes))
    said = capsys.readouterr().err
    assert "lora.rank: 1 → 4" in said
    assert "clips added: 0-new.mp4" in said


def test_an_amendment_counts_only_once_it_is_saved(recipe, monkeypatch):
    run, expected = run_of(recipe), [each["id"] for step in (3, 4) for each in planned(recipe, step)]
    added = write_clip(recipe.parent / "clips/0-new.mp4", 20, "new")
    train_until_killed(monkeypatch, recipe, AMEND, "train.batch=3", "train.steps=4")
    assert_replays(recipe, run.folder, "train.batch=3")
    run.damage.append({"step": 3, "slot": 0, "attempt": 0, "clip": "a.mp4", "reason": "It was damaged."})

    added.unlink()
    added.with_suffix(".txt").unlink()
    kinoloom.train(recipe, "train.steps=4")
    assert clips_of(run.folder, 3) == expected
    assert [each.first_step for each in history.History.read(run).stages] == [1]
    assert run.damage.read() == []


@pytest.mark.slow
@pytest.mark.parametrize("then", ["amend", "refuse", "ignore"])
def test_a_kill_at_any_write_of_an_amendment_is_harmless(trained, tmp_path, monkeypatch, then):
    """The process dies just before each file that it would put in the run's folder, up to the first step."""

    def project(name):
        recipe = shutil.copytree(trained, tmp_path / name) / "recipe.toml"
        write_clip(recipe.parent / "clips/0-new.mp4", 20, "new")
        return recipe

    def samples(recipe, *overrides):
        return metrics(kinoloom.train(recipe, "train.steps=4", *overrides), "samples", "loss")

    amended, untouched = samples(project("amended"), AMEND), samples(project("untouched"), "train.on_change=ignore")
    for writes in range(20):
        recipe, left, replace = project(str(writes)), [writes], os.replace

        def dying(old, new, left=left, replace=replace):
            if "runs" in str(new):
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
            replace(old, new)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(os, "replace", dying)
            kinoloom.train(recipe, AMEND, "train.steps=4")
        recorded = len(history.History.read(run_of(recipe)).stages) > 1
        if run_of(recipe).metrics.last_step() > 2:
            break
        if then == "refuse" and not recorded:
            for path in recipe.parent.glob("clips/0-new.*"):
                path.unlink()
        assert samples(recipe, f"train.on_change={then}") == (amended if recorded or then == "amend" else untouched)
        assert_replays(recipe, run_of(recipe).folder, f"train.on_change={then}")
    assert recorded
    assert 4 < writes < 19


@pytest.mark.slow
def test_a_stage_to_come_may_be_planned_at_any_time(recipe):
    run = kinoloom.train(recipe, "train.steps=4", "stages=[{from_step=4, set=['train.batch=1']}]")
    assert [len(clips) for (clips,) in metrics(run, "samples")] == [2, 2, 2, 1]
    assert len(set(clips_of(run))) == 7


@pytest.mark.slow
def test_a_run_that_recorded_no_history_can_be_amended(recipe):
    run = run_of(recipe).folder
    shutil.rmtree(run / "history")
    write_clip(recipe.parent / "clips/0-new.mp4", 20, "new")
    kinoloom.train(recipe, AMEND, "train.batch=5", "train.steps=3")
    assert len(set(clips_of(run))) == 9
    assert_replays(recipe, run, "train.batch=5")


@pytest.mark.slow
def test_held_out_clips_stay_held_out(tmp_path):
    clips = write_clips(tmp_path / "clips", 8)
    recipe = write_recipe(tmp_path, clips, data={"held_out": 0.3}, model=SMALL, train=QUICK | {"save_every": 99})
    run = kinoloom.train(recipe, "train.epochs=1")
    held = {path.name for path in clips.glob("*.mp4")} - set(clips_of(run))
    assert held
    with pytest.raises(kinoloom.InputError, match="that it has held out"):
        kinoloom.train(recipe, AMEND, "data.held_out=0", "train.epochs=2")
    for number, name in enumerate(sorted(held)):  # other footage under the same name, which a new run would train on
        write_clip(clips / name, 50 + number)
    assert not held <= {clip["id"] for clip in kinoloom.scan(recipe)["clips"] if clip["held_out"]}
    for epochs in (2, 3):
        kinoloom.train(recipe, AMEND, f"train.epochs={epochs}")
    assert not held & set(clips_of(run))
    assert len(json.loads(Run(run).stages.read_text())["stages"]) == 2
    assert np.isfinite([each["loss"] for each in Run(run).held_out.read()]).all()
    evaluated = kinoloom.evaluate(run, videos=0)
    assert evaluated["held_out"]
    assert evaluated["losses"][0]["loss"] == pytest.approx(Run(run).held_out.latest()["loss"])


@pytest.mark.parametrize("rejected", [None, "duplicate"])
def test_a_clip_that_joins_a_held_out_group_is_held_out_though_the_group_is_renamed(tmp_path, rejected):
    def list_clips(*rows):
        lines = ({"video": f"clips/{at}.mp4", "caption": "a clip"} | row for at, row in enumerate(rows))
        (tmp_path / "clips.jsonl").write_text("\n".join(map(json.dumps, lines)))

    held, *_ = ({"split_group": name} for name in "abcdefgh" if lot_of(name) < 0.5)
    trained, renamed, *_ = ({"split_group": name} for name in "abcdefgh" if lot_of(name) >= 0.5)
    write_clips(tmp_path / "clips", 4)
    list_clips(held, trained)
    train = QUICK | {"batch": 1, "steps": 1, "save_every": 99}
    recipe = write_recipe(tmp_path, "clips.jsonl", data={"held_out": 0.5}, model=SMALL, train=train)
    run = kinoloom.train(recipe)
    list_clips(renamed | {"rejected": rejected}, trained, renamed, trained)
    kinoloom.train(recipe, AMEND, "train.steps=5")
    assert {Path(clip).name for clip in clips_of(run)} == {"1.mp4", "3.mp4"}


def test_another_family_is_refused_before_its_weights_are_looked_for(recipe):
    with pytest.raises(kinoloom.InputError, match=r"(?s)is a run of nano.*cannot.*output="):
        kinoloom.train(recipe, AMEND, "model={family='wan'}", "train.steps=4")


@pytest.mark.slow
def test_a_change_that_a_begun_stage_overrules_is_said_to_have_no_effect(recipe, capsys):
    stage = "stages=[{from_step=3, set=['train.learning_rate=0.001']}]"
    kinoloom.train(recipe, stage, "train.steps=3")
    kinoloom.plan(recipe, stage, AMEND, "train.batch=3", step=4)
    assert "has no effect" not in capsys.readouterr().err
    kinoloom.plan(recipe, stage, AMEND, "train.learning_rate=0.5", "train.batch=3", step=4)
    assert "The change to train.learning_rate has no effect" in capsys.readouterr().err


@pytest.mark.slow
def test_exports_name_the_trigger_of_the_last_stage(recipe, tmp_path):
    stage = "stages=[{from_step=3, set=['data.trigger=zephyr']}]"
    run = kinoloom.train(recipe, stage, "train.steps=3", "lora.export=diffusers")
    kinoloom.export_weights(run, format="diffusers", out=tmp_path / "a.safetensors")
    for file in (tmp_path / "a.safetensors", *Run(run).lora_files(3)):
        assert read_header(file)["modelspec.trigger_phrase"] == "zephyr"


@pytest.mark.slow
def test_saves_follow_epochs_of_any_length_and_other_intervals_do_not(tmp_path):
    """Epochs take 2 steps and then 4, which is also the interval of validation."""
    train = {"steps": 8, "save_every_epochs": 1, "keep": "all", "batch": 2, "optimizer": "adamw"}
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 4), model=SMALL)
    previews = "validation={prompts=['a'], every=4, at_start=false}"
    stage = "stages=[{from_step=5, set=['train.batch=1']}]"
    run = Run(kinoloom.train(recipe, *(f"train.{key}={value}" for key, value in train.items()), stage, previews))
    assert run.checkpoints.steps() == [2, 4, 8]
    assert sorted(int(each.name.removeprefix("step-")) for each in run.samples.glob("step-*")) == [4, 8]


@pytest.mark.slow
def test_a_stage_that_leaves_its_schedule_open_has_the_same_rates_after_a_restart(tmp_path):
    class Stop(kinoloom.Callback):
        def on_step(self, metrics):
            if metrics["step"] == 2:
                raise kinoloom.StopTraining

    train = QUICK | {"steps": 4, "save_every": 9, "schedule": "linear", "decay_steps": 2}
    stages = [{"from_step": 3, "set": ["train.decay_steps="]}]
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 2), model=SMALL, train=train, stages=stages)
    assert len(metrics(kinoloom.train(recipe, callbacks=[Stop()]))) == 2
    rates = [rate for (rate,) in metrics(kinoloom.train(recipe), "learning_rate")]
    assert rates == pytest.approx([0.011, 0.002, 0.0065, 0.002])


@pytest.mark.slow
def test_the_settings_proposed_for_a_curriculum_fit_every_stage(tmp_path):
    """One stage needs a smaller micro-batch, and the other needs activation checkpointing."""
    stages = [
        {"from_step": 2, "set": ["data.resolution=[256,256]", "train.batch=32", "train.micro_batch=32"]},
        {"from_step": 3, "set": ["data.resolution=[512,512]", "train.micro_batch=1"]},
    ]
    clips = write_clips(tmp_path / "clips", 1)
    recipe = write_recipe(
        tmp_path, clips, model={"blocks": 4, "heads": 1}, train={"checkpointing": "none"}, stages=stages
    )
    memory = (125e6 + CONTEXT_BYTES) / 0.9 / 2**30
    tight = kinoloom.plan(recipe, memory=memory)
    assert not tight["fits"]
    proposed = kinoloom.plan(recipe, *tight["proposal"]["overrides"], memory=memory)
    assert proposed["fits"]
    assert "train.micro_batch=1" in tight["proposal"]["overrides"]
    assert any(each.startswith("train.checkpointing=") for each in tight["proposal"]["overrides"])
    assert proposed["phases"] == tight["proposal"]["phases"]


@pytest.mark.slow
def test_a_run_of_the_first_release_is_amended_with_clips_in_a_new_folder(tmp_path):
    project = shutil.copytree(Path(__file__).parents[2] / "stable/format-1", tmp_path / "project")
    write_clip(project / "clips/more/3.mp4", 3, "new")
    recipe = project / "recipe.toml"
    run = kinoloom.train(recipe, AMEND, "train.steps=4")
    assert "more/3.mp4" in clips_of(run, 3)
    kinoloom.train(recipe, "train.steps=5")
    for step, clips in metrics(run, "step", "samples"):
        assert [each["id"] for each in planned(recipe, step)] == clips


def test_a_run_whose_checkpoints_are_named_elsewhere_keeps_its_own_location(recipe, tmp_path):
    run = run_of(recipe)
    moved = (run.folder / "checkpoints").rename(tmp_path / "elsewhere")
    found = opened.Trained.open(run.folder, [f"train.checkpoints={moved}"]).run
    assert (found.location, found.checkpoints.location) == (run.location, str(moved))


def test_opening_a_run_loads_its_recipe_once_and_once_more_with_overrides(recipe, monkeypatch):
    loads = []
    monkeypatch.setattr(opened, "load_recipe", lambda *given: loads.append(given[1]) or load_recipe(*given))
    opened.Trained.open(run_of(recipe).folder, ["sampling.steps=3"], reads=KeysRead("sample", ["sampling"]))
    assert loads == [(), ("sampling.steps=3",)]


@pytest.mark.parametrize(
    ("stages", "fault"),
    [
        ("[{from_step=5, set=['lora.rank=2']}]", r"stages\[0\], from step 5, sets lora\.rank.*branch"),
        ("[{from_step=5, set=['train.steps=9']}]", r"sets train\.steps, which is the same"),
        ("[{from_step=5, set=['train={ema=0.9}']}]", r"sets train\.\w+, which is the same"),
        ("[{from_step=5, set=['data.source=other']}]", "set their weights"),
        ("[{from_step=5, set=['train.lerning_rate=1']}]", "from step 5.*did you mean learning_rate"),
        ("[{from_step=5, set=['train.batch=0']}]", r"from step 5.*train\.batch"),
        ("[{from_step=5, set=['batch 2']}]", "from step 5.*not an override"),
        ("[{from_step=5, set=[]}]", r"stages\[0\]\.set"),
        ("[{from_step=5, set=['train.batch=1']}, {from_step=5, set=['train.batch=2']}]", "in order"),
    ],
)
def test_a_stage_that_cannot_be_is_refused_by_name(tmp_path, stages, fault):
    with pytest.raises(kinoloom.InputError, match=fault):
        staged(load_recipe(write_recipe(tmp_path, "clips", lora={"rank": 1}), [f"stages={stages}"]))
