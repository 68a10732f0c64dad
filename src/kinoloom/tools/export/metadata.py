"""The metadata in an export's safetensors header. Exports are shared, so it holds no credential and no location."""

import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import safe_open

from kinoloom.core.settings import Settings, is_name
from kinoloom.core.settings.marks import Mark
from kinoloom.engine.weights.adapter_files import HAS_EXPERTS
from kinoloom.families.base import Family
from kinoloom.io.storage import redact
from kinoloom.io.storage.redaction import split_secrets

VERSION = "kinoloom.version"
"""The key that every export has."""
STEP = "kinoloom.step"


def origin(family: Family, recipe: Settings, triggers: Sequence[str], step: int, *, ema: bool) -> dict[str, str]:
    """The header's entries on where an export came from. A base model is named by its Hub id, or its file's name."""
    base = getattr(family.settings, "transformer", None) or family.settings.path or family.settings.family
    if not is_name(base) or Path(base).exists():
        base = Path(split_secrets(base)[0]).name
    return {
        "format": "pt",
        VERSION: version("kinoloom"),
        "kinoloom.family": family.settings.family,
        "kinoloom.base_model": base,
        HAS_EXPERTS: json.dumps(family.boundary is not None),
        STEP: str(step),
        "kinoloom.ema": json.dumps(ema),
        "kinoloom.recipe": json.dumps(public(recipe)),
        "modelspec.trigger_phrase": ", ".join(dict.fromkeys(filter(None, triggers))),
    }


def public(settings: Settings, among: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The plain values that may be shared: all but those marked as locations, with any URL in a text redacted."""
    values = settings.marked(Mark.STEP, Mark.NEUTRAL, among=among)
    return dict(json.loads(redact(json.dumps(values, ensure_ascii=False))))


def read_header(file: Path) -> dict[str, str]:
    with safe_open(file, "pt") as opened:
        return opened.metadata() or {}
