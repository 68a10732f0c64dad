"""How other programs store a family's weights, as `Family.export_formats` describes it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from kinoloom.core.errors import InputError
from kinoloom.families.common.names import SAME, Names

if TYPE_CHECKING:
    from torch import Tensor

FormatName = Literal["diffusers", "kohya", "comfyui", "native"]


@dataclass(frozen=True)
class Piece:
    """One of our modules, as it is stored in a file of whole weights."""

    module: str
    names: Names
    prefix: str


@dataclass(frozen=True)
class Companions:
    """What a program expects in a file of whole weights beside the network, such as a VAE and a config."""

    tensors: Mapping[str, "Tensor"] = field(default_factory=dict)
    header: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Dialect:
    """How one program, such as ComfyUI, names and lays out a network's tensors."""

    names: Names | Mapping[str, Names] = SAME
    """The program's tensor names in a file of whole weights: one table for every part, or a table for each."""
    prefix: str = ""
    """The prefix of every tensor name in a file of whole weights."""
    config: Callable[[str, dict[str, Any]], Mapping[str, Any]] | None = None
    """A function from a part's name and diffusers' config to the `config.json` beside its whole weights."""
    borrowed: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For each part, the modules of other parts that are stored in its file, each with its prefix there."""
    companions: Callable[[], Companions] = Companions
    """Reads what is copied from the base model into a file of whole weights."""
    renamed: Names | None = None
    """The layer names in a LoRA file, where the program renames layers as it loads the weights."""
    adapts: tuple[str, ...] = ("",)
    """The prefixes, in the program's names, of the layers that it reads from a LoRA file."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The entries that the program expects in a LoRA file's header."""
    lacks: tuple[str, ...] = ()
    """The prefixes, in our names, of the modules that the program does not have."""
    remedy: str = ""
    """The advice to give when an export is refused because of `lacks`."""

    def tensor_names(self, part: str) -> Names:
        return self.names if isinstance(self.names, Names) else self.names[part]

    def layer_names(self, part: str) -> Names:
        return self.renamed or self.tensor_names(part)


@dataclass(frozen=True)
class Formats:
    """A family's export formats, and how its network divides into files."""

    dialects: Mapping[FormatName, Dialect]
    """The dialect of each export format whose program runs this family. Empty if it cannot be exported."""
    parts: tuple[str, ...] = ("transformer",)
    """The network's modules that are diffusers' models. Each is a file or folder of its own."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The words in a file's name that tell parts of one architecture apart."""
    probe_side: int = 4
    """H and W of the latents on which an export is checked."""
    absent: tuple[str, ...] = ()
    """The experts that the model has, but that are not loaded. An adapter may still be read or written for one."""
    optional_layers: tuple[str, ...] = ()
    """Words in the names of layers that only some of the family's models have. An adapter for them is passed over."""
    named_part: Callable[[Path], str | None] | None = None
    """A function from an adapter's file to the part that its name says, where people use other words than `labels`."""

    def part_in_name(self, file: Path) -> str | None:
        """The part that the name of an adapter's file says it is for."""
        if self.named_part:
            return self.named_part(file)
        labelled = [part for part, label in self.labels.items() if _letters(label) in _letters(file.name)]
        return labelled[0] if len(labelled) == 1 else None

    def fused(self, dialect: Dialect, layers: Iterable[str]) -> list[list[str]]:
        """For each of a program's layers that holds several of ours, and any of `layers`, all those that it holds."""
        groups = {}
        for part, layer in map(self.split, layers):
            names = dialect.layer_names(part)
            native = names.native(layer)
            groups[part, native] = [f"{part}.{name}" for name in names.diffusers(native)]
        return [group for group in groups.values() if len(group) > 1]

    @property
    def fuses(self) -> bool:
        """Whether some program stores several of our layers as one."""
        tables = (dialect.layer_names(part) for dialect in self.dialects.values() for part in self.parts)
        return any(len(parts) > 1 for names in tables for parts in names.rows.values())

    def split(self, name: str) -> tuple[str, str]:
        """The part that holds one of our modules or tensors, and the rest of its name."""
        part = next(part for part in (*self.parts, *self.absent) if f"{name}.".startswith(f"{part}."))
        return part, name[len(part) + 1 :]

    def pieces(self, dialect: Dialect, part: str) -> list[Piece]:
        """The modules that a part's file of whole weights holds."""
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


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
