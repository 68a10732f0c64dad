"""A branch goes on from exactly what its checkpoint was."""

import shutil

import pytest
import torch

import kinoloom
from kinoloom.app.runs.trained import Trained
from kinoloom.core.workers import Ranks
from kinoloom.engine.weights.deltas import stack
from tests.app.runs.conftest import QUICK
from tests.engine.parallel.ranks import on_ranks, run_commands
from tests.miniatures import wan
from tests.support import metrics, write_clips, write_recipe

STILL = "train.learning_rate=0", "train.steps=3"


def weights(run):
    """The whole model that a run's newest checkpoint stands for."""
    trained = Trained.open(run)
    return dict(stack(trained.family.weights(), trained.deltas(Ranks())))


@pytest.mark.slow
def test_a_branch_sits_on_the_step_of_the_base_run_that_its_trunk_did(recipe):
    base = kinoloom.train(recipe, "output=runs/base", "train.keep=9")
    over = "model.path=runs/base", "lora.rank=2"
    trunk = kinoloom.train(recipe, *over, "train.checkpoints=store")
    kinoloom.train(recipe, "output=runs/base", "train.keep=9", "train.steps=3")
    branching = *over, *STILL, "train.branch_from=store/step-00000002"
    torch.testing.assert_close(weights(kinoloom.train(recipe, *branching, "output=runs/branch")), weights(trunk))

    shutil.rmtree(base / "checkpoints/step-00000002")
    with pytest.raises(kinoloom.InputError, match=r"step 2 of the run.*copy the `inherited` folder"):
        kinoloom.train(recipe, *branching, "output=runs/late")
    shutil.copytree(trunk / "inherited", trunk.with_name("late") / "inherited", dirs_exist_ok=True)
    torch.testing.assert_close(weights(kinoloom.train(recipe, *branching, "output=runs/late")), weights(trunk))


def test_a_branch_with_fewer_lora_targets_keeps_the_others_as_trained(recipe):
    trunk = kinoloom.train(recipe, "lora.rank=2", "train.learning_rate=0.1")
    branching = "lora.rank=2", "train.branch_from=runs/recipe", *STILL
    branch = kinoloom.train(recipe, *branching, 'lora.targets=["transformer_blocks.0.attn.to_q"]', "output=runs/fewer")
    torch.testing.assert_close(weights(branch), weights(trunk))
    exported = kinoloom.export_weights(branch, format="diffusers", out=branch / "lora.safetensors")["paths"][0]
    again = kinoloom.train(recipe, "lora.rank=4", f"lora.path={exported}", *STILL, "output=runs/again")
    torch.testing.assert_close(weights(again), weights(trunk))
    with pytest.raises(kinoloom.InputError, match="take only its weights with"):
        kinoloom.train(recipe, *branching, "lora.targets=all", "output=runs/more")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [["lora.rank=2"], []], ids=["lora", "full"])
def test_a_branch_that_trains_one_expert_keeps_the_other_as_trained(lora, tmp_path):
    model = wan.make(tmp_path / "model", "2.2-t2v") | {"expert_boundary": 0.95}
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 2), data={"fps": 24}, model=model, train=QUICK)
    trunk = kinoloom.train(recipe, *lora)
    trained, base = weights(trunk), dict(Trained.open(trunk).family.weights())
    assert any(not trained[name].equal(base[name]) for name in base if name.startswith("transformer_2."))
    more = "model.trains=high", "train.branch_from=runs/recipe", "output=runs/high"
    torch.testing.assert_close(weights(kinoloom.train(recipe, *lora, *more, *STILL)), trained)


def test_a_branch_of_a_cosine_run_keeps_its_schedule(recipe, capsys):
    trunk = kinoloom.train(recipe, "train.schedule=cosine", "train.steps=4", "train.keep=9")
    branching = "train.schedule=cosine", "train.steps=5", "train.branch_from=runs/recipe/checkpoints/step-00000002"
    branch = kinoloom.train(recipe, *branching, "output=runs/branch")
    assert metrics(branch, "learning_rate", "loss")[:4] == metrics(trunk, "learning_rate", "loss")
    assert "cosine schedule ends at step 4" in capsys.readouterr().err
    longer = kinoloom.train(recipe, *branching, "train.decay_steps=50", "output=runs/longer")
    assert metrics(longer, "learning_rate")[3] > metrics(trunk, "learning_rate")[3]


@pytest.mark.slow
def test_a_starting_point_that_comes_too_late_gets_a_warning(recipe, capsys):
    kinoloom.train(recipe, "output=runs/other")
    branching = "output=runs/branch", "train.branch_from=runs/other"
    kinoloom.train(recipe, *branching, "train.steps=3")
    kinoloom.train(recipe, *branching, "train.steps=4")
    assert "has no effect" not in capsys.readouterr().err
    run = kinoloom.train(recipe, "output=runs/other", "train.branch_from=runs/branch", "train.steps=3")
    assert "runs/branch has no effect" in capsys.readouterr().err.replace("\\", "/")
    assert Trained.open(run).recipe.train.branch_from is None


@pytest.mark.slow
def test_ranks_inherit_and_branch_as_one_process_does(recipe):
    kinoloom.train(recipe, "output=runs/base")
    over = "train", recipe, "model.path=runs/base", "lora.rank=2"
    fewer = 'lora.targets=["transformer_blocks.0.attn.to_q"]', "train.branch_from=store/step-00000002"
    on_ranks(2, run_commands, (*over, "train.checkpoints=store"), (*over, *fewer, *STILL, "output=runs/branch"))
    torch.testing.assert_close(weights(recipe.parent / "runs/branch"), weights(recipe.parent / "runs/recipe"))
