"""The base of every table in a recipe. Each part of the program declares its own table."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from kinoloom.settings.faults import refusal


class Settings(BaseModel):
    """Immutable values that refuse unknown keys and wrong types. A field's docstring is its line in the manual."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], folder: Path | None = None) -> Self:
        """Check plain values, as a TOML file gives them. Relative paths resolve from `folder`."""
        return cls.model_validate_json(json.dumps(values, default=str), context=folder)

    @classmethod
    def checked(cls, values: Mapping[str, Any], item: str, folder: Path | None = None) -> Self:
        """`parse`, for values that a user gave. Raises `InputError`, which begins with `item`."""
        try:
            return cls.parse(values, folder)
        except ValidationError as error:
            raise refusal(error, item, cls) from None

    def plain(self) -> dict[str, Any]:
        """The values that `parse` turns back into these settings."""
        return self.model_dump(mode="json", exclude_none=True)

    def given(self) -> dict[str, Any]:
        """Those of the plain values that are not defaults taken for want of a value."""
        return self.model_dump(mode="json", exclude_none=True, exclude_unset=True)

    def chosen(self) -> dict[str, Any]:
        """Those of the plain values that differ from their defaults, and so stay the same as keys are added."""
        return self.model_dump(mode="json", exclude_none=True, exclude_defaults=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def is_url(location: str) -> bool:
    return "://" in location


def locate(location: str, folder: Path | None = None) -> str:
    """A URL as it is, or a path made absolute without following links."""
    if is_url(location):
        return location
    return os.path.normpath(((folder or Path()) / Path(location).expanduser()).absolute())


def _locate(location: str, info: ValidationInfo) -> str:
    return locate(location, info.context)


def _locate_if_present(location: str, info: ValidationInfo) -> str:
    path = locate(location, info.context)
    return path if Path(path).exists() or location.startswith((".", "~")) else location


def _on_disk(location: str) -> str:
    if is_url(location):
        raise ValueError("it should be a folder on disk; only sources and train.checkpoints may be URLs")
    return location


Location = Annotated[str, Field(min_length=1), AfterValidator(_locate)]
"""A path or a URL."""

Folder = Annotated[Location, AfterValidator(_on_disk)]
"""A path, and not a URL."""

LocationOrName = Annotated[str, Field(min_length=1), AfterValidator(_locate_if_present)]
"""A path or a URL, or else a name that means something elsewhere, such as a Hub id."""

Probability = Annotated[float, Field(ge=0, le=1)]
