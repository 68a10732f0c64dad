"""A setting's mark decides what may change on resume, what `plan --step` shows, and what an export's header holds."""

import json
import re
import shutil

import pytest

import kinoloom
from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.app.runs.trained import Trained
from kinoloom.core.settings import LocationOrName, Settings
from kinoloom.core.settings.marks import Mark, declared_mark
from kinoloom.families import FAMILIES
from kinoloom.tools.export.metadata import read_header
from tests.support import metrics, write_clips, write_recipe

TEXTS = {"trigger": "https://example.com/a?style=1", "default_caption": "/imagine a cat"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marks")
    write_clips(folder / "clips", 2)
    (folder / "clips/0.txt").write_text("https://example.com/cat")
    model = {"family": "nano", "blocks": 1, "heads": 1}
    kinoloom.train(write_recipe(folder, "clips", data=TEXTS, model=model, lora={"rank": 1}, train={"steps": 1}))
    return folder


@pytest.fixture
def recipe(trained, tmp_path):
    """A moved copy of a finished run. Training it again checks its fingerprint, and loads no model."""
    return shutil.copytree(trained, tmp_path / "project") / "recipe.toml"


def losses(recipe, *overrides):
    return [sample["loss"] for sample in kinoloom.plan(recipe, *overrides, step=1)["samples"]]


def as_first_release(recipe, **listed):
    """Rewrite the checkpoint as the first release wrote it: with no version, and no text that looks like a path."""
    (path,) = recipe.parent.glob("runs/recipe/checkpoints/*/checkpoint.json")
    manifest = json.loads(path.read_text())
    del manifest["past_version"], manifest["past"]["data[0].trigger"], manifest["past"]["data[0].default_caption"]
    path.write_text(json.dumps(manifest | {"past": manifest["past"] | listed}))


def test_every_key_of_every_table_declares_its_mark():
    tables = [Recipe, *(FAMILIES[name].settings_type for name in FAMILIES.names())]
    for table in tables:
        tables.extend(table.tables().values())
    assert [
        (table, key) for table in tables for key, each in table.model_fields.items() if not declared_mark(each)
    ] == []


def test_an_unmarked_key_changes_a_step_and_so_does_a_name_in_place_of_a_path():
    class Table(Settings):
        depth: int = 1
        vae: LocationOrName = "owner/vae"
        branches: dict[str, LocationOrName]

    table = Table.parse({"branches": {"edge": "/edge", "depth": "owner/depth"}})
    assert table.marked(Mark.STEP) == {"depth": 1, "vae": "owner/vae", "branches": {"depth": "owner/depth"}}
    assert table.marked(Mark.LOCATION) == {"branches": {"edge": "/edge"}}


@pytest.mark.parametrize(
    "changes",
    [
        "data.retries=1 data.timeout_seconds=5 data.disk_cache=held train.micro_batch=1 sampling.steps=9",
        "data.window_stride=3 data.window_count=2 data.section_frames=9 data.min_window_seconds=1",
        "data.caption_type=vila_caption data.resolution_filter=gt720p data.view_keys=position data.max_skew_seconds=1",
        "train.final_rate_share=0.5 train.decay_steps=7",
        "data.context_frames=9 data.key_frame_indices=[1] data.control.edge=high train.condition_dropout.frames=1",
    ],
    ids=["speed", "window mode", "format", "schedule", "tasks"],
)
def test_a_change_with_no_effect_on_a_step_resumes_and_shows_the_logged_losses(recipe, changes):
    run = kinoloom.train(recipe, *changes.split())
    assert [losses(recipe, *changes.split())] == metrics(run, "sample_losses")[0]


@pytest.mark.parametrize(
    ("reader", "change"),
    [
        ("data.windows=slide", "data.window_stride=3"),
        ("train.schedule=cosine", "train.final_rate_share=0.5"),
        ("data.tasks={extend=1}", "data.context_frames=1"),
        ("data.tasks={key_frames_to_v=1}", "data.key_frame_indices=[1]"),
        ("data.tasks={i2v=1}", "train.condition_dropout.frames=1"),
    ],
)
def test_the_same_change_is_refused_where_something_reads_the_key(recipe, reader, change):
    kinoloom.train(recipe, reader, "output=new")
    assert None not in losses(recipe, reader, "output=new")
    assert losses(recipe, reader, change, "output=new") == [None, None]
    with pytest.raises(kinoloom.InputError, match=change.partition("=")[0].partition(".")[2] + ": "):
        kinoloom.train(recipe, reader, change, "output=new")


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("change", ["trigger=https://example.com/b", "trigger=", "default_caption=/imagine a dog"])
def test_a_changed_text_that_looks_like_a_location_is_refused(recipe, change, first_release):
    if first_release:
        as_first_release(recipe)
    with pytest.raises(kinoloom.InputError, match=re.escape(f"data[0].{change.partition('=')[0]}: ")):
        kinoloom.train(recipe, f"data.{change}")


def test_a_changed_caption_that_looks_like_a_url_is_refused(recipe):
    (recipe.parent / "clips/0.txt").write_text("https://example.com/dog")
    with pytest.raises(kinoloom.InputError, match=r"changed in content or caption: 0\.mp4"):
        kinoloom.train(recipe)


def test_a_first_release_run_resumes_though_it_left_out_text_and_listed_idle_keys(recipe):
    as_first_release(recipe, **{"data[0].window_stride": 5, "data[0].shards": ["a.tar"]})
    assert len(metrics(kinoloom.train(recipe, "train.steps=2"))) == 2


def test_a_run_from_before_a_key_existed_resumes_unless_the_key_is_set(recipe):
    record = recipe.parent / "runs/recipe/run.json"
    values = json.loads(record.read_text())
    del values["defaults"]["train"]["nf4"], values["defaults"]["cache"]["vae_dtype"]
    record.write_text(json.dumps(values))
    assert len(metrics(kinoloom.train(recipe))) == 1
    with pytest.raises(kinoloom.InputError, match=r"train\.nf4: false → true"):
        kinoloom.train(recipe, "train.nf4=true")


def test_a_header_holds_text_that_looks_like_a_location_and_no_location(recipe):
    file = recipe.with_name("lora.safetensors")
    kinoloom.export_weights(recipe.parent / "runs/recipe", format="comfyui", out=file)
    header = read_header(file)
    (data,) = json.loads(header["kinoloom.recipe"])["data"]
    assert (data["trigger"], data["default_caption"]) == ("https://example.com/a?***", "/imagine a cat")
    assert "source" not in data
    assert str(recipe.parents[2]) not in json.dumps(header)


def test_only_an_override_that_changes_the_computation_keeps_evaluation_from_reusing_videos(recipe):
    run = recipe.parent / "runs/recipe"
    assert Trained.open(run, ["train.swap_blocks=1", "cache.workers=2"]).overridden() == []
    assert Trained.open(run, ["train.fp8=true"]).overridden() == ["train.fp8: false → true"]


def test_a_dict_resolves_from_the_working_directory_and_is_left_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = {"model": {"family": "nano"}, "data": ({"source": tmp_path / "clips", "fps": None},), "lora": None}
    loaded = load_recipe(values, ["data.fps=8", "model.blocks=1"])
    assert (loaded.output, loaded.cache.path) == (str(tmp_path / "runs/recipe"), str(tmp_path / ".kinoloom"))
    assert (loaded.data[0].source, loaded.data[0].fps, loaded.lora) == (str(tmp_path / "clips"), 8, None)
    assert values["model"] == {"family": "nano"}
    with pytest.raises(kinoloom.InputError, match=r"The recipe: train\.step is not a known key; did you mean steps"):
        load_recipe(values | {"train": {"step": 1}})


def test_a_recipe_object_loads_as_itself_and_takes_overrides(recipe):
    loaded = load_recipe(recipe)
    assert load_recipe(loaded) == loaded
    assert load_recipe(loaded, ["train.steps=5"]) == load_recipe(recipe, ["train.steps=5"])
    assert load_recipe(loaded.replace(seed=7)).seed == 7
