"""`key=value` arguments, applied to a recipe's plain values."""

from contextlib import suppress
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.engine.training.settings import IN_EPOCHS
from kinoloom.io.documents import MAX_NESTING, parse_toml


def apply_override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(
            f"The argument {override[:200]!r} is not an override; write key=value, such as train.steps=50."
        )
    parts = key.replace("[", ".").replace("]", "").split(".")
    if len(parts) > MAX_NESTING:
        raise InputError(f"The override of {key[:200]} is over the limit of {MAX_NESTING} levels; correct its key.")
    _assign(values, parts, _value(text), key)
    for pair in IN_EPOCHS.items():  # train.epochs=20 takes the place of a file's train.steps, and the reverse
        for given, other in (pair, pair[::-1]):
            if text and parts == ["train", given]:
                _assign(values, ["train", other], None, key)


def _value(text: str) -> Any:
    """TOML, or else the text itself. With no text, None, which removes the key."""
    with suppress(ValueError):
        [value] = parse_toml(f"value = {text}").values()  # only text with several lines gives more
        return value
    return text or None


def _assign(node: Any, parts: list[str], value: Any, key: str) -> None:
    """A part that meets a list is a place in it, or else applies to every table in it."""
    part, *rest = parts
    place: Any = int(part) if isinstance(node, list) and part.isdecimal() and len(part) < 10 else part
    if isinstance(node, list) and place is part:
        for table in node:
            _assign(table, parts, value, key)
    elif not (isinstance(node, dict) or (isinstance(node, list) and place < len(node))):
        raise InputError(f"The override of {key} finds nothing at {part!r}; check it against the recipe.")
    elif rest:
        _assign(node.setdefault(place, {}) if isinstance(node, dict) else node[place], rest, value, key)
    elif value is None and isinstance(node, dict):
        node.pop(place, None)
    else:
        node[place] = value
