"""Carrying another trainer's options over to a recipe's keys, so that each is either mapped or listed."""

import math
import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from textwrap import TextWrapper
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.families.common.hub import is_hub_id

Reader = Callable[[Any], Any] | Mapping[str, Any]
"""Turns their value into ours: a function that raises `ValueError` with what it wants, or choices in lower case."""

Reasons = Mapping[str, str]
"""For each reason not to carry an option over, the options' names, with spaces between and `*` for any ending."""

NO_COUNTERPART = "Kinoloom has no counterpart"
_BOOLEANS = {**dict.fromkeys(("true", "1", "yes", "on"), True), **dict.fromkeys(("false", "0", "no", "off"), False)}


@dataclass(frozen=True)
class Key:
    """The recipe key that an option becomes. `default` is the other trainer's, in our terms, where ours may differ."""

    name: str
    read: Reader
    default: Any = None


@dataclass(frozen=True)
class Epochs:
    """A value for a key that counts steps, which only the data can tell."""

    count: float


@dataclass
class Translation:
    """Recipe values for another trainer's job, what was not carried over, and notes on what differs."""

    values: dict[str, Any] = field(default_factory=dict)
    """By dotted key, with `data.1.source` for a second source. A `Path` is relative to the working directory."""
    origins: dict[str, str] = field(default_factory=dict)
    """The option that each value came from."""
    left: dict[str, list[str]] = field(default_factory=dict)
    """The options that were not carried over, by reason. Values are not kept, as some are passwords."""
    notes: list[str] = field(default_factory=list)
    ranks: int = 1
    model: str | None = None
    """The family or release that the job trains, as `init --model` names it."""

    def set(self, key: str, value: Any, origin: str) -> None:
        self.values[key], self.origins[key] = value, origin

    def leave(self, option: str, reason: str) -> None:
        if (option := " ".join(option.split())[:100]) not in (listed := self.left.setdefault(reason, [])):
            listed.append(option)

    def drop(self, pattern: str, reason: str) -> None:
        """Take back the keys that match, and list the options that gave them."""
        for key in [key for key in self.values if fnmatchcase(key, pattern)]:
            del self.values[key]
            if not (origin := self.origins.pop(key, key)).endswith("default"):
                self.leave(origin, reason)

    def left_out(self) -> list[str]:
        """The lines that list what was not carried over, by reason."""
        reasons = (f"{', '.join(options)}: {reason}." for reason, options in self.left.items())
        wrapper = TextWrapper(116, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
        return ["Not carried over:", *(line for each in reasons for line in wrapper.wrap(each))] if self.left else []


class Options:
    """One table of a trainer's options, by dotted name. It remembers which have been read."""

    def __init__(self, given: Mapping[str, Any], result: Translation, file: Path | None, prefix: str = "") -> None:
        """`file` is where they were written, and `prefix` what messages put before a name, such as `--`."""
        self.given, self.result, self.file, self.prefix = dict(_flattened(given)), result, file, prefix
        self.unread = dict(self.given)

    def take(self, name: str, read: Reader, default: Any = None) -> Any:
        """An option's value in our terms, or `default` if it is not given or is a choice that we lack."""
        self.unread.pop(name, None)
        if (value := self.given.get(name)) in (None, ""):
            return default
        if isinstance(read, Mapping):
            if (choice := str(value).lower()) not in read:
                instead = "" if default is None else f", so the recipe has {default}"
                self.result.leave(f"{self.prefix}{name} {value}", f"Kinoloom has no such choice{instead}")
            return read.get(choice, default)
        try:
            found = read(value)
        except ValueError as wanted:
            shown = "has no value" if value is True else f"is {reprlib.repr(value)}"
            where = f"{self.file}: " if self.file else ""
            raise InputError(f"{where}{self.prefix}{name} {shown}, but it should be {wanted}.") from None
        return self._found(found) if isinstance(found, Path) else found

    def carry(self, keys: Mapping[str, Key], data: str = "data") -> None:
        """Set each option's key. Of two options for one key, the later wins. `data` names the table for a source's."""
        for name, key in keys.items():
            ours, value = re.sub(r"^data\b", data, key.name), self.take(name, key.read, key.default)
            if value is None:
                continue
            if self.given.get(name) not in (None, ""):
                if self.result.values.get(ours, value) != value:
                    self.result.drop(ours, f"{self.prefix}{name} takes its place")
                self.result.set(ours, value, self.prefix + name)
            elif ours not in self.result.values:
                self.result.set(ours, value, f"{self.prefix}{name}'s default")

    def close(self, reasons: Reasons) -> None:
        """List every option that has not been read."""
        patterns = [(pattern, reason) for reason, names in reasons.items() for pattern in names.split()]
        for name, value in self.unread.items():
            other = "off or empty there too" if value in (None, False, "", [], {}) else NO_COUNTERPART
            reason = next((reason for pattern, reason in patterns if fnmatchcase(name, pattern)), other)
            self.result.leave(self.prefix + name, reason)
        self.unread.clear()

    def _found(self, written: Path) -> Path:
        """A trainer resolves paths from where it is started: here, or the folder of its file, or one above that."""
        places = (folder / written for folder in (Path(), *(self.file.absolute().parents if self.file else ())))
        return next(filter(os.path.exists, places), written)


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def number(value: Any) -> float:
    """A number, perhaps given as text, as on a command line or as YAML reads `1e-4`."""
    try:
        found = float(str(value))
    except ValueError:
        found = math.nan
    if not abs(found) < 2**53:
        raise ValueError("a number")
    return int(found) if found.is_integer() else found


def whole(value: Any) -> int:
    if not isinstance(found := number(value), int) or found < 0:
        raise ValueError("a whole number, 0 or more")
    return found


def positive(value: Any) -> int | None:
    """A count, where the trainer takes 0 or less for none."""
    return whole(value) if number(value) > 0 else None


def numbers(value: Any) -> list[float]:
    """A list of numbers, a single one, or text such as `(0.9, 0.99)`."""
    return [number(each) for each in (value if isinstance(value, list) else str(value).strip("()[] ").split(","))]


def boolean(value: Any) -> bool:
    if (found := _BOOLEANS.get(str(value).strip().lower())) is None:
        raise ValueError("true or false")
    return found


def text(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        raise ValueError("one piece of text, in quotes if it has spaces")
    return str(value)


def path(value: Any) -> Path:
    if re.search("[\0-\x1f]", text(value)):  # as in "D:\train\new", which holds a tab and a line break
        raise ValueError("a path, with / or \\\\ for each backslash")
    return Path(os.path.expanduser(text(value).replace("\\", "/")))  # noqa: PTH111 (it never raises)


def weights(value: Any) -> Path | str:
    """A path, or a Hub id as it is."""
    is_file = re.search(r"\.(safetensors|pth?|ckpt|bin|gguf)$", text(value), re.IGNORECASE)
    return text(value) if is_hub_id(text(value)) and not is_file else path(value)


def tables(value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError("a list of tables")
    return value
