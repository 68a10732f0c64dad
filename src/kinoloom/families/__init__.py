"""One folder per model. Each exports its `FAMILY`, and nothing outside knows a model's name."""

import pkgutil
from functools import cache
from importlib import import_module

from kinoloom.families.base import Family, ModelSettings


def family_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


@cache
def family_type(name: str) -> type[Family]:
    return import_module(f"{__name__}.{name}").FAMILY


def open_family(settings: ModelSettings) -> Family:
    return family_type(settings.family)(settings)
