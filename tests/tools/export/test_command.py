"""`kinoloom export` on runs that were really trained."""

import json

import pytest
import torch
from safetensors.torch import load_file

from kinoloom import InputError, export_weights, train
from kinoloom.app.cli import main
from kinoloom.app.recipe import load_recipe
from kinoloom.app.runs.trained import Trained
from kinoloom.core.workers import Ranks
from kinoloom.engine.weights.adapter_files import read_adapter
from kinoloom.engine.weights.deltas import stack
from kinoloom.tools.export.metadata import origin, read_header
from tests.support import write_clips, write_recipe
from tests.tools.export.deltas import updates


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A full run and a LoRA, and a LoRA over each."""
    folder = tmp_path_factory.mktemp("runs")
    clips = write_clips(folder / "clips", 2)
    steps = {"steps": 2, "save_every": 1, "warmup_steps": 0, "optimizer": "adamw", "ema": 0.5, "learning_rate": 0.01}
    for name, tables in {
        "full": {},
        "lora": {"lora": {"rank": 2, "alpha": 3}},
        "over-full": {"lora": {"rank": 2}, "model": {"path": "runs/full"}},
        "over-lora": {"lora": {"rank": 1, "alpha": 2}, "model": {"path": "runs/lora"}},
    }.items():
        train(write_recipe(folder, clips, name=name, data={"trigger": "ohwx"}, train=steps, **tables))
    return folder / "runs"


def trained(run, step=None, **options):
    opened = Trained.open(run, step=step)
    return opened.family, opened.deltas(Ranks(), **options)


def assert_holds(folder, family, deltas):
    stored = load_file(folder / "transformer/diffusion_pytorch_model.safetensors")
    expected = {name.removeprefix("transformer."): each for name, each in stack(family.weights(), deltas)}
    torch.testing.assert_close(stored, expected, atol=0, rtol=0)


def test_the_command_prints_the_difference_and_records_the_origin(runs, tmp_path, capsys):
    file = tmp_path / "walk.safetensors"
    arguments = ["export", str(runs / "lora"), "--format", "comfyui", "--out", str(file), "--dtype", "bfloat16"]
    main(arguments)
    printed = capsys.readouterr().out
    main([*arguments, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert 0 < result["difference"] < 1e-2
    assert f"relative difference is {result['difference']:.1e}" in printed
    assert result["paths"] == [str(file)]
    assert {each.dtype for name, each in load_file(file).items() if "lora_" in name} == {torch.bfloat16}

    header = read_header(file)
    facts = [header[key] for key in ("kinoloom.base_model", "kinoloom.step", "modelspec.trigger_phrase")]
    assert facts == ["nano", "2", "ohwx"]
    assert json.loads(header["kinoloom.recipe"])["lora"]["alpha"] == 3
    assert str(runs.parent.name) not in json.dumps(header)
    (tmp_path / "plain").touch()
    assert file.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_the_header_has_no_secret_and_no_place(miniature):
    family = miniature("wan")
    data = {"source": "https://me:hunter2@host/x.tar?sig=hunter2", "shards": ["s3://hunter2/a", "hunter2"], "fps": 24}
    data |= {"credentials": "hunter2.json", "endpoint": "https://hunter2", "disk_cache": "hunter2"}
    recipe = {
        "output": "hunter2",
        "model": family.settings.to_dict(),
        "data": [data],
        "lora": {"path": "hunter2"},
        "train": {"checkpoints": "s3://hunter2", "exclude": [{"clip": "/hunter2.mp4"}, {"clip": "a.mp4"}]},
        "validation": {"prompts": [{"image": "hunter2.png", "controls": {"edge": "hunter2.mp4"}}]},
    }
    header = origin(family, load_recipe(recipe), [], 1, ema=False)
    shared = json.loads(header["kinoloom.recipe"])
    assert shared["data"][0]["fps"] == 24
    assert shared["train"]["exclude"] == [{"from_step": 1}, {"clip": "a.mp4", "from_step": 1}]
    assert "hunter2" not in json.dumps(header)
    assert "/" not in json.dumps(header)
    assert family.settings.path.endswith("/" + header["kinoloom.base_model"])


@pytest.mark.parametrize(("step", "ema"), [(None, False), (None, True), (1, False)])
def test_whole_weights_are_those_of_the_chosen_step_or_average(step, ema, runs, tmp_path):
    result = export_weights(runs / "full", format="diffusers", out=tmp_path, step=step, ema=ema)
    assert (result["step"], result["difference"]) == (step or 2, 0)
    assert_holds(tmp_path, *trained(runs / "full", step, ema=ema))


def test_a_lora_over_a_lora_is_stacked_into_one(runs, tmp_path):
    export_weights(runs / "over-lora", format="kohya", out=tmp_path, strength=0.5)
    family, deltas = trained(runs / "over-lora")
    lower, upper = map(updates, deltas)
    expected = {name: lower[name] + upper[name] / 2 for name in upper}
    torch.testing.assert_close(updates(read_adapter(tmp_path, family)), expected, atol=1e-7, rtol=1e-4)


def test_a_run_of_higher_rank_starts_from_an_export(runs, tmp_path):
    (file,) = export_weights(runs / "lora", format="comfyui", out=tmp_path / "walk.safetensors")["paths"]
    still = {"steps": 1, "optimizer": "adamw", "learning_rate": 1e-12}
    train(write_recipe(runs.parent, runs.parent / "clips", name="again", train=still, lora={"rank": 4, "path": file}))
    (before,), (after,) = (trained(runs / name)[1] for name in ("lora", "again"))
    torch.testing.assert_close(updates(after), updates(before), atol=1e-7, rtol=1e-4)


def test_a_lora_over_whole_weights_is_never_passed_off_as_fitting_the_base(runs, tmp_path):
    run = runs / "over-full"
    with pytest.raises(InputError, match="does not fit the base model"):
        export_weights(run, format="diffusers", out=tmp_path)
    assert not list(tmp_path.iterdir())
    family, deltas = trained(run)
    export_weights(run, format="diffusers", out=tmp_path / "merged", merge=True)
    export_weights(run, format="diffusers", out=tmp_path / "below", merge=True, step=0)
    export_weights(run, format="diffusers", out=tmp_path / "alone", alone=True)
    assert_holds(tmp_path / "merged", family, deltas)
    assert_holds(tmp_path / "below", family, deltas[:1])
    torch.testing.assert_close(updates(read_adapter(tmp_path / "alone", family)), updates(deltas[1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx"}, "no such format"),
        ({"dtype": "int8"}, "use one of float32"),
        ({"strength": 0}, "other than 0"),
        ({"strength": 2}, "this checkpoint has none"),
        ({"merge": True, "alone": True}, "give one of them"),
        ({"out": "s3://bucket/walk"}, "is a URL"),
        ({"step": 7}, "no checkpoint of step 7"),
    ],
)
def test_bad_options_are_refused(options, message, runs, tmp_path):
    with pytest.raises(InputError, match=message):
        export_weights(runs / "full", **{"format": "native", "out": tmp_path} | options)
