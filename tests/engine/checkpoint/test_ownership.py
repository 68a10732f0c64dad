"""Checkpoints belong to one run folder."""

import json
import re
import shutil
from pathlib import Path, PureWindowsPath
from tempfile import mkdtemp

import pytest

import kinoloom
from kinoloom.engine.checkpoint.run import Run
from tests.miniatures import wan
from tests.support import metrics, write_recipe

SHARED = "train.checkpoints=store"


class At(kinoloom.Callback):
    """Does something once a step is logged, and before it is saved."""

    def __init__(self, step, work):
        self.step, self.work = step, work

    def on_step(self, metrics):
        if metrics["step"] == self.step:
            self.work()


def stored(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def exported_step(run):
    return kinoloom.export_weights(run, format="diffusers", out=mkdtemp(dir=run))["step"]


def test_a_store_is_taken_before_its_first_checkpoint(recipe):
    def second():
        with pytest.raises(kinoloom.KinoloomError, match=r"runs.recipe keeps its checkpoints in .*store"):
            kinoloom.train(recipe, SHARED, "output=runs/second", "seed=7")

    assert exported_step(kinoloom.train(recipe, SHARED, callbacks=[At(1, second)])) == 2


@pytest.mark.slow
def test_a_run_stops_saving_once_one_on_another_machine_has_taken_its_store(recipe, tmp_path):
    def take():
        Run(tmp_path / "runs/recipe").checkpoints.at(1)
        (tmp_path / "store/owner.json").write_text(json.dumps({"folder": "/far/away", "writer": "other"}))

    kinoloom.train(recipe, SHARED, "train.steps=1")
    with pytest.raises(kinoloom.KinoloomError, match=r"/far/away has begun to keep .* step 2 .* was not saved"):
        kinoloom.train(recipe, SHARED, callbacks=[At(2, take)])
    assert exported_step(tmp_path / "runs/recipe") == 1


def test_another_runs_checkpoints_are_neither_pruned_nor_exported(recipe, tmp_path):
    """The first release let two runs mix theirs."""
    other = kinoloom.train(recipe, "output=runs/other", "seed=7", "train.steps=3", "train.keep=3")
    run = kinoloom.train(recipe, SHARED)
    older, newer = (f"step-{step:08d}" for step in (1, 3))
    for name in (older, newer):
        shutil.copytree(other / "checkpoints" / name, tmp_path / "store" / name)
    assert exported_step(run) == 2
    with pytest.raises(kinoloom.InputError, match="no checkpoint of step 3 of this run"):
        kinoloom.export_weights(run, format="diffusers", out=tmp_path / "3", step=3)
    with pytest.raises(kinoloom.InputError, match="holds checkpoints, but not those of"):
        kinoloom.train(recipe, SHARED, "train.steps=3")
    shutil.rmtree(tmp_path / "store" / newer)
    kinoloom.train(recipe, SHARED, "train.steps=3")
    assert Run(run).checkpoints.committed() == [1, 3]


@pytest.mark.parametrize("first_release", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_copy_leaves_the_originals_store_alone_and_a_moved_run_goes_on(recipe, tmp_path, first_release):
    run = kinoloom.train(recipe, SHARED)
    if first_release:
        (run / "saves.json").unlink()
        (tmp_path / "store/owner.json").unlink()
    copy, before = shutil.copytree(run, tmp_path / "copy"), stored(tmp_path / "store")
    with pytest.raises(kinoloom.InputError, match=r"runs.recipe keeps its checkpoints in .* copy them to a new place"):
        kinoloom.train(copy / "recipe.toml", "train.steps=4")
    assert stored(tmp_path / "store") == before
    assert exported_step(copy) == 2

    shutil.copytree(tmp_path / "store", tmp_path / "store-2")
    moved = shutil.move(run, tmp_path / "moved")
    assert kinoloom.train(moved / "recipe.toml", "train.steps=3") == moved
    assert exported_step(copy) == 2
    kinoloom.train(copy / "recipe.toml", "train.steps=4", f"train.checkpoints={tmp_path / 'store-2'}")
    assert (exported_step(moved), exported_step(copy)) == (3, 4)


@pytest.mark.slow
def test_a_copy_made_during_training_does_not_own_the_later_checkpoints(recipe, tmp_path):
    run, copy = tmp_path / "runs/recipe", tmp_path / "copy"
    kinoloom.train(recipe, SHARED, "train.keep=2", callbacks=[At(1, lambda: shutil.copytree(run, copy))])
    assert exported_step(copy) == 1


@pytest.mark.parametrize(
    "where",
    [[], pytest.param(["train.checkpoints=runs/recipe/saved"], marks=pytest.mark.slow)],
    ids=["default", "inside"],
)
def test_the_recipe_in_a_copy_trains_the_copy(recipe, tmp_path, where):
    run = kinoloom.train(recipe, *where)
    copy, before = shutil.copytree(run, tmp_path / "copy"), stored(run)
    assert kinoloom.train(copy / "recipe.toml", "train.steps=3") == copy
    assert (len(metrics(copy)), exported_step(copy)) == (3, 3)
    assert stored(run) == before


@pytest.mark.slow
def test_an_output_that_the_user_wrote_into_a_saved_recipe_is_used(recipe, tmp_path):
    saved = kinoloom.train(recipe, "train.steps=1") / "recipe.toml"
    saved.write_text(saved.read_text().replace('recipe"', 'other"', 1))
    assert kinoloom.train(saved) == tmp_path / "runs/other"


@pytest.mark.parametrize("where", [[], pytest.param([SHARED], marks=pytest.mark.slow)], ids=["default", "beside"])
def test_a_project_that_was_copied_from_windows_goes_on(recipe, tmp_path, tmp_path_factory, where):
    if where:
        recipe = write_recipe(tmp_path, "clips", data={"fps": 24}, model=wan.make(tmp_path / "model", "2.1-t2v"))
    run = kinoloom.train(recipe, *where, "train.steps=2")

    def as_on_windows(found):
        return json.dumps(str(PureWindowsPath("D:/walk", *Path(json.loads(found[0])).relative_to(tmp_path).parts)))

    for file in (*run.glob("*.json"), run / "recipe.toml", *tmp_path.glob("store/*.json")):
        here = re.escape(json.dumps(str(tmp_path))[:-1]) + '[^"]*"'
        file.write_text(re.sub(here, as_on_windows, file.read_text()), newline="\r\n")
    project = shutil.move(tmp_path, tmp_path_factory.mktemp("linux") / "walk")
    run = project / "runs/recipe"
    assert exported_step(run) == 2
    assert kinoloom.train(run / "recipe.toml", "train.steps=3") == run
    assert (len(metrics(run)), exported_step(run)) == (3, 3)
    assert not list(project.rglob("D:*"))


@pytest.mark.slow
def test_a_copy_that_cannot_see_its_original_still_spares_its_checkpoints(recipe, tmp_path, capsys):
    copy = shutil.copytree(run := kinoloom.train(recipe, SHARED), tmp_path / "copy")
    original = shutil.move(run, tmp_path / "moved")
    for steps in (3, 4):
        kinoloom.train(copy / "recipe.toml", f"train.steps={steps}")
    assert capsys.readouterr().err.count("will not be pruned") == 1
    assert (Run(copy).checkpoints.steps(), exported_step(original)) == ([2, 4], 2)
