"""How other programs store a family's weights. A family's own `formats.py` has `describe(family) -> Formats`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from kinoloom.families.base import Family
from kinoloom.families.hunyuan15.names import Names

if TYPE_CHECKING:
    from torch import Tensor

    from kinoloom.families.batch import Context

FormatName = Literal["diffusers", "kohya", "comfyui", "native"]
Noise = Callable[..., "Tensor"]
"""Random numbers of a shape."""


@dataclass(frozen=True)
class Dialect:
    """One program's way with a network's parts, which are diffusers' models such as `transformer`."""

    names: Names = field(default_factory=lambda: Names({}))
    """Of the tensors in a file of whole weights."""
    renamed: Names | None = None
    """Of the layers in an adapter, where the program has renamed them on loading the weights."""
    adapts: tuple[str, ...] = ("",)
    """How the program's names begin for the layers that it reads from an adapter."""
    lacks: tuple[str, ...] = ()
    """How our names begin for the modules that the program does not have."""
    remedy: str = ""
    """What to do about those."""
    config: Mapping[str, Any] | None = None
    """The `config.json` beside whole weights, where it is not diffusers'."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """What the program expects in an adapter's header."""

    @property
    def adapter_names(self) -> Names:
        return self.renamed or self.names


@dataclass(frozen=True)
class Formats:
    dialects: Mapping[FormatName, Dialect]
    """For each format whose program runs this family."""
    probe: Callable[[Any, Noise], "Context"]
    """Given the network, random inputs that reach all of its weights, for a video of two latent frames."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """What people call a part in the names of files, where they do not use diffusers' word."""


def formats_of(family: Family) -> Formats:
    return import_module(f"{__package__}.{family.settings.family}.formats").describe(family)
