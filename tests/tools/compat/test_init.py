"""`init` writes a recipe that fits the data, and those in recipes/ are valid."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from kinoloom import InputError, init, scan, train
from kinoloom.app.recipe import load_recipe
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.index.scanner import Scanner
from kinoloom.families import FAMILIES
from tests.support import metrics, write_clip, write_clips, write_manifest

RECIPES = sorted((Path(__file__).parents[3] / "recipes").glob("*.toml"))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(*arguments, **options):
    return tomllib.loads(init(*arguments, **options).read_text())


def test_the_recipe_for_nano_trains_as_written(tmp_path, capsys):
    recipe = init(write_clips(tmp_path / "clips", 3), out="jobs/first.toml")
    assert "kinoloom train jobs/first.toml" in capsys.readouterr().err
    assert tomllib.loads(recipe.read_text())["data"][0]["source"] == "../clips"
    run = train(recipe, "train.steps=1", "cache.workers=0", "sampling.steps=1")
    assert len(metrics(run)) == 1
    assert len(list(run.glob("samples/**/*.mp4"))) == 3 * 2  # before the step, and after it


@pytest.mark.parametrize("family", [name for name in FAMILIES.names() if name != "nano"])
def test_a_large_family_gets_its_weights_and_a_lora_with_no_network(tmp_path, family):
    recipe = init(write_clips(tmp_path / "clips", 2), model=family)
    settings = load_recipe(recipe)
    assert settings.lora
    assert "/" in settings.model.path
    assert settings.data[0].resolution == (32, 32)
    assert len(recipe.read_text().splitlines()) < 25


@pytest.mark.parametrize(
    ("lengths", "frames"),
    [([60, 60, 60], [49]), ([60, 60, 42], [41]), ([60, 60, 22], [21, 49]), ([60, 60, 3], [49]), ([10, 11, 60], [9])],
)
def test_lengths_leave_out_few_clips(tmp_path, lengths, frames):
    for number, length in enumerate(lengths):
        write_clip(tmp_path / f"clips/{number}.mp4", number, "a clip", frames=length)
    assert written("clips", model="hunyuan15")["data"][0]["frames"] == frames


def test_slow_and_small_footage_is_neither_sped_up_nor_enlarged(tmp_path):
    for number, size in enumerate([(100, 50), (100, 50), (40, 36)]):
        write_clip(tmp_path / f"clips/{number}.mp4", number, "a clip", size=size, fps=12)
    data = written("clips", model="hunyuan15")["data"][0]
    assert data == {"source": "clips", "resolution": [96, 48], "upscale": False, "fps": 12, "frames": [9]}


def test_tasks_are_those_that_the_rows_hold_inputs_for(tmp_path):
    manifest = write_manifest(tmp_path / "clips", 4)
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    del rows[0]["references"], rows[1]["references"], rows[1]["source_video"]
    manifest.write_text("\n".join(map(json.dumps, rows)))
    assert written(manifest, model="omniweaving")["data"][0]["tasks"] == {"tiv2v": 0.5, "v2v": 0.25, "t2v": 0.25}
    assert "tasks" not in written(manifest, model="hunyuan15", force=True)["data"][0]


def test_awkward_captions_stay_text_and_absent_ones_get_a_default(tmp_path):
    write_clip(tmp_path / "odd/a.png", 0, 'a "cat" \\ # [lora]\nrank = 1', frames=1)
    assert written("odd")["validation"]["prompts"] == ['a "cat" \\ # [lora] rank = 1']
    write_clip(tmp_path / "bare/a.mp4", 0)
    assert [clip["status"] for clip in scan(init("bare", force=True))["clips"]] == ["used"]


def test_a_single_file_becomes_the_transformer_and_the_hub_may_be_out_of_reach(tmp_path, capsys):
    write_clip(tmp_path / "clips/a.mp4", 0, "a clip", frames=30)
    save_file({"patch_embedding.weight": np.zeros((1, 16, 1, 2, 2), np.float32)}, tmp_path / "dit.safetensors")
    model = written("clips", model="wan", path="dit.safetensors")["model"]
    assert model == {"family": "wan", "transformer": "dit.safetensors"}
    assert "assumes the usual wan model" in capsys.readouterr().err


def test_a_musubi_config_brings_its_own_sizes(tmp_path):
    write_clips(tmp_path / "clips", 2)
    Path("set.toml").write_text('[[datasets]]\nvideo_directory = "clips"\nresolution = 32\ntarget_frames = [5]')
    assert written("set.toml")["data"] == [{"source": "set.toml"}]


def test_nothing_is_written_or_replaced_on_a_refusal(tmp_path):
    write_clips(tmp_path / "clips", 1)
    (tmp_path / "empty").mkdir()
    Path("mine.toml").write_text("# mine")
    for source, options, fault in (
        ("clips", {"out": "mine.toml"}, "--force"),
        ("clips", {"model": "sora"}, "not a family"),
        ("clips", {"model": "hunyuan15", "path": "./absent"}, "does not exist"),
        ("clips", {"ranks": 8}, "--from"),
        ("absent", {}, "does not exist"),
        ("empty", {}, "no usable clip"),
    ):
        with pytest.raises(InputError, match=fault):
            init(source, **options)
    assert [(path.name, path.read_text()) for path in tmp_path.glob("*.toml")] == [("mine.toml", "# mine")]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """One row, long enough for every recipe, that serves every task."""
    folder = tmp_path_factory.mktemp("rows")
    video, image = write_clip(folder / "a.mp4", 0, frames=150).name, write_clip(folder / "a.png", 1, frames=1).name
    row = {"video": video, "caption": "a", "source_video": video, "references": [image]}
    (folder / "rows.jsonl").write_text(json.dumps(row))
    return folder / "rows.jsonl"


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_shipped_recipe_is_valid_and_suits_its_family(path, rows, tmp_path):
    recipe = load_recipe(path, [f"data.source={rows}"])
    family = FAMILIES[recipe.model.family]
    for data in recipe.data:
        assert set(data.tasks) <= set(family.tasks)
        assert all(frames == family.geometry.round_frames(frames) for frames in data.frames or ())
    assert Corpus.scan(recipe.data, family.geometry, Scanner(tmp_path)).pools()
    assert len(path.read_text().splitlines()) < 40
