"""A recipe: the tables that each part of the program declares, read from one TOML file."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from kinoloom.app.recipe.defaults import begun_run, defaults_of
from kinoloom.app.recipe.overrides import apply_override
from kinoloom.core.errors import InputError
from kinoloom.core.settings import FolderOrBucket, Settings, locate
from kinoloom.core.settings.faults import nearest, refusal
from kinoloom.core.settings.marks import ChangesStep, FixedForRun, KeepsStep
from kinoloom.data.formats.musubi_config import is_config
from kinoloom.data.settings import DataSettings
from kinoloom.engine.cache.settings import CacheSettings
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.sampling.settings import SamplingSettings, ValidationSettings
from kinoloom.engine.training.settings import IN_EPOCHS, TrainSettings
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families import FAMILIES
from kinoloom.families.base import Family, ModelSettings
from kinoloom.io.console import quoted
from kinoloom.io.documents import MAX_NESTING, read_toml
from kinoloom.tools.compat.trainers import TRAINERS, names_a_family, their_names, trainer_of
from kinoloom.tools.evaluation.settings import EvalSettings


class StageSettings(Settings):
    """A planned change. Repeat the table for each, in the order of their steps."""

    from_step: ChangesStep[PositiveInt]
    """The first step with the change."""
    set: ChangesStep[Annotated[tuple[str, ...], Field(min_length=1)]]
    """Overrides of `[[data]]` and `[train]`, such as `["data.frames=[33]"]`. They lie over those of earlier stages."""


class Recipe(Settings):
    """All that decides a run. Relative paths resolve from the recipe's folder."""

    output: FolderOrBucket
    """The run folder, or an object-store URL. By default `runs/` and the recipe's name."""
    seed: FixedForRun[NonNegativeInt] = 42
    """Every random value derives from it."""
    model: FixedForRun[SerializeAsAny[ModelSettings]]
    """The model and its weights."""
    data: ChangesStep[Annotated[tuple[DataSettings, ...], Field(min_length=1)]]
    """The sources of clips."""
    train: ChangesStep[TrainSettings]
    """How to train."""
    lora: FixedForRun[LoraSettings | None] = None
    """Train an adapter. Without this table, all weights train."""
    parallel: KeepsStep[ParallelSettings]
    """How ranks share the work."""
    cache: FixedForRun[CacheSettings]
    """Where encoded clips are kept."""
    sampling: KeepsStep[SamplingSettings]
    """How videos are generated."""
    validation: KeepsStep[ValidationSettings]
    """Videos to write while training."""
    eval: KeepsStep[EvalSettings]
    """The held-out loss."""
    stages: ChangesStep[tuple[StageSettings, ...]] = ()
    """Changes that are planned from a given step on."""

    @field_validator("model", mode="plain", json_schema_input_type=ModelSettings)
    @classmethod
    def _of_its_family(cls, values: dict[str, Any], info: ValidationInfo) -> ModelSettings:
        return FAMILIES[values["family"]].settings_type.parse(values, info.context)

    def suited_to(self, family: Family) -> "Recipe":
        """With the sampling defaults that only the weights can tell, unless its run has kept others."""
        return self.with_defaults({"sampling": defaults_of(self, begun_run(self), family)["sampling"]})

    def to_toml(self) -> str:
        """With defaults filled in, but in `[model]` and `[[data]]`, where an earlier run or a source may give them."""
        given = {"model": self.model.explicit(), "data": [table.explicit() for table in self.data]}
        values: dict[str, Any] = self.to_dict() | given
        for in_steps, in_epochs in IN_EPOCHS.items():
            if in_epochs in values["train"]:
                del values["train"][in_steps]
        if not self.stages:
            del values["stages"]
        return tomli_w.dumps(values)


RecipeLike = str | PathLike[str] | Recipe | Mapping[str, Any]
"""A recipe in any form: the path of a TOML file, a `Recipe`, or a dict with the file's tables and keys."""


def load_recipe(recipe: RecipeLike, overrides: Sequence[str] = (), run: Run | None = None) -> Recipe:
    """Check a recipe and apply its overrides, each `key=value`, such as `train.steps=50` or `data.0.frames=[9]`.

    Relative paths resolve from a file's folder, and from the working directory for a dict or a `Recipe`. `output` is
    by default `runs/NAME` there, where NAME is the file's stem, or `recipe` for a dict. The argument is not modified.

    Keys that are not set take the defaults of `run`, or else of the run at `output` if that has begun.
    """
    if isinstance(recipe, Recipe | Mapping):
        values, folder, name, item = plain_copy(recipe), Path.cwd(), "recipe", "The recipe"
    else:
        path = Path(recipe)
        values, folder, name, item = _read(path), path.absolute().parent, path.stem, str(path)
        _follow_run(values, path)
    for override in overrides:
        apply_override(values, override)
    return parse_recipe({"output": f"runs/{name}"} | values, folder, item, run)


