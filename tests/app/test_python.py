"""The Python API: recipes in every form, results that match their declared types, and the manual's examples."""

import json
import logging
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest

import kinoloom
from kinoloom.app.commands import COMMANDS
from kinoloom.engine.checkpoint.run import Run
from tests.miniatures import hunyuan15
from tests.support import metrics, write_clip, write_clips, write_recipe
from tests.tools.curation.stages import write_walls

PAGE = Path(__file__).parents[2] / "docs/python.md"


def assert_matches(value, kind, seen):
    """Assert that `value` has exactly the declared type, and add to `seen` each (TypedDict, key) that it holds."""
    origin, parts = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        hints = get_type_hints(kind)
        assert type(value) is dict
        assert kind.__required_keys__ <= value.keys() <= hints.keys(), kind
        for key, each in value.items():
            seen.add((kind.__name__, key))
            assert_matches(each, hints[key], seen)
    elif origin in (Union, UnionType):
        assert parts[1:] == (NoneType,)
        assert_matches(value, NoneType if value is None else parts[0], seen)
    elif origin is Literal:
        assert value in parts
    elif origin is list:
        assert type(value) is list
        for each in value:
            assert_matches(each, parts[0], seen)
    elif origin is dict:
        assert type(value) is dict
        for key, each in value.items():
            assert_matches(key, parts[0], seen)
            assert_matches(each, parts[1], seen)
    elif kind is not Any:
        assert isinstance(value, int | float if kind is float else kind)


class Listener(kinoloom.Callback):
    def __init__(self, told):
        self.on_step = lambda value: told.append((kinoloom.StepMetrics, value))
        self.on_checkpoint = lambda value: told.append((kinoloom.SavedCheckpoint, value))
        self.on_held_out_loss = lambda value: told.append((kinoloom.HeldOutMetrics, value))
        self.on_validation = lambda value: told.append((kinoloom.ValidationVideos, value))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clips(tmp_path / "clips", 3)
    tables = {"train": {"steps": 1}, "sampling": {"steps": 1}, "validation": {"prompts": ["a square"]}}
    return write_recipe(tmp_path, "clips", data={"held_out": 0.3, "tasks": {"i2v": 1, "t2v": 1}}, **tables)


def test_real_results_have_the_declared_keys_and_types(file, tmp_path):
    """Every recipe here is a dict, so this also shows that each function takes one."""
    recipe, results = tomllib.loads(file.read_text()), []
    (tmp_path / "clips/empty.mp4").touch()
    write_clip(tmp_path / "one/a.mp4", 0, "a")
    for camera in ("left", "right"):
        write_clip(tmp_path / f"rig/videos/{camera}/a.mp4", 0)
    cameras = [{"name": name, "id": number} for number, name in enumerate(["left", "right"])]
    rig = recipe | {"data": [{"source": "rig", "resolution": [32, 32], "frames": [9], "rig": cameras}]}
    musubi = recipe | {"model": hunyuan15.make(tmp_path / "model"), "cache": {"path": "other", "workers": 0}}
    musubi["data"] = [{"source": "one", "resolution": [32, 32], "frames": [9]}]
    write_walls(tmp_path / "spliced/a.mp4", "red", "blue").with_suffix(".txt").write_text("a cut")
    heard = musubi | {"model": recipe["model"], "cache": {"path": "heard", "workers": 0}}
    heard |= {"output": "runs/heard", "validation": {}}
    heard["data"] = [musubi["data"][0] | {"source": "tones", "audio": True, "held_out": 0.5}]
    for number in range(2):
        write_clip(tmp_path / f"tones/{number}.mp4", number, "a tone", hertz=220)
    short_demo = "train.steps=1", "train.batch=1", "sampling.steps=1", "model.blocks=1", "validation.prompts="

    def call(function, *arguments, **options):
        results.append((get_type_hints(function)["return"], function(*arguments, **options)))

    call(kinoloom.scan, recipe)
    call(kinoloom.scan, rig)
    call(kinoloom.scan, "spliced", cuts=True)
    call(kinoloom.curate, "one", out="curated", captioner="none")
    call(kinoloom.scan, heard)
    call(kinoloom.fill_cache, heard)
    call(kinoloom.list_cache, heard)
    listener = Listener(results)
    listener.on_step = lambda value: None  # a step with several losses has a key for each, which no type can list
    call(kinoloom.evaluate, kinoloom.train(heard, callbacks=[listener]), videos=0)
    call(kinoloom.fill_cache, recipe)
    run = kinoloom.train(recipe, callbacks=[Listener(results)])
    for function in (kinoloom.list_cache, kinoloom.verify_cache, kinoloom.check):
        call(function, recipe)
    call(kinoloom.status, run)
    call(kinoloom.prune_cache, recipe, dry_run=True)
    call(kinoloom.export_cache, musubi, "musubi")
    call(kinoloom.import_cache, musubi, "musubi")
    call(kinoloom.evaluate, run, videos=1, task="i2v")
    call(kinoloom.export_weights, run, format="native", out="weights.safetensors")
    call(kinoloom.run_demo, *short_demo, "cache.workers=0", clips=2, videos=1)
    results.append((kinoloom.MemoryPlan, kinoloom.plan(recipe, memory=24, host_memory=64, gpu="H100")))
    results.append((kinoloom.StepPlan, kinoloom.plan(recipe, step=1)))

    seen = set()
    for kind, result in results:
        assert_matches(result, kind, seen)
        assert json.loads(json.dumps(result)).keys() == result.keys()
    kinds = [kind for name in kinoloom.__all__ if is_typeddict(kind := getattr(kinoloom, name))]
    declared = {(kind.__name__, key) for kind in kinds for key in kind.__annotations__}
    elsewhere = "mfu", "skipped", "expert", "slowest_rank", "slowest_rank_lag_seconds"  # a GPU, a NaN, Wan 2.2, ranks
    assert list(declared ^ seen ^ {("StepMetrics", key) for key in elsewhere}) == []


