"""A run takes the fastest checkpointing that its machine has room for, at every start."""

import json
import re

import pytest

import kinoloom
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.core.machine import GIB, Machine
from kinoloom.core.workers import Ranks
from kinoloom.engine.forecast import peak
from kinoloom.engine.forecast.advice import CONTEXT_BYTES, Limits, changed
from kinoloom.engine.forecast.automatic import choose_checkpointing
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.phases import JobForecaster
from kinoloom.engine.parallel import apply
from tests.miniatures import wan
from tests.support import metrics, write_clips, write_recipe


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("automatic")
    model, data = wan.make(folder / "wan", "2.1-t2v"), {"resolution": [32, 32], "frames": [5]}
    train, cache = {"steps": 2, "batch": 1}, {"mode": "ahead", "workers": 0}
    return write_recipe(folder, write_clips(folder / "clips", 2), model=model, data=data, train=train, cache=cache)


@pytest.fixture(scope="module")
def stages(recipe):
    """Stages with micro-batches of 1 and 16, whose forecasts are kept as their GPU changes."""
    model, train = {"blocks": 4}, {"batch": 16, "checkpointing": "auto"}
    path = write_recipe(recipe.parent, "clips", name="nano", model=model, train=train, lora={"rank": 4})
    settings = load_recipe(path, ["data.resolution=[256,256]"])
    family = family_of(settings)
    demands = Demands.of(settings, family, draws_of(settings, family, Ranks()))
    forecaster = JobForecaster(demands, "float32", Machine(64 * GIB, GIB))
    return [(forecaster, changed(settings, {"train.micro_batch": samples})) for samples in (1, 16)]


def needs(stage, level, faster_blocks=0):
    forecaster, recipe = stage
    settings = changed(recipe, {"train.checkpointing": level, "train.faster_blocks": faster_blocks})
    return forecaster.usage(settings, "train").gpu_bytes


def chosen(stages, tensor_bytes, share=0.8):
    """The choice on a GPU of which `share` holds so many bytes of tensors."""
    stages[0][0].machine = machine = Machine(64 * GIB, round((tensor_bytes + 100 + CONTEXT_BYTES) / share))
    return tuple(choose_checkpointing(stages, Limits.of(machine)).values())


@pytest.mark.parametrize("level", ["none", "attention"])
def test_the_fastest_level_that_leaves_a_fifth_free_is_chosen(stages, level):
    assert chosen(stages[:1], needs(stages[0], level)) == (level, 0)
    assert chosen(stages[:1], needs(stages[0], level) - 1000)[0] != level


def test_activations_are_offloaded_only_if_they_must_be(stages):
    assert chosen(stages[:1], needs(stages[0], "full"), share=0.9) == ("full", 0)
    assert chosen(stages[:1], needs(stages[0], "offload"), share=0.9) == ("offload", 0)


@pytest.mark.slow
def test_a_later_stage_must_fit_too(stages):
    room = needs(stages[1], "attention")
    assert chosen(stages, room) == chosen(stages[1:], room) == ("attention", 0)
    assert chosen(stages[:1], room) == ("none", 0)


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"checkpointing": "offload"}, ()), ({"faster_blocks": 1}, ("full", 1)), ({"check_memory": False}, ("full", 0))],
)
def test_what_the_recipe_sets_is_left(stages, given, expected):
    forecaster, recipe = stages[0]
    assert chosen([(forecaster, recipe.replace(train=recipe.train.replace(**given)))], 80 * GIB) == expected


def test_each_start_chooses_anew_and_the_losses_are_the_same(recipe, tmp_path, pretend, monkeypatch, capsys):
    used, levels_of = [], apply.levels_of
    monkeypatch.setattr(apply, "levels_of", lambda *args: used.append(args[1]) or levels_of(*args))
    with monkeypatch.context() as small:
        small.setattr(peak, "trace", lambda *_, **__: pytest.fail("a small model was traced"))
        pretend(Machine(16 * GIB))
        reference = kinoloom.train(recipe, f"output={tmp_path}/full", "train.checkpointing=full")
        run = kinoloom.train(recipe, f"output={tmp_path}/run", "train.steps=1")
    assert used == ["full", "none"]
    pretend(Machine(GIB))
    kinoloom.train(run / "recipe.toml", "train.steps=2")
    assert re.findall(r"Chosen for this machine: train.checkpointing=(\w+)", capsys.readouterr().err) == [
        "none",
        "full",
    ]
    assert metrics(run, "loss") == metrics(reference, "loss")

    record = json.loads((run / "run.json").read_text())
    del record["defaults"]  # as the first release left it
    (run / "run.json").write_text(json.dumps(record))
    assert load_recipe(recipe, [f"output={run}"]).train.checkpointing == "full"
