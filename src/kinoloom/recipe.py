"""A recipe: the tables that each part of the program declares, read from one TOML file."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import tomli_w
from pydantic import BaseModel, Field, NonNegativeInt, SerializeAsAny, ValidationError, ValidationInfo, field_validator

from kinoloom.cache.settings import CacheSettings
from kinoloom.data.settings import DataSettings
from kinoloom.errors import InputError
from kinoloom.evaluation.settings import EvalSettings
from kinoloom.families import family_names, family_type
from kinoloom.families.base import Family, ModelSettings
from kinoloom.parallel.settings import ParallelSettings
from kinoloom.sampling.settings import SamplingSettings, ValidationSettings
from kinoloom.settings import Location, Settings
from kinoloom.training.settings import TrainSettings
from kinoloom.weights.settings import LoraSettings


class Recipe(Settings):
    """All that decides a run. Relative paths resolve from the recipe's folder."""

    output: Location
    """The run folder. By default `runs/` and the recipe's name."""
    seed: NonNegativeInt = 42
    """Every random value derives from it."""
    model: SerializeAsAny[ModelSettings]
    data: Annotated[tuple[DataSettings, ...], Field(min_length=1)]
    train: TrainSettings
    lora: LoraSettings | None = None
    parallel: ParallelSettings
    cache: CacheSettings
    sampling: SamplingSettings
    validation: ValidationSettings
    eval: EvalSettings

    @field_validator("model", mode="plain", json_schema_input_type=ModelSettings)
    @classmethod
    def _of_its_family(cls, values: dict[str, Any], info: ValidationInfo) -> ModelSettings:
        return family_type(values["family"]).settings_type.parse(values, info.context)

    def suited_to(self, family: Family) -> "Recipe":
        """With the sampling defaults that only the weights can tell."""
        defaults = {**family.defaults.get("sampling", {}), **family.sampling_defaults()}
        return self.replace(sampling=SamplingSettings.parse(defaults | self.sampling.given()))

    def to_toml(self) -> str:
        """With defaults filled in, but in `[model]` and `[[data]]`, where an earlier run or a source may give them."""
        values = self.plain()
        for name, table in (("model", self.model), ("data", self.data)):
            values[name] = [each.given() for each in table] if isinstance(table, tuple) else table.given()
        return tomli_w.dumps(values)


def load_recipe(path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe. Each override is `key=value`, such as `train.steps=50` or `data.0.frames=[9]`."""
    path = Path(path)
    values = _read(path)
    for override in overrides:
        _override(values, override)
    return parse_recipe({"output": f"runs/{path.stem}"} | values, path.absolute().parent, str(path))


def parse_recipe(values: Mapping[str, Any], folder: Path, item: str) -> Recipe:
    model = values.get("model")
    name = model.get("family") if isinstance(model, dict) else None
    if name not in family_names():
        fault = "is not set" if name is None else f"is {name!r}{_nearest(str(name), family_names())}"
        raise InputError(f"{item}: model.family {fault}. Set it to one of {', '.join(family_names())}.")
    family = family_type(name)
    defaults = {table: dict(family.defaults.get(table, {})) for table in Recipe.model_fields}
    defaults["sampling"] = {}  # see `Recipe.suited_to`
    defaults["train"] |= family.defaults.get("lora_train", {}) if "lora" in values else {}
    merged = dict(values)
    for table, field in Recipe.model_fields.items():
        if field.is_required() and table not in ("output", "model", "data") and isinstance(values.get(table, {}), dict):
            merged[table] = defaults[table] | values.get(table, {})
    try:
        return Recipe.parse(merged, folder)
    except ValidationError as error:
        faults = list(_explain(error, family.settings_type))
        raise InputError(f"{item}: {faults[0]}" if len(faults) == 1 else "\n  ".join([f"{item}:", *faults])) from None


def _read(path: Path) -> dict[str, Any]:
    from kinoloom.data.sources.text import read_text

    if not path.is_file():
        raise InputError(f"The recipe {path} is not a file; correct the path, or write one with `kinoloom init`.")
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " Write Windows paths with / or in 'single quotes'." if "\\" in read_text(path) else ""
        raise InputError(f"{path} is not valid TOML: {error}; correct that line.{hint}") from None


def _override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"The argument {override!r} is not an override; write key=value, such as train.steps=50.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = text
    _assign(values, key.replace("[", ".").replace("]", "").split("."), value, key)


def _assign(node: Any, parts: list[str], value: Any, key: str) -> None:
    """A part that meets a list is a place in it, or else applies to every table in it."""
    part, *rest = parts
    place: Any = int(part) if isinstance(node, list) and part.isdecimal() else part
    if isinstance(node, list) and place is part:
        for table in node:
            _assign(table, parts, value, key)
    elif not (isinstance(node, dict) or (isinstance(node, list) and place < len(node))):
        raise InputError(f"The override of {key} finds nothing at {part!r}; check it against the recipe.")
    elif rest:
        _assign(node.setdefault(place, {}) if isinstance(node, dict) else node[place], rest, value, key)
    else:
        node[place] = value


def _explain(error: ValidationError, model: type[ModelSettings]) -> Iterator[str]:
    """One line for each key at fault. Of the complaints of a union's members, the deepest speaks for all."""
    found: dict[str, list[str]] = {}
    for fault in error.errors():
        key, table = _key(fault["loc"], model)
        if fault["type"] == "extra_forbidden":
            name = str(fault["loc"][-1])
            near = _nearest(name, list(table.model_fields)) or _elsewhere(name)
            found[key] = [
                f"is not a known key{near}" if near else f"is not a known key; use {', '.join(table.model_fields)}."
            ]
        elif fault["type"] == "missing":
            found[key] = ["is missing; add it."]
        else:
            wanted = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
            found.setdefault(
                key,
                [
                    f"is {str(fault['input'])[:80]!r}"
                    if isinstance(fault["input"], str)
                    else f"is {str(fault['input'])[:80]}"
                ],
            ).append(wanted)
    for key, (head, *wanted) in found.items():
        if not any(other.startswith((f"{key}.", f"{key}[")) for other in found):
            yield f"{key} {head}, but {', or '.join(wanted).rstrip('.')}." if wanted else f"{key} {head}"


def _key(location: tuple[int | str, ...], model: type[ModelSettings]) -> tuple[str, type[BaseModel]]:
    """The dotted key of a fault, without pydantic's names for union members, and the table that holds it."""
    key = ""
    holder: type[BaseModel] = Recipe
    inner: Any = Recipe
    for part in location:
        table = _table_in(inner)
        if isinstance(part, int):
            key += f"[{part}]"
        elif table and part != table.__name__ and (part in table.model_fields or part not in ("str", "[key]")):
            key, holder = f"{key}.{part}", table
            field = table.model_fields.get(part)
            inner = model if key == ".model" else field and field.annotation
        elif not table and getattr(inner, "__origin__", None) is dict:
            key, inner = f"{key}.{part}", None
    return key.removeprefix("."), holder


def _table_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_table_in, get_args(annotation))), None)


def _nearest(name: str, known: list[str]) -> str:
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, known, 1, 0.5))


def _elsewhere(name: str) -> str:
    tables = {key: _table_in(field.annotation) for key, field in Recipe.model_fields.items()}
    return next(
        (f"; did you mean {key}.{name}?" for key, table in tables.items() if table and name in table.model_fields), ""
    )
