"""How other programs store a family's weights, as `Family.export_formats` describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from kinoloom.core.errors import InputError
from kinoloom.families.common.names import SAME, Names

FormatName = Literal["diffusers", "kohya", "comfyui", "native"]


@dataclass(frozen=True)
class Piece:
    """One of our modules, as it is stored in a file of whole weights."""

    module: str
    names: Names
    prefix: str


@dataclass(frozen=True)
class Dialect:
    """One program's way with a network's parts."""

    names: Names | Mapping[str, Names] = SAME
    """Of the tensors in whole weights: for every part, or for each."""
    prefix: str = ""
    """What comes before those."""
    config: Callable[[str, dict[str, Any]], Mapping[str, Any]] | None = None
    """The `config.json` beside a part's whole weights, given its name and diffusers' config."""
    borrowed: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For a part, the modules of others that are stored with it, and what their names begin with there."""
    renamed: Names | None = None
    """Of the layers in an adapter, where the program has renamed them on loading the weights."""
    adapts: tuple[str, ...] = ("",)
    """How the program's names begin for the layers that it reads from an adapter."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """What the program expects in an adapter's header."""
    lacks: tuple[str, ...] = ()
    """How our names begin for the modules that the program does not have."""
    remedy: str = ""
    """What to do about those."""

    def tensor_names(self, part: str) -> Names:
        return self.names if isinstance(self.names, Names) else self.names[part]

    def layer_names(self, part: str) -> Names:
        return self.renamed or self.tensor_names(part)


@dataclass(frozen=True)
class Formats:
    dialects: Mapping[FormatName, Dialect]
    """For each format whose program runs this family."""
    parts: tuple[str, ...] = ("transformer",)
    """The network's modules that are diffusers' models. Each is a file or folder of its own."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The words in a file's name that tell parts of one architecture apart."""
    probe_side: int = 4
    """H and W of the latents on which an export is checked."""

    def split(self, name: str) -> tuple[str, str]:
        """The part that holds one of our modules or tensors, and the rest of its name."""
        part = next(part for part in self.parts if f"{name}.".startswith(f"{part}."))
        return part, name[len(part) + 1 :]

    def pieces(self, dialect: Dialect, part: str) -> list[Piece]:
        """All that a part's whole weights hold."""
        modules = {part: "", **dialect.borrowed.get(part, {})}
        return [
            Piece(module, dialect.tensor_names(self.split(module)[0]), dialect.prefix + prefix)
            for module, prefix in modules.items()
        ]

    def dialect(self, name: FormatName) -> Dialect:
        if not self.dialects:
            raise InputError(
                "This model's family has no export formats; generate with `kinoloom sample`, or give the family "
                "an `export_formats` method."
            )
        if name not in self.dialects:
            fault = "its program does not run this model" if name in get_args(FormatName) else "there is no such format"
            raise InputError(f"--format is {name}, but {fault}; use one of {', '.join(self.dialects)}.")
        return self.dialects[name]
