"""What cannot fit is refused before any weights load, with the phase and the remedy."""

import re
import tomllib

import pytest

import kinoloom
from kinoloom.app.runs import training
from kinoloom.core.errors import InputError
from kinoloom.core.machine import GIB, Machine
from kinoloom.engine.cache import sizing
from kinoloom.engine.forecast import peak
from kinoloom.engine.forecast.demands import Demands
from kinoloom.families.base import CODEC, TEXT
from kinoloom.families.wan.family import Wan
from tests.engine.forecast.jobs import real_recipe
from tests.real_size import releases
from tests.support import metrics, write_clips, write_recipe

TINY = Machine(GIB // 4)
"""Smaller than the process itself."""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusal")
    return write_recipe(folder, write_clips(folder / "clips", 2), train={"steps": 1})


@pytest.fixture(scope="module")
def run(recipe):
    return kinoloom.train(recipe)


def test_a_released_model_is_refused_with_settings_that_then_fit(tmp_path, pretend, monkeypatch):
    recipe = real_recipe(tmp_path, "wan-1.3b", (128, 128), 9)
    pretend(Machine(5 * GIB))
    monkeypatch.setattr(Wan, "encoder", lambda *_: pytest.fail("an encoder's files were asked for"))
    with pytest.raises(InputError, match=r"The train phase needs \d\.\d GiB of host memory, of 5\.0 GiB") as refusal:
        kinoloom.train(recipe)
    remedy = re.search(r"It fits with (.*swap_blocks=\d+.*)\. To go on", str(refusal.value))[1].split()
    assert kinoloom.plan(recipe, *remedy)["phases"]["train"]["host_bytes"] < 5 * GIB


@pytest.mark.parametrize(
    ("command", "phase"),
    [
        (lambda recipe, run, *more: kinoloom.fill_cache(recipe, *more), "cache"),
        (lambda recipe, run, *more: kinoloom.train(recipe, f"output={run}-other", *more), "train"),
        (lambda recipe, run, *more: kinoloom.sample(run, *more, prompt="a cat", out=run / "cat.mp4"), "sample"),
        (lambda recipe, run, *more: kinoloom.evaluate(run, *more, items=recipe.parent / "clips"), "sample"),
    ],
    ids=["cache", "train", "sample", "eval"],
)
def test_each_command_refuses_unless_told_to_go_on(recipe, run, pretend, command, phase):
    pretend(TINY)
    with pytest.raises(InputError, match=f"The {phase} phase needs .* No settings fit.* train.check_memory=false"):
        command(recipe, run)
    assert command(recipe, run, "train.check_memory=false")


def test_encoders_that_a_full_disk_keeps_in_memory_are_forecast(recipe, tmp_path, monkeypatch, capsys):
    def refuse(recipe, family, draws, *_, **__):
        live.append(Demands.of(recipe, family, draws).live)

    live = []
    monkeypatch.setattr(training, "refuse_what_cannot_fit", refuse)
    monkeypatch.setattr(sizing, "forecast_bytes", lambda *_: 1e18)
    kinoloom.train(recipe, f"output={tmp_path / 'run'}")
    assert live == [set(), {CODEC, TEXT}]
    assert "too full to cache ahead" in capsys.readouterr().err


def test_a_finished_run_is_not_refused_and_a_resumed_one_is_offered_nothing_lossy(recipe, run, pretend):
    pretend(TINY)
    assert len(metrics(kinoloom.train(recipe))) == 1
    with pytest.raises(InputError, match=r"^The train phase .* No settings that this run may change"):
        kinoloom.train(recipe, "train.steps=2")


def test_a_close_fit_goes_on_with_a_warning(recipe, tmp_path, pretend, capsys):
    pretend(Machine(round(1.02 * kinoloom.plan(recipe)["phases"]["train"]["host_bytes"])))
    assert len(metrics(kinoloom.train(recipe, f"output={tmp_path}"))) == 1
    assert "That leaves little to spare" in capsys.readouterr().err


def test_a_small_model_is_not_traced(recipe, tmp_path, pretend, monkeypatch):
    pretend(Machine(4 * GIB))
    monkeypatch.setattr(peak, "trace", lambda *_, **__: pytest.fail("it was traced"))
    assert len(metrics(kinoloom.train(recipe, f"output={tmp_path}"))) == 1


@pytest.mark.slow
def test_init_writes_settings_that_fit_this_machine(tmp_path, pretend):
    pretend(Machine(5 * GIB))
    weights = releases.make("wan-1.3b", tmp_path / "weights")["path"]
    recipe = kinoloom.init(write_clips(tmp_path / "clips", 2), model="wan", path=weights, out=tmp_path / "a.toml")
    assert tomllib.loads(recipe.read_text())["train"]["swap_blocks"] > 0
    assert "# to fit this machine" in recipe.read_text()
    assert max(each["host_bytes"] for each in kinoloom.plan(recipe)["phases"].values()) < 5 * GIB
