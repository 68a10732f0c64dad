"""Released names keep working. `python -m tests.stable.test_surface` adds new ones to `surface.txt`."""

import inspect
import json
import re
import tomllib
from functools import reduce
from importlib import import_module
from operator import getitem
from pathlib import Path
from typing import is_typeddict

import jsonschema
import pytest

import kinoloom
from kinoloom.app import reference
from kinoloom.app.cli import _app
from kinoloom.app.commands import COMMANDS
from kinoloom.items import _Items
from kinoloom.loaders.options import Options

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("surface.txt")


def arguments(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is not each.VAR_KEYWORD:
            placed = each.kind is each.POSITIONAL_OR_KEYWORD and function is not Options
            yield f"python {name}({each.name}{f' at {place}' * placed})"


def surface():
    for name, command in COMMANDS.items():
        yield f"command {name}: kinoloom.{command.function}"
        app = _app(words := name.split())
        parser = reduce(getitem, words, app)
        for argument in parser.assemble_argument_collection(default_parameter=app.default_parameter):
            for flag in (each for each in argument.names if each.startswith("--")):
                yield f"flag {name} {flag}"
                yield from (f"flag {name} {flag} {choice}" for choice in argument.get_choices() or ())
    for module in ("kinoloom", "kinoloom.loaders", "kinoloom.items", "kinoloom.data.controls"):
        for name in import_module(module).__all__:
            value = getattr(import_module(module), name)
            yield f"python {module}.{name}"
            if is_typeddict(value):
                yield from (f"python {module}.{name}[{key}]" for key in value.__annotations__)
            elif name not in ("Loader", "Recipe", "RecipeLike", "StopTraining") and not name.endswith("Error"):
                yield from arguments(f"{module}.{name}", value)
    yield from (f"python kinoloom.plugin.{name}" for name in import_module("kinoloom.plugin").__all__)
    yield from arguments("every loader", Options)
    yield from arguments("every item set", _Items)
    for name, table in reference.tables(reference.schema()):
        for key, field in table["properties"].items():
            yield f"recipe {name}.{key}".replace(" .", " ")
            for option in field.get("anyOf", [field]):
                yield from (f"recipe {name}.{key} = {choice}" for choice in option.get("enum", ()))


def test_no_name_has_gone():
    assert set(RECORD.read_text().splitlines()) - set(surface()) == set()


def test_every_name_is_recorded():
    assert set(surface()) - set(RECORD.read_text().splitlines()) == set()


def test_every_command_is_a_public_function():
    assert {command.function for command in COMMANDS.values()} <= set(kinoloom.__all__)


def test_the_reference_is_current():
    for name, text in reference.files().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.toml")), ids=lambda path: path.stem)
def test_the_schema_accepts_a_recipe_and_refuses_a_typo(recipe):
    schema, values = json.loads((ROOT / "docs/recipe.schema.json").read_bytes()), tomllib.loads(recipe.read_text())
    jsonschema.validate(values, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(values | {"train": {"stepz": 1}}, schema)


def test_the_manuals_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_architecture_page_names_every_folder():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    folders = {path.parent.name for path in ROOT.glob("src/kinoloom/*/__init__.py")}
    assert set(re.findall(r"`(\w+)/`", page)) == folders


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*recorded, *surface()})))
