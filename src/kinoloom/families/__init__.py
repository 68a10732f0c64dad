"""The model families, one folder each. Nothing outside a family's folder knows its name.

The rest of the program sees a model through `base`, `batch`, `network` and `formats`. Every network attends through
`attention`, `kernels` and `rotary`. `common/` is not a family: it finds and loads released weights.
"""

from kinoloom.core.registry import Registry
from kinoloom.families.base import Family, ModelSettings, Sources

# Only the folders are searched, as the modules beside them import torch.
FAMILIES: Registry[Family] = Registry(Family, __name__, "kinoloom.families", folders_only=True)


def open_family(settings: ModelSettings, sources: Sources | None = None) -> Family:
    """The family that `settings` name. For a run that has begun, give the `sources` that it recorded."""
    return FAMILIES[settings.family](settings, sources)