@pytest.mark.parametrize("form", [kinoloom.load_recipe, lambda file: tomllib.loads(file.read_text())])
def test_an_object_or_a_dict_does_what_its_file_does_with_overrides(file, form):
    recipe, change = form(file), "train.batch=3"
    assert kinoloom.load_recipe(recipe, change).to_dict() == kinoloom.load_recipe(file, change).to_dict()
    assert kinoloom.plan(recipe, change, step=2) == kinoloom.plan(file, change, step=2)
    assert kinoloom.scan(recipe, "data.frames=[5]") == kinoloom.scan(file, "data.frames=[5]") != kinoloom.scan(file)
    kinoloom.fill_cache(recipe, only="latents")
    assert kinoloom.list_cache(recipe) == kinoloom.list_cache(file)
    assert kinoloom.decode_entry(recipe, kinoloom.list_cache(file)["entries"][0]["key"], out="a.png").exists()
    assert Path(kinoloom.pack(recipe, "shards")).exists()
    assert recipe == form(file)


def test_pruning_spares_both_of_two_dicts_that_have_the_same_output(file):
    first = tomllib.loads(file.read_text())
    second = first | {"data": [first["data"][0] | {"frames": [5]}]}
    kinoloom.fill_cache(first)
    kinoloom.fill_cache(second)
    assert kinoloom.prune_cache(first, keep=[second], dry_run=True)["removed"] == []
    assert kinoloom.prune_cache(first, dry_run=True)["removed"] != []


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clips(tmp_path / "clips", 2)
    try:
        exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), {})
    finally:
        logging.getLogger("kinoloom").setLevel(logging.NOTSET)
    assert Run(tmp_path / "runs/first").checkpoints.steps() == [3]
    assert kinoloom.read_video("square.mp4").shape == (9, 32, 32, 3)
    assert len(metrics("runs/seed-2")) == 2
    assert len(metrics(kinoloom.train("runs/first/recipe.toml", "train.steps=4"))) == 4


def test_the_manual_lists_every_command():
    rows = re.findall(r"^\| `([a-z ]+)` \| `(\w+)\(", PAGE.read_text("utf-8"), re.MULTILINE)
    assert dict(rows) == {name: command.function for name, command in COMMANDS.items()}


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, kinoloom; assert 'train' in dir(kinoloom); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "pydantic", "av", "fsspec", "cyclopts"} & set(loaded)
