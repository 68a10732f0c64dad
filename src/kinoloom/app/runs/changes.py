"""Telling a user how two sets of settings, or two indexes, differ."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from kinoloom.data.index.table import Index

_SHOWN = 5


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def changed_settings(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted({*then, *now}):
        old, new = (json.dumps(side[name]) if name in side else "not set" for side in (then, now))
        if old != new:
            yield f"{name}: {old} → {new}"


def changed_clips(then: Index, now: Index) -> dict[str, list[str]]:
    """The ids of the readable clips that differ, by how they do."""
    old, new = (
        dict(zip(*(index.column(name)[index.column("usable")].tolist() for name in ("id", "content")), strict=True))
        for index in (then, now)
    )
    return {
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "changed in content or caption": [name for name in new if name in old and old[name] != new[name]],
    }


def describe_clips(changes: Mapping[str, list[str]]) -> Iterator[str]:
    for verb, names in changes.items():
        if names:
            more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
            yield f"clips {verb}: {', '.join(names[:_SHOWN])}{more}"
