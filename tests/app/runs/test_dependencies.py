"""Every command that loads or exports weights notices when something that a checkpoint stands on has changed."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load, save

import kinoloom
from kinoloom.app.runs.trained import Trained
from kinoloom.engine.cache import hashes
from kinoloom.engine.weights import checksums
from kinoloom.tools.export.metadata import read_header
from tests.app.runs.conftest import QUICK
from tests.miniatures import wan
from tests.support import write_clips, write_recipe

WEIGHTS = "diffusion_pytorch_model.safetensors"
COMMANDS = {
    "resume": lambda run, *more: kinoloom.train(run / "recipe.toml", "train.steps=3", *more),
    "sample": lambda run, *more: kinoloom.sample(run, *more, prompt="a", image=image(run), out=run / "a.mp4"),
    "eval": lambda run, *more: kinoloom.evaluate(run, *more, videos=0),
    "export": lambda run, *more: kinoloom.export_weights(run, *more, format="diffusers", out=run / "lora"),
    "merge": lambda run, *more: kinoloom.export_weights(run, *more, format="diffusers", out=run / "all", merge=True),
    "continue": lambda run: kinoloom.train(run / "recipe.toml", f"output={run}-2", f"model.path={run}"),
    "branch": lambda run: kinoloom.train(
        run / "recipe.toml", f"output={run}-3", f"train.branch_from={run}", "train.steps=3"
    ),
}


def image(run):
    return run.parents[1] / "clips/0.mp4"


def train_wan(folder, variant, **tables):
    model, clips = wan.make(folder / "model", variant), write_clips(folder / "clips", 2)
    data = {"fps": 24, "tasks": {variant.rpartition("-")[2]: 1}}
    return kinoloom.train(write_recipe(folder, clips, data=data, model=model, train=QUICK, lora={"rank": 2}, **tables))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A LoRA on a model that has an image encoder."""
    return train_wan(tmp_path_factory.mktemp("wan"), "2.1-i2v")


@pytest.fixture
def model(run):
    return run.parents[1] / "model"


@contextmanager
def edited(file, edit):
    before = file.read_bytes()
    file.write_bytes(edit(before))
    try:
        yield
    finally:
        file.write_bytes(before)


def last_value_changed(content):
    """One number at the end of the largest tensor, where a hash of each tensor's start would miss it."""
    tensors = load(content)
    max(tensors.values(), key=lambda each: each.numel()).view(-1)[-1] += 1
    return save(tensors)


def retrained(content):
    return save({name: tensor + 0.01 for name, tensor in load(content).items()})


def with_values(**values):
    return lambda content: json.dumps(json.loads(content) | values).encode()


def unlisted(content):
    """A manifest as the first release wrote it."""
    return json.dumps({key: value for key, value in json.loads(content).items() if key != "dependencies"}).encode()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_replaced_base_is_refused(command, run, model):
    with (
        edited(model / "transformer" / WEIGHTS, last_value_changed),
        pytest.raises(kinoloom.InputError, match="differ: the weights of transformer"),
    ):
        COMMANDS[command](run)


@pytest.mark.parametrize("command", COMMANDS)
def test_an_older_checkpoint_is_checked_on_what_it_recorded(command, run, model):
    with (
        edited(run / "checkpoints/step-00000002/checkpoint.json", unlisted),
        edited(model / "transformer" / WEIGHTS, retrained),
        pytest.raises(kinoloom.InputError, match="weights"),
    ):
        COMMANDS[command](run)


@pytest.mark.parametrize("command", ["resume", "sample", "eval"])
def test_a_replaced_image_encoder_is_refused(command, run, model):
    with (
        edited(model / "image_encoder/model.safetensors", retrained),
        pytest.raises(kinoloom.InputError, match="differ: the vision encoder"),
    ):
        COMMANDS[command](run)


@pytest.mark.parametrize("command", ["continue", "branch"])
@pytest.mark.slow
def test_a_new_run_may_take_another_encoder_and_is_told(command, run, model, capsys):
    with edited(model / "image_encoder/model.safetensors", retrained):
        shutil.rmtree(COMMANDS[command](run))
    assert "the vision encoder" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["resume", "sample", "export"])
