"""One folder per model. Each exports its `FAMILY`, and nothing outside knows a model's name.

The rest of the program sees a model through `base`, `batch`, `network` and `formats`. Every network attends through
`attention`, `kernels` and `rotary`. `common/` is no model: it finds and loads the weights of those that have some.
"""

import pkgutil
from functools import cache
from importlib import import_module

from kinoloom.families.base import Family, ModelSettings, Sources


def family_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg and module.name != "common")


@cache
def family_type(name: str) -> type[Family]:
    return import_module(f"{__name__}.{name}").FAMILY


def open_family(settings: ModelSettings, sources: Sources | None = None) -> Family:
    """The family that `settings` name. For a run that has begun, give the `sources` that it recorded."""
    return family_type(settings.family)(settings, sources)
