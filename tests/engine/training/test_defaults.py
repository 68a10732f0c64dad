"""A run keeps the defaults that it began with, whatever a later release prefers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import kinoloom
from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.app.recipe.defaults import merged
from kinoloom.app.recipe.first_defaults import ADDED, RELEASED
from kinoloom.app.runs.trained import Trained
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.training.trainer import Trainer
from kinoloom.families import FAMILIES
from kinoloom.families.common import hub
from kinoloom.families.nano import Nano
from tests.miniatures import wan
from tests.support import metrics, write_clips, write_recipe

BETTER = {
    "model": {"blocks": 2},
    "data": {"trigger": "ohwx", "windows": "head", "tasks": {"i2v": 1.0}, "control": {"edge": "high"}},
    "train": {"shift": 9.0, "ema": 0.5, "caption_dropout": 0.9},
    "lora": {"rank": 3, "alpha": 1.0},
    "sampling": {"guidance": 7.0},
}


def improve(monkeypatch):
    """Become a later release, with other defaults in every table."""
    monkeypatch.setattr(Nano, "defaults", merged(Nano.defaults, BETTER))
    monkeypatch.setattr(Nano, "lora_defaults", {"learning_rate": 0.5})
    monkeypatch.setattr(Nano, "geometry", replace(Nano.geometry, fps=12, frames=5))


@pytest.fixture
def recipe(tmp_path):
    model = {"family": "nano", "heads": 1}
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 3), model=model, lora={}, train={"steps": 2})


def test_better_defaults_reach_a_new_run_and_not_one_that_has_begun(recipe, monkeypatch):
    unbroken = metrics(kinoloom.train(recipe, "output=unbroken"), "task", "samples", "loss")
    run = kinoloom.train(recipe, "train.steps=1")
    drawn, before = kinoloom.plan(recipe, step=2), Trained.open(run)
    improve(monkeypatch)

    assert kinoloom.plan(recipe, step=2) == drawn
    assert kinoloom.fill_cache(recipe)["encoded"] == {"latents": 0, "text": 0}
    after = Trained.open(shutil.copytree(run, run.with_name("moved")))
    assert (after.recipe.replace(output=str(run)), after.family.config, after.family.geometry) == (
        before.recipe,
        before.family.config,
        before.family.geometry,
    )
    assert metrics(kinoloom.train(recipe), "task", "samples", "loss") == unbroken
    assert Trained.open(run).recipe.sampling.guidance == 2

    new = load_recipe(recipe, ["output=new"])
    assert (new.model.blocks, new.data[0].control.edge, new.train.learning_rate, new.lora.rank) == (2, "high", 0.5, 3)
    child = load_recipe(recipe, ["output=child", f"model.path={run}"])
    assert (child.model.blocks, child.data[0].trigger) == (3, "ohwx")  # the earlier weights need their own model


def test_spelling_out_a_kept_default_resumes_and_asking_for_the_better_one_is_refused(recipe, monkeypatch):
    kinoloom.train(recipe, "train.steps=1")
    improve(monkeypatch)
    with pytest.raises(kinoloom.InputError, match=r'data\[0\].windows: not set → "head"'):
        kinoloom.train(recipe, "data.windows=head")
    assert len(metrics(kinoloom.train(recipe, "data.windows=chunk", "model.blocks=3", "cache.dtype=auto"))) == 2


def test_a_run_from_the_first_release_keeps_that_releases_defaults(tmp_path, monkeypatch):
    project = shutil.copytree(Path(__file__).parents[2] / "stable/format-1", tmp_path / "project")
    monkeypatch.setattr(Nano, "defaults", merged(Nano.defaults, BETTER))
    resumed = metrics(kinoloom.train(project / "recipe.toml"), "step", "task", "samples", "loss")
    unbroken = json.loads((project / "unbroken.json").read_text())
    assert resumed == [[*draws, pytest.approx(loss, rel=1e-4)] for *draws, loss in unbroken]


def test_a_run_with_no_checkpoint_begins_afresh(recipe, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda *_: 1 / 0)
        kinoloom.train(recipe)
    assert Run(Path(load_recipe(recipe).output)).record
    improve(monkeypatch)
    assert load_recipe(recipe).data[0].trigger == "ohwx"


@pytest.mark.parametrize("name", FAMILIES.names())
def test_every_key_has_a_value_for_the_runs_from_before_it(name):
    """A new key needs a line in `first_defaults`, or a later change of its default would reach those runs."""
    tables = Recipe.tables() | {"model": FAMILIES[name].settings_type}
    first = merged(RELEASED, ADDED, FAMILIES[name].first_defaults)
    del tables["sampling"]  # a family answers for these
    keys = {f"{table}.{key}" for table, kind in tables.items() for key in kind.default_values()}
    assert keys - {f"{table}.{key}" for table in tables for key in first.get(table, ())} == {"cache.path"}


def test_no_default_of_validation_overrides_what_sampling_sets(recipe, monkeypatch):
    monkeypatch.setattr(Nano, "defaults", merged(Nano.defaults, {"validation": {"shift": 5.0}}))
    changes = [], ["sampling.shift=2"], ["sampling.shift=2", "validation.shift=4"]
    recipes = [load_recipe(recipe, overrides) for overrides in changes]
    assert [each.validation.over(each.sampling).shift for each in recipes] == [5, 2, 4]


def test_a_run_resumes_from_its_hub_commit_after_the_branch_has_moved(tmp_path, monkeypatch):
    first, second = "a" * 40, "b" * 40
    wan.make(tmp_path / first, "2.1-t2v")
    wan.make(tmp_path / second, "2.2-5b")
    head = first
    monkeypatch.setattr(hub, "_download", lambda repo_id, revision, patterns: tmp_path / (revision or head))
    model, train = {"family": "wan", "path": "owner/model"}, {"steps": 2, "batch": 1}
    clips = write_clips(tmp_path / "clips", 1)
    recipe = write_recipe(tmp_path, clips, model=model, data={"frames": [5]}, lora={"rank": 1}, train=train)
    run = kinoloom.train(recipe, "train.steps=1")
    assert json.loads((run / "run.json").read_text())["sources"]["commits"] == {"owner/model": first}

    head = second
    assert len(metrics(kinoloom.train(recipe))) == 2
    assert Trained.open(run).family.tasks == ("t2v",)
    assert kinoloom.plan(recipe, "output=new", "data.tasks={i2v=1}", step=1)["task"] == "i2v"
