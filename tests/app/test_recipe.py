"""Reading a recipe gives settings or a clear error, and nothing else."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinoloom.app import reference
from kinoloom.app.recipe import load_recipe, parse_recipe
from kinoloom.core.errors import InputError

TEXT = 'seed = 1\n[model]\nfamily = "nano"\n[[data]]\nsource = "a"\n[[data]]\nsource = "b"\n[train]\nsteps = 5\n'
KEYS = [
    f"{name.split(' ')[0]}.{key}".lstrip(".")
    for name, table in reference.tables(reference.schema())
    for key in table["properties"]
]
VALUES = [
    "0",
    "-1",
    "3",
    "0.5",
    "1e999",
    "nan",
    "true",
    "x",
    '""',
    "[]",
    "[0]",
    "[2, 1]",
    '["a"]',
    "[[1]]",
    "{}",
    "{a=1}",
    "[{}]",
    "1979-05-27",
    "~nobody/x",
    '"\\u0000"',
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "walk.toml"
    path.write_text(TEXT)
    return path


def test_paths_resolve_from_the_recipes_folder(path):
    recipe = load_recipe(path, ["cache.path=../shared cache"])
    assert (recipe.output, recipe.data[0].source) == (f"{path.parent}/runs/walk", f"{path.parent}/a")
    assert recipe.cache.path == f"{path.parent.parent}/shared cache"


def test_overrides_are_toml_or_else_text(path):
    recipe = load_recipe(
        path, ["train.steps=7", "data.trigger=a b=c", "data.1.frames=[5]", "data[0].fps=8", "lora.rank=2"]
    )
    assert (recipe.train.steps, recipe.lora.rank) == (7, 2)
    assert [(each.trigger, each.frames, each.fps) for each in recipe.data] == [
        ("a b=c", None, 8),
        ("a b=c", (5,), None),
    ]


def test_the_resolved_recipe_reads_back_the_same(path, tmp_path):
    recipe = load_recipe(path, ['validation.prompts=["a \\"b\\"", {image="c.png"}]', "lora={}"])
    (tmp_path / "recipe.toml").write_text(recipe.to_toml())
    assert load_recipe(tmp_path / "recipe.toml").to_dict() == recipe.to_dict()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(path, encoding):
    other = path.with_name("windows.toml")
    other.write_text(TEXT, encoding, newline="\r\n")
    assert load_recipe(other, ["output=runs/walk"]) == load_recipe(path)


@settings(max_examples=1500, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(VALUES)), min_size=1, max_size=2))
@pytest.mark.slow
def test_any_value_for_any_key_is_taken_or_refused_by_name(path, pairs):
    try:
        load_recipe(path, [f"{key}={value}" for key, value in pairs])
    except InputError as error:
        assert any(key.split(".")[0] in str(error) for key, _ in pairs)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.recursive(
        st.integers() | st.text(max_size=3),
        lambda inner: (
            st.lists(inner) | st.dictionaries(st.sampled_from(["model", "family", "data", "source", "train"]), inner)
        ),
        max_leaves=6,
    )
)
def test_any_shape_of_table_is_taken_or_refused(path, value):
    with contextlib.suppress(InputError):
        assert parse_recipe(
            {"output": "a", "model": {"family": "nano"}, "data": value, "train": value}, path.parent, "it"
        ).data
