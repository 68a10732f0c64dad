"""Recipes, overrides and musubi-tuner's configs, and the scan and first draw that their values lead to."""

import json
import tomllib

import pytest
import tomli_w

from kinoloom.app import reference
from kinoloom.app.recipe import load_recipe
from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.accounts import summary
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.formats.musubi_config import DataSet, read_config
from kinoloom.data.formats.registry import is_config
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.plan.draws import Draws, DrawSettings
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.windows import WINDOW_MODES
from tests.data.formats.files import image, video, write
from tests.fuzz.mutation import any_value, changed, damaged

GEOMETRY = Geometry(resolution=(64, 32), frames=5)
TABLE = {"source": "clips", "resolution": [64, 32], "frames": [5, 9], "fps": 24, "tasks": {"t2v": 0.7, "i2v": 0.3}}
RECIPE = {
    "seed": 1,
    "model": {"family": "nano"},
    "data": [TABLE, {"source": "rig", "rig": [{"name": "top", "id": 0}]}],
    "train": {"steps": 5, "exclude": [{"clip": "a.mp4", "from_step": 2}]},
    "lora": {"rank": 4},
    "validation": {"prompts": ["a dog", {"image": "a.png"}]},
}
KEYS = [
    f"{name.split(' ')[0]}.{key}".lstrip(".")
    for name, table in reference.tables(reference.schema())
    for key in table["properties"]
]
MUSUBI = {
    "general": {"resolution": [960, 544], "caption_extension": ".txt", "enable_bucket": True},
    "datasets": [
        {"video_directory": "v", "target_frames": [1, 25], "frame_extraction": "slide", "frame_stride": 4},
        {"image_jsonl_file": "i.jsonl", "num_repeats": 2, "resolution": 512},
    ],
}


def toml(value):
    """One line of TOML, or something near it for a value that TOML cannot hold."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def variant(document, chance, keys):
    if chance.random() < 0.4:
        return damaged(tomli_w.dumps(document).encode(), chance)
    return "\n".join(f"{key} = {toml(each)}" for key, each in changed(document, chance, keys).items()).encode()


def reads_back(recipe, path):
    assert load_recipe(write(path, recipe.to_toml())).to_dict() == recipe.to_dict()


def test_recipes(fuzz, tmp_path):
    def case(chance):
        data = variant(RECIPE, chance, [key.rpartition(".")[2] for key in KEYS])
        recipe = load_recipe(write(tmp_path / "a.toml", data))
        reads_back(recipe, tmp_path / "b.toml")
        try:
            written = tomllib.loads(data.decode())
        except ValueError:  # in another encoding, or with other line endings
            return
        assert (recipe.seed, len(recipe.data)) == (written.get("seed", 42), len(written["data"]))
        assert recipe.train.steps == written.get("train", {}).get("steps", recipe.train.steps)

    fuzz(case)


def test_overrides(fuzz, tmp_path):
    path = write(tmp_path / "a.toml", tomli_w.dumps(RECIPE))

    def override(chance):
        value = any_value(chance)
        text = f"{chance.choice(KEYS)}={value if chance.random() < 0.3 else toml(value)}"
        if chance.random() < 0.3:
            return damaged(text.encode(errors="replace"), chance).decode(errors="surrogateescape")
        return text

    def case(chance):
        reads_back(load_recipe(path, [override(chance) for _ in range(chance.randint(1, 2))]), tmp_path / "b.toml")

    fuzz(case)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    video(folder / "a.mp4", "a", frames=30)
    image(folder / "b.png", "b")
    scanner = Scanner(tmp_path_factory.mktemp("index"))
    return Corpus.scan([DataSettings.parse({"source": str(folder)})], GEOMETRY, scanner).sources[0].index


def test_data_tables(fuzz, index):
    numbers = {"weight": 1, "repeats": 2, "frame_stride": 1, "window_stride": 2, "window_count": 2}
    numbers |= {"offset_frames": [0, 2], "fps_limits": [1, 60], "section_frames": 12, "min_window_seconds": 0.1}
    numbers |= {
        "context_frames": 5,
        "key_frame_indices": [0, -1],
        "tasks": {"t2v": 1, "extend": 1, "key_frames_to_v": 1},
    }
    modes = WINDOW_MODES.names()

    def case(chance):
        table = changed(TABLE | numbers | {"windows": chance.choice(modes)}, chance, list(DataSettings.model_fields))
        source = Source(DataSettings.checked(table, "data"), index, GEOMETRY)
        summary(source)
        example = Draws(Corpus([[source]]), DrawSettings(), 0).at(chance.randint(1, 9), 0).example
        [frame_slice] = example.targets
        assert (
            frame_slice.stream.still
            or frame_slice.start + frame_slice.frames[-1] / frame_slice.fps < frame_slice.stream.duration
        )

    fuzz(case, 150)


def test_musubi_configs(fuzz, tmp_path):
    def case(chance):
        keys = [*DataSet.model_fields, "fp_x", "other"]
        if chance.random() < 0.5:
            path = write(tmp_path / "a.toml", variant(MUSUBI, chance, keys))
        else:
            data = json.dumps(changed(MUSUBI, chance, keys)).encode()
            path = write(tmp_path / "a.json", damaged(data, chance) if chance.random() < 0.3 else data)
        is_config(path)
        data_sets = read_config(path)
        for each in (each for each in data_sets if each.num_repeats):  # the others are left out
            DataSettings.parse({"source": "a"} | each.recipe_keys(GEOMETRY))
            assert all(frames % 4 == 1 for frames in each.recipe_keys(GEOMETRY)["frames"])
        try:
            written = (tomllib if path.suffix == ".toml" else json).loads(path.read_bytes().decode())
        except ValueError:
            return
        for each, table in zip(data_sets, written["datasets"], strict=True):
            assert (written.get("general", {}) | table).get("num_repeats") in (each.num_repeats, None)

    fuzz(case)


BOMBS = {
    "lists": "a = " + "[" * 100_000,
    "inline tables": "a = " + "{a = " * 200 + "1" + "}" * 200,
    "dotted key": "a" + ".a" * 100_000 + " = 1",
    "dotted table": "[a" + '."a"' * 100_000 + "]",
    "digits": "seed = " + "9" * 100_000,
    "hex digits": "seed = 0x" + "f" * 100_000,
    "blank lines": "\n" * 300_000 + "a",
    "unknown keys": "\n".join(f"key_{n} = 1" for n in range(30_000)),
    "long key": "k" * 300_000 + " = 1",
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs_of_toml(refusal, tmp_path, name):
    recipe = write(tmp_path / "recipe.toml", f'{BOMBS[name]}\n[model]\nfamily = "nano"\n[[data]]\nsource = "a"')
    assert "recipe.toml" in refusal(lambda: is_config(recipe) or load_recipe(recipe))
    assert "config.toml" in refusal(read_config, write(tmp_path / "config.toml", f"[[datasets]]\n{BOMBS[name]}"))
    assert refusal(load_recipe, write(recipe, tomli_w.dumps(RECIPE)), [BOMBS[name].replace(" = ", "=")])
