"""The recipe's JSON Schema and its page of the manual, made from the settings by `make docs`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.json_schema import models_json_schema

from kinoloom.app.recipe import Recipe
from kinoloom.core.settings import Settings
from kinoloom.families import FAMILIES

Schema = dict[str, Any]

_SAMPLING_NOTE = (
    "The `sampling` rows are fallbacks, for a model whose owner gives no values.\n"
    "A new run takes [its model's own](sampling.md#steps-shift-and-guidance).\n"
)
_INTRODUCTION = """# Recipe reference

`make docs` writes this page, and [recipe.schema.json](recipe.schema.json), from the source. Editors that know JSON
Schema check and complete a recipe whose first line is `#:schema PATH/recipe.schema.json`.

After a recipe, `key=value` arguments override it: `train.steps=50`, `data.0.frames=[9]`, or `data.fps=16` for every
source. A value is TOML, or else a plain string, and `key=` removes the key. Relative paths resolve from the recipe's
folder, in overrides too.
"""


def schema() -> Schema:
    models: list[type[Settings]] = [family.settings_type for family in FAMILIES.built_in()]
    tables = models_json_schema([(Recipe, "validation"), *((model, "validation") for model in models)])[1]["$defs"]
    root = tables.pop("Recipe")
    del tables["ModelSettings"]
    root["properties"]["model"] = {"oneOf": [{"$ref": f"#/$defs/{model.__name__}"} for model in models]}
    root["required"] = ["model", "data"]  # `load_recipe` supplies the rest
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": tables}


def tables(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each table under its dotted name, beginning with the top level."""

    def walk(name: str, table: Schema) -> Iterator[tuple[str, Schema]]:
        yield name, table
        for key, field in table["properties"].items():
            for inner in (root["$defs"][each] for each in _references(field)):
                family = inner["properties"].get("family", {}).get("const")
                yield from walk(f"{key} ({family})" if family else f"{name}.{key}".lstrip("."), inner)

    return walk("", root)


def page() -> str:
    lines = [_INTRODUCTION]
    for name, table in tables(schema()):
        lines += [f"## {name or 'Top level'}\n", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        for key, field in table["properties"].items():
            default = "" if field.get("default") is None else f"`{json.dumps(field['default'])}`"
            meaning = " ".join(field.get("description", "").split()).replace("|", "\\|")
            lines.append(f"| `{key}` | {_type(field)} | {default} | {meaning} |")
        lines.append("")
    lines += ["## Each family's own defaults\n", _SAMPLING_NOTE, "| Family | Table | Values |", "|---|---|---|"]
    for family in FAMILIES.built_in():
        lora = {"train, with a LoRA": family.lora_defaults} if family.lora_defaults else {}
        for table_name, values in {"train": {}, **lora, **family.defaults}.items():
            shown = ", ".join(f"`{key} = {json.dumps(value)}`" for key, value in values.items() if len(str(value)) < 60)
            lines.append(f"| {family.name} | {table_name} | {shown} |")
    return "\n".join([*lines, ""])


def _references(field: Any) -> Iterator[str]:
    if isinstance(field, dict) and "$ref" in field:
        yield field["$ref"].rpartition("/")[2]
    elif isinstance(field, dict | list):
        for inner in field.values() if isinstance(field, dict) else field:
            yield from _references(inner)


def _type(field: Schema) -> str:
    if options := field.get("anyOf"):
        return " or ".join(_type(option) for option in options if option.get("type") != "null")
    if choices := field.get("enum") or ("const" in field and [field["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    if "prefixItems" in field:
        return f"[{', '.join(map(_type, field['prefixItems']))}]"
    if field.get("type") == "array":
        return f"list of {_type(field['items'])}"
    return field.get("type", "table").replace("object", "table")


def files() -> dict[str, str]:
    return {"recipe.md": page(), "recipe.schema.json": json.dumps(schema(), indent=1, ensure_ascii=False) + "\n"}


if __name__ == "__main__":
    for file, text in files().items():
        Path(sys.argv[1], file).write_text(text, encoding="utf-8")
