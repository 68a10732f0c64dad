"""A recipe being written: only the keys that were set, each with a remark."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from kinoloom.app.recipe import Recipe, parse_recipe
from kinoloom.core.settings import is_url, locate


@dataclass
class Draft:
    """A recipe's values by dotted key, each with its remark. A second source's keys are as `data.1.source`."""

    folder: Path
    values: dict[str, Any] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)

    def set(self, key: str, value: Any, remark: str = "") -> None:
        self.values[key], self.remarks[key] = value, " ".join(remark.split())

    def suggest(self, key: str, value: Any, remark: str = "") -> None:
        """Set a key unless it is already set."""
        if key not in self.values:
            self.set(key, value, remark)

    def relative(self, location: str | Path) -> str:
        """A location relative to the recipe, so that both can move together. One far from it stays absolute."""
        whole = locate(str(location))
        if is_url(whole) or Path(whole).parts[:2] != self.folder.parts[:2]:
            return whole
        return Path(os.path.relpath(whole, self.folder)).as_posix()

    def recipe(self) -> Recipe:
        tables: dict[str, Any] = {"output": "runs"}
        for key, value in self.values.items():
            table, _, name = key.rpartition(".")
            (tables.setdefault(table, {}) if table else tables)[name] = value
        sources = [tables.pop(table) for table in self.sources()]
        return parse_recipe(tables | {"data": sources}, self.folder, "The recipe to be written")

    def sources(self) -> list[str]:
        """What the keys of each `[[data]]` table begin with."""
        return list(dict.fromkeys(key.rpartition(".")[0] for key in self.values if key.startswith("data.")))

    def text(self) -> str:
        """The draft as TOML, with each remark as a comment."""
        blocks = []
        headers = {"": ""}
        for name in Recipe.model_fields:
            headers |= dict.fromkeys(self.sources(), "[[data]]") if name == "data" else {name: f"[{name}]"}
        for table, header in headers.items():
            keys = [key for key in self.values if key.rpartition(".")[0] == table]
            lines = [
                f"{key.rpartition('.')[2]} = {_toml(self.values[key])}  # {self.remarks[key]}".removesuffix("  # ")
                for key in keys
            ]
            if lines:
                blocks.append("\n".join([header, *lines]).strip())
        return "\n\n".join(blocks) + "\n"


def _toml(value: Any) -> str:
    """A value on one line, as a person would write it. Only a long list takes a line for each item."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {_toml(each)}" for name, each in value.items()) + " }"
    if isinstance(value, list):
        items = list(map(_toml, value))
        return f"[{', '.join(items)}]" if len("".join(items)) < 70 else "[\n    " + ",\n    ".join(items) + ",\n]"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").strip()
