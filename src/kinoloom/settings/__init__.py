"""The base of every table in a recipe. Each part of the program declares its own table."""

import json
import os
import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
)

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
    return os.path.normpath(((folder or Path()) / os.path.expanduser(location)).absolute())  # noqa: PTH111 (it never raises)


def _locate(location: str, info: ValidationInfo) -> str:
    if "\0" in location:
        raise ValueError("a path cannot hold a null character")
    return locate(location, info.context)


def _locate_if_present(location: str, info: ValidationInfo) -> str:
    path = _locate(location, info)
    return path if os.path.exists(path) or location.startswith((".", "~")) else location  # noqa: PTH110 (likewise)


def _on_disk(location: str) -> str:
    if is_url(location):
        raise ValueError("it should be a folder on disk; only sources and train.checkpoints may be URLs")
    return location


def _ratio(value: object) -> Fraction:
    if not re.fullmatch(r"[0-9]{1,18}(/[1-9][0-9]{0,17})?", str(value)):  # `Fraction` would work out 1e999999999
        raise ValueError('it should be a fraction such as "30000/1001"')
    return Fraction(str(value))


Location = Annotated[str, Field(min_length=1), AfterValidator(_locate)]
"""A path or a URL."""

Folder = Annotated[Location, AfterValidator(_on_disk)]
"""A path, and not a URL."""

LocationOrName = Annotated[str, Field(min_length=1), AfterValidator(_locate_if_present)]
"""A path or a URL, or else a name that means something elsewhere, such as a Hub id."""

Count = Annotated[int, Field(gt=0, le=1_000_000)]
"""A number of frames, pixels or repeats. The bound keeps products of them within an array's 64 bits."""

Ratio = Annotated[Fraction, PlainValidator(_ratio), PlainSerializer(str, when_used="json")]
"""An exact time or rate, 0 or more."""

Probability = Annotated[float, Field(ge=0, le=1)]
