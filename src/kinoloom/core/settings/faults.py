"""pydantic's complaints, as sentences that name the key and the remedy."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from kinoloom.core.errors import InputError

Table = type[BaseModel]

_MOST_FAULTS = 40
_LONGEST_NAME = 100


def refusal(error: ValidationError, item: str, root: Table, **tables: Table) -> InputError:
    """`tables` gives the class of any of the root's keys whose annotation is only its base."""
    faults = list(_explain(error, root, tables))
    return InputError(f"{item}: {faults[0]}" if len(faults) == 1 else "\n  ".join([f"{item}:", *faults]))


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a sentence that suggests a name, if one is near."""
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, list(known), 1, 0.5))


def _explain(error: ValidationError, root: Table, tables: dict[str, Table]) -> Iterator[str]:
    """One line for each key at fault. Of the complaints of a union's members, the deepest speaks for all."""
    found: dict[str, list[str]] = {}
    for fault in error.errors()[:_MOST_FAULTS]:
        key, table = _key(fault["loc"], root, tables)
        if fault["type"] == "extra_forbidden":
            name = str(fault["loc"][-1])[:_LONGEST_NAME]
            remedy = nearest(name, table.model_fields) or _elsewhere(name, root) or "; remove it."
            found[key] = [f"is not a known key{remedy}"]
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


def _elsewhere(name: str, root: Table) -> str:
    tables = {key: table for key, field in root.model_fields.items() if (table := table_in(field.annotation))}
    homes = {each: f"{key}.{each}" for key, table in reversed(tables.items()) for each in table.model_fields}
    return "".join(f"; did you mean {homes[match]}?" for match in difflib.get_close_matches(name, homes, 1, 0.75))