def _read(path: Path) -> dict[str, Any]:
    if (path / "recipe.toml").is_file():
        raise InputError(f"The recipe {path} is a folder; name {path / 'recipe.toml'}.")
    if not path.is_file():
        raise InputError(f"The recipe {path} is not a file; correct the path, or write one with `kinoloom init`.")
    refuse_other_trainers(path)
    if is_config(path) and not names_a_family(path):
        raise InputError(
            f"{path} is a dataset config, and not a recipe; write one with `kinoloom init {quoted(path)}`."
        )
    return read_toml(path)


def refuse_other_trainers(path: Path) -> None:
    """Point to `init` if a file is another trainer's config or script, and no recipe."""
    if trainer := trainer_of(path):
        raise InputError(
            f"{path} is {TRAINERS[trainer].title}'s, and not a recipe; write one from it with "
            f"`kinoloom init {quoted(path)} --from {trainer}`."
        )


def _follow_run(values: dict[str, Any], path: Path) -> None:
    """Point the recipe that a run saved at the folder that holds it now, which may be a copy or have moved."""
    run = Run(Path(locate(str(path.parent))))
    if path.name != run.recipe.name or not run.record:
        return
    sources = values["data"] if isinstance(values.get("data"), list) else []
    keys = [(values, "output"), (values.get("train"), "checkpoints"), (values.get("cache"), "path")]
    for table, key in keys + [(each, "source") for each in sources]:
        if isinstance(table, dict) and isinstance(table.get(key), str):
            table[key] = run.relocated(table[key])
    if isinstance(values.get("model"), dict):
        values["model"] = run.relocated_table(values["model"])


def plain_copy(value: Any, depth: int = 0) -> Any:
    """A deep copy in the types that a TOML file gives. A key whose value is None counts as not set."""
    if depth > MAX_NESTING:
        raise InputError(f"The recipe is nested over {MAX_NESTING} levels deep; check that it does not hold itself.")
    if isinstance(value, Recipe):  # a file's default cache lies beside it, wherever the working directory is
        return value.explicit() | {"cache": value.cache.explicit() | {"path": value.cache.path}}
    if isinstance(value, Settings):
        return value.explicit()
    if isinstance(value, Mapping):
        return {str(key): plain_copy(each, depth + 1) for key, each in value.items() if each is not None}
    return [plain_copy(each, depth + 1) for each in value] if isinstance(value, list | tuple) else value


def parse_recipe(values: Mapping[str, Any], folder: Path, item: str, run: Run | None = None) -> Recipe:
    model = values.get("model")
    name = model.get("family") if isinstance(model, dict) else None
    if isinstance(model, dict) and name not in FAMILIES and str(name).lower() in FAMILIES:
        name = str(name).lower()
        values = {**values, "model": model | {"family": name}}
    if name not in FAMILIES:
        owners = [each for each in FAMILIES.names() if str(name).lower() in FAMILIES[each].releases]
        hint = f"; did you mean {owners[0]}?" if owners else nearest(str(name), FAMILIES.names())
        fault = "is not set." if name is None else f"is {name!r}{hint or '.'}"
        raise InputError(f"{item}: model.family {fault} Set it to one of {', '.join(FAMILIES.names())}.")
    tables = {key: values.get(key, {}) for key in ("train", "parallel", "cache", "sampling", "validation", "eval")}
    if isinstance(cache := tables["cache"], dict):  # a precision of "auto" is one that is left to the run
        tables["cache"] = {
            key: value for key, value in cache.items() if not (key.endswith("dtype") and value == "auto")
        }
    try:
        recipe = Recipe.parse({**values, **tables}, folder)
        for in_steps, in_epochs in IN_EPOCHS.items():
            if {in_steps, in_epochs} <= recipe.train.explicit().keys():
                raise InputError(f"{item}: train.{in_steps} and train.{in_epochs} are both set; leave one out.")
        return recipe.with_defaults(defaults_of(recipe, run or begun_run(recipe)))
    except ValidationError as error:
        raise refusal(error, item, Recipe, their_names(), model=FAMILIES[str(name)].settings_type) from None