def test_an_edited_config_is_refused(command, run, model):
    with (
        edited(model / "transformer/config.json", with_values(eps=0.01)),
        pytest.raises(kinoloom.InputError, match=r"transformer.eps \(1e-06 → 0.01\)"),
    ):
        COMMANDS[command](run)


@pytest.mark.slow
def test_an_edited_boundary_ratio_is_refused(tmp_path):
    run = train_wan(tmp_path, "2.2-t2v")
    with edited(tmp_path / "model/model_index.json", with_values(boundary_ratio=0.5)):
        for command in ("resume", "eval"):
            with pytest.raises(kinoloom.InputError, match=r"boundary_ratio \(0.875 → 0.5\)"):
                COMMANDS[command](run)


def test_no_key_of_the_model_turns_the_check_off(run, model):
    with edited(model / "transformer" / WEIGHTS, last_value_changed):
        for override in (f"model.path={model}", f"model.vae={model / 'vae'}", "model.vae_tile=256"):
            with pytest.raises(kinoloom.InputError, match="the weights of transformer"):
                COMMANDS["export"](run, override)


def test_a_base_counts_by_its_values_and_another_that_is_asked_for_gets_a_warning(run, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "moved")
    file = copy / "transformer" / WEIGHTS
    file.write_bytes(save(load(file.read_bytes()), {"saved": "again"}))
    assert COMMANDS["export"](run, f"model.path={copy}")["warnings"] == []
    file.write_bytes(last_value_changed(file.read_bytes()))
    (warning,) = COMMANDS["merge"](run, f"model.path={copy}")["warnings"]
    assert "the weights of transformer" in warning


def test_a_lora_is_exported_without_its_base_and_says_so(run, model):
    with edited(model / "transformer" / WEIGHTS, lambda content: b""):
        result = COMMANDS["export"](run)
    assert result["warnings"][0].startswith("The base model was not compared")
    assert read_header(Path(result["paths"][0]))["kinoloom.step"] == "2"


@pytest.mark.slow
def test_a_large_base_is_hashed_once_until_it_changes(run, model, monkeypatch):
    calls, compute = [], checksums.checksums
    monkeypatch.setattr(hashes, "_WORTH_REMEMBERING", 1)
    monkeypatch.setattr(checksums, "checksums", lambda tensors: calls.append(1) or compute(tensors))
    later = COMMANDS["continue"](run)
    for each, command in ((later, "export"), (run, "merge"), (run, "sample")):
        COMMANDS[command](each)
    shutil.rmtree(later)
    assert len(calls) == 1
    with edited(model / "transformer" / WEIGHTS, last_value_changed), pytest.raises(kinoloom.InputError):
        COMMANDS["export"](run)


@pytest.fixture
def child(recipe):
    """A LoRA over an earlier run's whole weights."""
    kinoloom.train(recipe, "output=runs/base")
    return kinoloom.train(recipe, "model.path=runs/base", "lora.rank=2")


def test_inherited_weights_that_are_changed_or_gone_are_refused(child):
    (file,) = child.glob("inherited/*/*.safetensors")
    with edited(file, last_value_changed), pytest.raises(kinoloom.InputError, match="inherited has been changed"):
        COMMANDS["merge"](child)
    shutil.rmtree(child / "inherited")
    for command in COMMANDS.values():
        with pytest.raises(kinoloom.InputError, match="inherited is missing"):
            command(child)
    with edited(child / "checkpoints/step-00000002/checkpoint.json", unlisted):
        for command in ("resume", "merge"):
            with pytest.raises(kinoloom.InputError, match="inherited is missing"):
                COMMANDS[command](child)


@pytest.mark.slow
def test_an_older_run_that_continued_a_lora_needs_no_inherited_weights(recipe):
    kinoloom.train(recipe, "output=runs/base", "lora.rank=2")
    run = kinoloom.train(recipe, "model.path=runs/base", "lora.rank=2")
    with edited(run / "checkpoints/step-00000002/checkpoint.json", unlisted):
        assert COMMANDS["export"](run)["warnings"] == []


def test_a_checkpoint_lists_its_base_configs_and_every_encoder(run):
    listed = Trained.open(run).run.checkpoints.at(2).manifest["dependencies"]
    names = {key for key in listed if not key.startswith("config.")}
    assert names == {"base.transformer", "encoders.vae", "encoders.text", "encoders.vision", "inherited"}
    assert listed["config.transformer.num_layers"] == 2
