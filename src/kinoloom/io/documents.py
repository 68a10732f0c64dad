"""JSON, TOML and YAML that people wrote, within limits that keep them quick to parse and safe to walk."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.io.text import read_text

MAX_NESTING = 32
_MOST_ALIASES = 20
_TOO_DEEP = f"it is nested over the limit of {MAX_NESTING} levels"
# tomllib's time and memory grow with the square of a dotted key's length.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")


@dataclass(frozen=True)
class Repeats:
    """Stands in for a JSON object that gives one key two different values."""

    key: str

    def __str__(self) -> str:
        return f"gives {self.key!r} twice, with different values"


def read_toml(path: str | Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return parse_toml(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML ({error}); {remedy(error)}") from None


def read_yaml(path: str | Path) -> Any:
    """The value in a YAML file, in the types that JSON has."""
    import yaml

    text = read_text(path)
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MOST_ALIASES:  # they multiply
            raise ValueError(f"it has over {_MOST_ALIASES} aliases")
        return parse_json(json.dumps(yaml.safe_load(text), default=str, skipkeys=True))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML ({' '.join(str(error).split())}); {remedy(error)}") from None


def read_json(source: str | Path | bytes, name: str, fault: str = "unreadable") -> Any:
    """The value in a file, or in its bytes. Raises `UnusableError`, with `fault` as its kind if it is not JSON."""
    text = read_text(source, name)
    try:
        return parse_json(text)
    except ValueError as error:
        raise UnusableError(fault, f"{name} is not valid JSON ({error}); {remedy(error)}") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML. Raises `ValueError`, with the fault as its text."""
    if _LONG_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if any(type(value) is int and not -(2**63) <= value < 2**63 for value in _all_values(document)):
        raise ValueError("it has a whole number of over 64 bits")
    return document


def parse_json(text: str, *, mark_repeats: bool = False) -> Any:
    """Parse JSON. Raises `ValueError`, with the fault as its text.

    With `mark_repeats`, an object with a repeated key becomes a `Repeats`, and the rest of the document is kept.
    """
    try:
        document = (_MARKING if mark_repeats else _REFUSING).decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _all_values(document)
    return document


def remedy(error: Exception) -> str:
    """The end of the sentence that reports a parser's error."""
    of_escapes = re.search("escape|hex value", str(error))
    return "in a path, write / or \\\\ for each backslash." if of_escapes else "correct it."


def _all_values(document: Any) -> list[Any]:
    """Every value in a document, at any depth. Raises `ValueError` if it is nested too deep."""
    values, level = [], [document]
    for _ in range(MAX_NESTING + 1):
        values += level
        groups = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not groups:
            return values
        level = [item for group in groups for item in group]
    raise ValueError(_TOO_DEEP)


def _mark(pairs: list[tuple[str, Any]]) -> dict[str, Any] | Repeats:
    values = dict(pairs)
    if len(values) == len(pairs):
        return values
    return next((Repeats(key) for key, value in pairs if value is not values[key] and value != values[key]), values)


def _refuse(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if isinstance(values := _mark(pairs), Repeats):
        raise ValueError(f"it {values}")
    return values


_MARKING, _REFUSING = (json.JSONDecoder(object_pairs_hook=hook, strict=False) for hook in (_mark, _refuse))
