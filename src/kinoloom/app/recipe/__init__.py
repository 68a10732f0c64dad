"""A recipe: the tables that each part of the program declares, read from one TOML file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import Field, NonNegativeInt, SerializeAsAny, ValidationError, ValidationInfo, field_validator

from kinoloom.app.recipe.defaults import begun_run, defaults_of
from kinoloom.app.recipe.overrides import apply_override
from kinoloom.core.errors import InputError
from kinoloom.core.settings import Folder, Settings
from kinoloom.core.settings.faults import nearest, refusal
from kinoloom.data.settings import DataSettings
from kinoloom.engine.cache.settings import CacheSettings
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.sampling.settings import SamplingSettings, ValidationSettings
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families import family_names, family_type
from kinoloom.families.base import Family, ModelSettings
from kinoloom.io.documents import read_toml
from kinoloom.tools.evaluation.settings import EvalSettings


class Recipe(Settings):
    """All that decides a run. Relative paths resolve from the recipe's folder."""

    output: Folder
    """The run folder. By default `runs/` and the recipe's name."""
    seed: NonNegativeInt = 42
    """Every random value derives from it."""
    model: SerializeAsAny[ModelSettings]
    """The model and its weights."""
    data: Annotated[tuple[DataSettings, ...], Field(min_length=1)]
    """The sources of clips."""
    train: TrainSettings
    """How to train."""
    lora: LoraSettings | None = None
    """Train an adapter. Without this table, all weights train."""
    parallel: ParallelSettings
    """How ranks share the work."""
    cache: CacheSettings
    """Where encoded clips are kept."""
    sampling: SamplingSettings
    """How videos are generated."""
    validation: ValidationSettings
    """Videos to write while training."""
    eval: EvalSettings
    """The held-out loss."""

    @field_validator("model", mode="plain", json_schema_input_type=ModelSettings)
    @classmethod
    def _of_its_family(cls, values: dict[str, Any], info: ValidationInfo) -> ModelSettings:
        return family_type(values["family"]).settings_type.parse(values, info.context)

    def suited_to(self, family: Family) -> "Recipe":
        """With the sampling defaults that only the weights can tell, unless its run has kept others."""
        return self.with_defaults({"sampling": defaults_of(self, begun_run(self), family)["sampling"]})

    def to_toml(self) -> str:
        """With defaults filled in, but in `[model]` and `[[data]]`, where an earlier run or a source may give them."""
        given = {"model": self.model.explicit(), "data": [table.explicit() for table in self.data]}
        return tomli_w.dumps(self.to_dict() | given)


def load_recipe(path: str | Path, overrides: Sequence[str] = (), run: Run | None = None) -> Recipe:
    """Read a recipe. Each override is `key=value`, such as `train.steps=50` or `data.0.frames=[9]`.

    It takes the defaults of `run`, or else of the run at its `output` if that has begun.
    """
    path = Path(path)
    if (path / "recipe.toml").is_file():
        raise InputError(f"The recipe {path} is a folder; name {path / 'recipe.toml'}.")
    if not path.is_file():
        raise InputError(f"The recipe {path} is not a file; correct the path, or write one with `kinoloom init`.")
    values = read_toml(path)
    for override in overrides:
        apply_override(values, override)
    return parse_recipe({"output": f"runs/{path.stem}"} | values, path.absolute().parent, str(path), run)


def parse_recipe(values: Mapping[str, Any], folder: Path, item: str, run: Run | None = None) -> Recipe:
    model = values.get("model")
    name = model.get("family") if isinstance(model, dict) else None
    if name not in family_names():
        fault = "is not set." if name is None else f"is {name!r}{nearest(str(name).lower(), family_names()) or '.'}"
        raise InputError(f"{item}: model.family {fault} Set it to one of {', '.join(family_names())}.")
    tables = {key: values.get(key, {}) for key in ("train", "parallel", "cache", "sampling", "validation", "eval")}
    if isinstance(cache := tables["cache"], dict):  # a precision of "auto" is one that is left to the run
        tables["cache"] = {
            key: value for key, value in cache.items() if not (key.endswith("dtype") and value == "auto")
        }
    try:
        recipe = Recipe.parse({**values, **tables}, folder)
        return recipe.with_defaults(defaults_of(recipe, run or begun_run(recipe)))
    except ValidationError as error:
        raise refusal(error, item, Recipe, model=family_type(name).settings_type) from None
