"""The files that a run writes at each save, the exports of several steps, and the checkpoints that it keeps."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kinoloom
from kinoloom.app.cli import main
from kinoloom.engine.checkpoint.run import Run
from kinoloom.tools.export.exporter import Exporter
from kinoloom.tools.export.staging import exported_step
from tests.app.runs.conftest import QUICK
from tests.miniatures import wan
from tests.support import write_clips, write_recipe


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def pairs(*steps):
    return [f"low_key-{step}-{expert}_noise.safetensors" for step in steps for expert in ("high", "low")]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """The recipe and run of a two-expert LoRA that keeps steps 2 and 3. Its name holds that of an expert."""
    folder = tmp_path_factory.mktemp("experts")
    tables = {"train": QUICK | {"steps": 3, "keep": 2}, "lora": {"rank": 2, "export": "comfyui"}}
    model, clips = wan.make(folder / "wan", "2.2-t2v"), write_clips(folder / "clips", 2)
    recipe = write_recipe(folder, clips, name="low_key", data={"fps": 24}, model=model, **tables)
    return recipe, kinoloom.train(recipe)


def test_each_save_writes_the_pair_that_export_would_and_none_is_pruned(experts, tmp_path, capsys):
    _, run = experts
    assert (Run(run).checkpoints.steps(), names(run / "loras")) == ([2, 3], pairs(1, 2, 3))
    main(["export", str(run), "--format", "comfyui", "--out", str(tmp_path), "--step", "3", "--step", "2"])
    assert "steps 2, 3" in capsys.readouterr().out
    assert names(tmp_path) == pairs(2, 3)
    for name in pairs(2, 3):
        torch.testing.assert_close(load_file(run / "loras" / name), load_file(tmp_path / name), rtol=0, atol=0)
    result = kinoloom.export_weights(run, format="comfyui", out=tmp_path, all_steps=True)
    assert (result["steps"], result["checked"], sorted(result["replaced"].values())) == ([2, 3], True, [2, 2, 3, 3])


def test_a_missing_step_or_a_single_file_is_refused_before_any_is_written(experts, tmp_path):
    with pytest.raises(kinoloom.InputError, match="no checkpoint of step 4"):
        kinoloom.export_weights(experts[1], format="comfyui", out=tmp_path, step=[2, 4])
    with pytest.raises(kinoloom.InputError, match="name a folder"):
        kinoloom.export_weights(experts[1], format="comfyui", out=tmp_path / "a.safetensors", all_steps=True)
    assert not names(tmp_path)


def test_what_a_kill_left_unwritten_is_made_good_by_a_finished_run(experts):
    recipe, run = experts
    lost, whole = run / "loras" / pairs(3)[1], run / "loras" / pairs(2)[0]
    before, untouched = load_file(lost), whole.stat().st_mtime_ns
    lost.unlink()
    (run / "loras/.abc.partial").mkdir()
    kinoloom.train(recipe)
    assert (names(run / "loras"), whole.stat().st_mtime_ns) == (pairs(1, 2, 3), untouched)
    torch.testing.assert_close(load_file(lost), before, rtol=0, atol=0)


def test_one_step_says_what_it_replaces_and_a_kill_leaves_no_mismatched_pair(experts, tmp_path, capsys, monkeypatch):
    command, replace = ["export", str(experts[1]), "--format", "comfyui", "--out", str(tmp_path)], Path.replace
    main([*command, "--step", "2"])
    main(command)
    assert "low_noise.safetensors (it replaces an earlier export, of step 2)" in capsys.readouterr().out

    def killed_at_the_second(path, target):
        if Path(target) == tmp_path / "low_noise.safetensors":
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", killed_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        kinoloom.export_weights(experts[1], format="comfyui", out=tmp_path, step=2)
    assert list(map(exported_step, tmp_path.iterdir())) == [2]


def test_the_other_experts_old_file_gets_a_warning(experts, tmp_path):
    recipe, run = experts
    kinoloom.export_weights(run, format="comfyui", out=tmp_path / "pair")
    high = kinoloom.train(recipe, "model.trains=high", f"output={tmp_path / 'high'}", "train.steps=1")
    assert names(high / "loras") == ["high-1-high_noise.safetensors"]
    (warning,) = kinoloom.export_weights(high, format="comfyui", out=tmp_path / "pair")["warnings"]
    assert "low_noise.safetensors is left from an earlier export, of step 3" in warning


def test_a_failed_export_costs_no_training_and_is_written_at_the_next_start(recipe, capsys, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Exporter, "adapter", full)
        run = kinoloom.train(recipe, "lora.rank=2", "lora.export=diffusers")
    assert "Step 2 is saved, but lora.export could not write its files" in capsys.readouterr().err
    kinoloom.train(recipe, "lora.rank=2", "lora.export=diffusers", "lora.export_dtype=float16", "train.steps=3")
    assert names(run / "loras") == [f"recipe-{step}.safetensors" for step in (1, 2, 3)]
    assert {each.dtype for each in load_file(run / "loras/recipe-3.safetensors").values()} == {torch.float16}


def test_a_format_that_cannot_hold_the_adapter_is_refused_before_training(recipe):
    with pytest.raises(kinoloom.InputError, match="does not hold a dora"):
        kinoloom.train(recipe, "lora.method=dora", "lora.export=kohya")


def test_the_forecast_counts_the_export_on_the_host(experts):
    def host(*overrides):
        return kinoloom.plan(experts[0], "lora.rank=4096", *overrides, memory=80)["phases"]["train"]["host_bytes"]

    assert host() > host("lora.export=")


def test_a_forgotten_keep_deletes_nothing_and_a_lower_one_says_so(recipe, capsys):
    checkpoints = Run(kinoloom.train(recipe, "train.keep=all", "train.steps=4")).checkpoints
    kinoloom.train(recipe, "train.steps=5")
    assert "goes on with train.keep=all" in capsys.readouterr().err
    assert checkpoints.steps() == [1, 2, 3, 4, 5]
    kinoloom.train(recipe, "train.steps=6", "train.keep=2")
    assert "train.keep=2 takes the place of train.keep=all" in capsys.readouterr().err
    assert checkpoints.steps() == [5, 6]
