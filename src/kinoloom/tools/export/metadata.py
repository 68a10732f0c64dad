"""What an export's header says of its origin. Exports are shared, so it holds no secret and no place."""

import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import safe_open

from kinoloom.core.settings import is_url
from kinoloom.families.base import Family
from kinoloom.io.storage import redact

VERSION = "kinoloom.version"
"""The key that every export has."""
PART = "kinoloom.part"
"""The part of the network that a file belongs to."""
PEFT_CONFIG = "lora_adapter_metadata"
"""Where diffusers keeps peft's config."""

_ACCESS = ("credentials", "endpoint")


def origin(
    family: Family, recipe: Mapping[str, Any], triggers: Sequence[str], step: int, *, ema: bool
) -> dict[str, str]:
    """A base model is named by its Hub id, or else by the last word of its path."""
    base = family.settings.base_model
    return {
        "format": "pt",
        VERSION: version("kinoloom"),
        "kinoloom.family": family.settings.family,
        "kinoloom.base_model": Path(base).name if _is_place(base) or Path(base).exists() else base,
        "kinoloom.step": str(step),
        "kinoloom.ema": json.dumps(ema),
        "kinoloom.recipe": json.dumps(public(recipe)),
        "modelspec.trigger_phrase": ", ".join(dict.fromkeys(filter(None, triggers))),
    }


def public(value: Any) -> Any:
    """Plain values without those that are paths or URLs, or that give access to a store."""
    if isinstance(value, Mapping):
        kept = (key for key in value if key not in _ACCESS and not _is_place(key) and not _is_place(value[key]))
        return {key: public(value[key]) for key in kept}
    if isinstance(value, list | tuple):
        return [public(each) for each in value if not _is_place(each)]
    return redact(value) if isinstance(value, str) else value


def read_header(file: Path) -> dict[str, str]:
    with safe_open(file, "pt") as opened:
        return opened.metadata() or {}


def _is_place(value: object) -> bool:
    return isinstance(value, str) and (
        is_url(value) or Path(value).is_absolute() or value.startswith(("./", "../", "~"))
    )
