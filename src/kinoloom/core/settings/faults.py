"""pydantic's complaints, as sentences that name the key and the remedy."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from kinoloom.core.errors import InputError

Table = type[BaseModel]
Aliases = Mapping[str, Sequence[str]]
"""The dotted keys that each of other programs' names may stand for."""

_MOST_FAULTS = 40
_LONGEST_NAME = 100
_SHORT_NAME = 5
"""A name of so few letters is near some key of another table by chance."""
_ALIKE = 0.8
"""How alike two names must be for one to be suggested. A far-fetched guess is worse than none."""


def refusal(
    error: ValidationError, item: str, root: Table, aliases: Aliases | None = None, **tables: Table
) -> InputError:
    """`tables` gives the class of any of the root's keys whose annotation is only its base."""
    faults = list(_explain(error, root, aliases or {}, tables))
    return InputError(f"{item}: {faults[0]}" if len(faults) == 1 else "\n  ".join([f"{item}:", *faults]))


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a sentence that suggests a name, if one is near."""
    return f"; did you mean {match}?" if (match := _near(name, list(known))) else ""


def _near(name: str, known: list[str]) -> str | None:
    """The name that this one misspells, or the only one that it begins, as `warmup` does `warmup_steps`."""
    name = name.lower()
    slips = [each for each in known if len(each) == len(name) > 2 and sum(map(str.__ne__, each, name)) == 1]
    slips += [each for each in known if len(each) == len(name) and sorted(each) == sorted(name)]
    longer = [each for each in known if each.startswith(f"{name}_")]
    found = difflib.get_close_matches(name, known, 1, _ALIKE) or slips or (longer if len(longer) == 1 else [])
    return found[0] if found else None


def _explain(error: ValidationError, root: Table, aliases: Aliases, tables: dict[str, Table]) -> Iterator[str]:
    """One line for each key at fault. Of the complaints of a union's members, the deepest speaks for all."""
    found: dict[str, list[str]] = {}
    for fault in error.errors()[:_MOST_FAULTS]:
        key, table = _key(fault["loc"], root, tables)
        if fault["type"] == "extra_forbidden":
            name = str(fault["loc"][-1])[:_LONGEST_NAME]
            meant = _meant(name, re.split(r"[.\[]", key)[0], table, _homes(root, tables), aliases)
            found[key] = [f"is not a known key; did you mean {meant}?" if meant else "is not a known key; remove it."]
        elif fault["type"] == "missing":
            found[key] = ["is missing; add it."]
        elif fault["type"] == "json_invalid":
            found["a key or value"] = ["is not Unicode text; type it again."]
        else:
            wanted = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1)
            found.setdefault(key, [f"is {reprlib.repr(fault['input'])}"]).append(wanted)
    for key, (head, *wants) in found.items():
        if not any(other.startswith((f"{key}.", f"{key}[")) for other in found):
            yield f"{key} {head}, but {', or '.join(wants).rstrip('.')}." if wants else f"{key} {head}"


def _key(location: tuple[int | str, ...], root: Table, tables: dict[str, Table]) -> tuple[str, Table]:
    """The dotted key of a fault, without pydantic's names for union members, and the table that holds it."""
    key = ""
    holder: Table = root
    inner: Any = root
    for part in location:
        table = table_in(inner)
        if isinstance(part, int):
            key += f"[{part}]"
        elif table and part != table.__name__ and (part in table.model_fields or part not in ("str", "[key]")):
            key, holder = f"{key}.{part[:_LONGEST_NAME]}", table
            field = table.model_fields.get(part)
            inner = tables.get(key[1:]) or (field and field.annotation)
        elif not table and getattr(inner, "__origin__", None) is dict:
            key, inner = f"{key}.{part[:_LONGEST_NAME]}", None
    return key.removeprefix(".") or "it", holder


def table_in(annotation: Any) -> Table | None:
    """The first table class that a type annotation names."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(table_in, get_args(annotation))), None)


def _homes(root: Table, tables: dict[str, Table]) -> dict[str, str]:
    """The dotted key of each name at the top or in a table. Of several, the first in the recipe."""
    inner = {key: table for key, field in root.model_fields.items() if (table := table_in(field.annotation))} | tables
    homes = {each: f"{key}.{each}" for key, table in reversed(inner.items()) for each in table.model_fields}
    return homes | {key: key for key in root.model_fields}


def _meant(name: str, top: str, table: Table, homes: dict[str, str], aliases: Aliases) -> str | None:
    """The key that an unknown one under `top` stands for: by another program's name, another table, or a slip."""
    plain = name.lower().lstrip("-").replace("-", "_")
    theirs = aliases.get(plain, ())
    if plain in table.model_fields:
        return plain
    if beside := next((key for key in theirs if key.startswith(f"{top}.")), None):
        return beside
    if exact := homes.get(plain) or (theirs[0] if len(set(theirs)) == 1 else None):
        return exact
    elsewhere = _near(plain, list(homes)) if len(plain) > _SHORT_NAME else None
    return _near(plain, list(table.model_fields)) or homes.get(elsewhere or "")
