"""The base of every table in a recipe. Each part of the program declares its own table."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self, cast, get_args, get_origin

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
from pydantic_core import to_jsonable_python

from kinoloom.core.settings.faults import refusal, table_in
from kinoloom.core.settings.marks import Mark, Span, declared_mark


class Settings(BaseModel):
    """Immutable values that refuse unknown keys and wrong types. A field's docstring is its line in the manual."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], folder: Path | None = None) -> Self:
        """Check plain values, as a TOML file gives them. Paths resolve from `folder`, and choices ignore case."""
        return cls.model_validate_json(json.dumps(_respelt(values, cls), default=str), context=folder)

    @classmethod
    def checked(cls, values: Mapping[str, Any], item: str, folder: Path | None = None) -> Self:
        """`parse`, for values that a user gave. Raises `InputError`, which begins with `item`."""
        try:
            return cls.parse(values, folder)
        except ValidationError as error:
            raise refusal(error, item, cls) from None

    def to_dict(self) -> dict[str, Any]:
        """The values that `parse` turns back into these settings."""
        return self.model_dump(mode="json", exclude_none=True)

    def explicit(self) -> dict[str, Any]:
        """Those of the plain values that are not defaults taken for want of a value."""
        return self.model_dump(mode="json", exclude_none=True, exclude_unset=True)

    def unset(self) -> dict[str, Any]:
        """The plain values that are defaults taken for want of a value, with those that are None."""
        return self.model_dump(mode="json", exclude=self.model_fields_set)

    def non_default(self, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The plain values that were given and differ from their defaults, and so stay the same as keys are added.

        `defaults` takes the place of the table's own, for the keys that it has.
        """
        found, given = self.model_dump(mode="json", exclude_none=True, exclude_defaults=True), self.explicit()
        for name, default in (defaults or {}).items():
            if isinstance(table := getattr(self, name, None), Settings):
                found[name] = table.non_default(default)
            elif given.get(name, default) == default:
                found.pop(name, None)
            else:
                found.setdefault(name, given[name])
        return found

    @classmethod
    def mark_of(cls, key: str) -> Mark:
        """A key's mark. One that declares none, as another package's may, is taken to change a step."""
        return declared_mark(cls.model_fields[key]) or Mark.STEP

    @classmethod
    def span_of(cls, key: str) -> Span:
        """Whether a stage may change a key. Unless it says otherwise, it may if the key changes a step."""
        usual = Span.STAGE if cls.mark_of(key) is Mark.STEP else Span.RUN
        return next((each for each in cls.model_fields[key].metadata if isinstance(each, Span)), usual)

    def marked(self, *marks: Mark, among: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The plain values that have one of `marks`, in nested tables too.

        They are taken from `among`, such as `self.explicit()`, or else from all the values. For a `[model]` table with
        `path = "/weights"` and `vae = "owner/vae"`, `Mark.STEP` gives `family` and `vae`, and `Mark.LOCATION` `path`.
        """

        def within(value: Any, plain: Any) -> Any:
            if isinstance(value, Settings):
                return value.marked(*marks, among=plain)
            return list(map(within, value, plain)) if isinstance(value, tuple) else plain

        def wanted(location: str) -> bool:
            return (Mark.STEP if is_name(location) else Mark.LOCATION) in marks

        found = {}
        for key, plain in (self.to_dict() if among is None else among).items():
            if (mark := self.mark_of(key)) is not Mark.LOCATION_OR_NAME:
                if mark in marks:
                    found[key] = within(getattr(self, key), plain)
            elif isinstance(plain, dict):
                found[key] = {name: each for name, each in plain.items() if wanted(each)}
            elif all(map(wanted, plain if isinstance(plain, list) else [plain])):
                found[key] = plain
        return found

    @classmethod
    def default_values(cls) -> dict[str, Any]:
        """The plain default of every key that has one."""
        fields = ((name, field) for name, field in cls.model_fields.items() if not field.is_required())
        return to_jsonable_python({name: field.get_default(call_default_factory=True) for name, field in fields})

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """These settings with other plain defaults, at every level. A key that takes one still counts as not given."""
        values, tables = dict(self), self.tables().keys() & {k for k, v in defaults.items() if isinstance(v, Mapping)}
        for name in tables:
            if isinstance(table := values[name], tuple):
                values[name] = tuple(each.with_defaults(defaults[name]) for each in table)
            elif table is not None:
                values[name] = table.with_defaults(defaults[name])
        unset = {name: value for name, value in self.unset().items() if name not in tables}
        if differing := {name: defaults[name] for name, value in unset.items() if defaults.get(name, value) != value}:
            parsed = self.parse(self.explicit() | differing)
            values |= {name: getattr(parsed, name) for name in differing}
        return cast(Self, type(self).model_construct(_fields_set=set(self.model_fields_set), **values))

    @classmethod
    def tables(cls) -> dict[str, type["Settings"]]:
        """The keys that hold a table, perhaps repeated or optional, and the class of each."""
        found = {name: table_in(field.annotation) for name, field in cls.model_fields.items()}
        return {name: table for name, table in found.items() if table and issubclass(table, Settings)}

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def _respelt(value: Any, annotation: Any) -> Any:
    """A value with each of its choices in the case that its type gives, as `adamw8bit` for `AdamW8bit`."""
    if isinstance(value, str):
        choices = list(_choices(annotation))
        return value if value in choices else next((each for each in choices if each.lower() == value.lower()), value)
    if isinstance(value, list | tuple):
        return [_respelt(each, annotation) if isinstance(each, Mapping) else each for each in value]
    if isinstance(value, Mapping) and (table := table_in(annotation)):
        fields = table.model_fields
        return {key: _respelt(each, fields[key].annotation) if key in fields else each for key, each in value.items()}
    return value


def _choices(annotation: Any) -> Iterator[str]:
    for each in get_args(annotation):
        if get_origin(annotation) is not Literal:
            yield from _choices(each)
        elif isinstance(each, str):
            yield each


def is_url(location: str) -> bool:
    return "://" in location


def is_name(location: str) -> bool:
    """Whether the value of a `LocationOrName` key is a name. Parsing has made each path that it found absolute.

    A path of either system is no name, as a run's folder may have been copied from the other.
    """
    return not (is_url(location) or PureWindowsPath(location).root or location.startswith(("./", "../", "~")))


def locate(location: str, folder: Path | None = None) -> str:
    """A URL as it is, or a path made absolute without following links."""
    if is_url(location):
        return location
    return os.path.normpath(((folder or Path()) / os.path.expanduser(location)).absolute())  # noqa: PTH111 (it never raises)


def _locate(location: str, info: ValidationInfo) -> str:
    if "\0" in location:
        raise ValueError("a path cannot hold a null character")
    if re.match(r"[A-Za-z]:[\b\t\n\f\r]", location):  # TOML reads "D:\train" as D:, a tab and "rain"
        raise ValueError("its backslashes were read as escapes, so write / for each, or use 'single quotes'")
    return locate(location, info.context)


def _locate_if_present(location: str, info: ValidationInfo) -> str:
    path = _locate(location, info)
    return path if os.path.exists(path) or location.startswith((".", "~")) else location  # noqa: PTH110 (likewise)


def _on_disk(location: str) -> str:
    if is_url(location):
        raise ValueError("it should be a folder on disk, and not a URL")
    return location


def _writable(location: str) -> str:
    if location.lower().startswith(("http://", "https://")):
        raise ValueError("HTTP can only be read, so name a folder on disk, or a bucket as s3://bucket/folder")
    return location.rstrip("/") if is_url(location) else location


def _ratio(value: object) -> Fraction:
    if not re.fullmatch(r"[0-9]{1,18}(/[1-9][0-9]{0,17})?", str(value)):  # `Fraction` would work out 1e999999999
        raise ValueError('it should be a fraction such as "30000/1001"')
    return Fraction(str(value))


Location = Annotated[str, Field(min_length=1), AfterValidator(_locate), Mark.LOCATION]
"""A path or a URL."""

Folder = Annotated[Location, AfterValidator(_on_disk)]
"""A path, and not a URL."""

FolderOrBucket = Annotated[Location, AfterValidator(_writable)]
"""A path, or the URL of a folder on an object store."""

LocationOrName = Annotated[str, Field(min_length=1), AfterValidator(_locate_if_present), Mark.LOCATION_OR_NAME]
"""A path or a URL, or else a name that means something elsewhere, such as a Hub id."""

Count = Annotated[int, Field(gt=0, le=1_000_000)]
"""A number of frames, pixels or repeats. The bound keeps products of them within an array's 64 bits."""

Ratio = Annotated[Fraction, PlainValidator(_ratio), PlainSerializer(str, when_used="json")]
"""An exact time or rate, 0 or more."""

Probability = Annotated[float, Field(ge=0, le=1)]
