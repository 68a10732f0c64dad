"""An override given to `sample`, `eval` or `export` is honoured, or gets a warning."""

import json
import re
import shutil
from pathlib import Path

import pytest

import kinoloom
from kinoloom.tools.export.metadata import read_header
from tests.app.runs.conftest import QUICK
from tests.support import write_clips, write_recipe


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overrides")
    tables = {"model": {"blocks": 1, "heads": 1}, "train": QUICK, "lora": {"rank": 2}, "eval": {"window_count": 2}}
    return kinoloom.train(write_recipe(folder, write_clips(folder / "clips", 8), data={"held_out": 0.4}, **tables))


def ignored(messages):
    return re.findall(r"The override of (\S+) has no effect", messages)


def test_sample_names_each_key_that_it_does_not_read(run, tmp_path, capsys):
    unread = "seed=42", "lora.alpha=64", "data.0.frames=[5]", "data.trigger=ohwx", "train.steps=9", "sampling.shift=2"
    kinoloom.sample(
        run, *unread, "sampling.guidance=3", "train.precision=float32", prompt="a", shift=3, out=tmp_path / "a.mp4"
    )
    said = capsys.readouterr().err
    assert ignored(said) == ["seed", "lora.alpha", "data.frames", "data.trigger", "train.steps", "sampling.shift"]
    for flag in ("--seed", "--strength", "--frames"):
        assert f"use {flag}." in said


def test_sample_names_each_flag_that_another_makes_idle(run, tmp_path, capsys):
    flags = {"prompt": "a", "negative_prompt": "blurry", "strength": 2, "out": tmp_path / "a.mp4"}
    kinoloom.sample(run, **flags)
    assert "no effect" not in capsys.readouterr().err
    kinoloom.sample(run, **flags, step=0, guidance=1)
    assert re.findall(r"(--\S+) has no effect", capsys.readouterr().err) == ["--strength", "--negative-prompt"]


def test_evaluation_makes_its_videos_again_once_a_stacked_adapter_is_replaced(run, tmp_path):
    adapter = tmp_path / "style.safetensors"

    def video():
        result = kinoloom.evaluate(run, f"sampling.loras=['{adapter}']", videos=1, name="stacked")
        return (run / "eval/stacked" / result["cells"][0]["file"]).read_bytes()

    with pytest.raises(kinoloom.InputError, match=r"style\.safetensors does not exist"):
        video()
    kinoloom.export_weights(run, format="kohya", out=adapter)
    before = video()
    kinoloom.export_weights(run, format="kohya", out=adapter, strength=30)
    assert video() != before


def test_an_export_describes_what_was_trained_whatever_is_overridden(run, tmp_path, capsys):
    overrides = "lora.rank=64", "data.trigger=ohwx", "train={learning_rate=1.0}"
    (plain,), (other,) = (
        kinoloom.export_weights(run, *each, format="kohya", out=tmp_path / f"{len(each)}.safetensors")["paths"]
        for each in ((), overrides)
    )
    assert ignored(capsys.readouterr().err) == ["lora.rank", "data.trigger", "train"]
    header = read_header(Path(other))
    assert json.loads(header["kinoloom.recipe"])["lora"]["rank"] == 2
    assert header["kinoloom.recipe"] == read_header(Path(plain))["kinoloom.recipe"]


def test_checkpoints_that_have_moved_are_found_by_every_command(run, tmp_path, capsys):
    moved = f"train.checkpoints={shutil.move(run / 'checkpoints', tmp_path / 'moved')}"
    try:
        assert kinoloom.export_weights(run, moved, format="kohya", out=tmp_path / "a.safetensors")["step"] == 2
        assert kinoloom.sample(run, moved, prompt="a", step=1, out=tmp_path / "a.mp4")[0].exists()
        assert [each["step"] for each in kinoloom.evaluate(run, moved, videos=0, all_steps=True)["losses"]] == [1, 2]
    finally:
        shutil.move(tmp_path / "moved", run / "checkpoints")
    assert not ignored(capsys.readouterr().err)
    with pytest.raises(kinoloom.InputError, match="empty"):
        kinoloom.export_weights(run, f"train.checkpoints={tmp_path / 'empty'}", format="kohya", out=tmp_path / "b")


def test_clips_that_were_trained_on_are_not_called_held_out(run, capsys):
    assert kinoloom.evaluate(run, "data.held_out=0.3", videos=0)["held_out"] is True
    result = kinoloom.evaluate(run, "data.held_out=0.9", "train.learning_rate=1", videos=0)
    assert result["held_out"] is False
    said = capsys.readouterr().err
    assert "but the run trained on" in said
    assert ignored(said) == ["train.learning_rate"]


@pytest.mark.slow
def test_nor_are_those_that_an_earlier_run_was_trained_on(run, tmp_path, capsys):
    more = f"model.path={run}", "data.held_out=0.9", "train.steps=1"
    later = kinoloom.train(run / "recipe.toml", f"output={tmp_path / 'later'}", *more)
    assert "the run that this one starts from trained on" in capsys.readouterr().err
    assert kinoloom.evaluate(later, videos=0)["held_out"] is False
