"""From a run's layers to checked files."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch

from kinoloom.console import say
from kinoloom.errors import InputError
from kinoloom.export.checking import Check
from kinoloom.export.pairs import joined, pairs_of
from kinoloom.export.staging import staged
from kinoloom.export.writing import SUFFIX, Writer
from kinoloom.families.base import Family
from kinoloom.families.common.names import Named, Pair
from kinoloom.families.formats import FormatName, Piece, formats_of
from kinoloom.weights.layers import Layer
from kinoloom.weights.loading import empty_network, named_weights

_PEFT_FILE = "pytorch_lora_weights.safetensors"


@dataclass(frozen=True)
class Export:
    paths: list[Path]
    """A file or folder for each part of the network that was trained."""
    difference: float
    """Of the predictions, relative to their size."""
    tolerance: float


class Exporter:
    """`base` is the fingerprint that the family's own weights had in training, if they must still have it."""

    def __init__(
        self,
        family: Family,
        format: FormatName,
        dtype: torch.dtype,
        header: Mapping[str, str],
        base: str | None = None,
    ) -> None:
        self.family, self.formats, self.base = family, formats_of(family), base
        self.writer = Writer(format, self.formats.dialect(format), dtype, header)

    def adapter(self, adapters: Sequence[Layer], out: Path, below: Sequence[Layer] = ()) -> Export:
        """Write adapters as one, which fits the base model with `below` applied."""
        adapter = joined(adapters)
        pairs = pairs_of(adapter)
        self.writer.check_mapped(pairs)
        parts: dict[str, dict[str, Pair]] = defaultdict(dict)
        for name, pair in pairs.items():
            part, module = self.formats.split(name)
            parts[part][module] = pair
        usual = self.writer.for_peft and len(parts) == 1 and not self.formats.labels
        folder, names = self._places(out, {part: _PEFT_FILE if usual else self._file(part) for part in parts})
        with staged(folder, names.values(), self._inputs()) as stage:
            for part, name in names.items():
                self.writer.adapter(stage / name, part, parts[part], adapter.scale)
            check = self._check([*below, *adapters])
            difference = check.adapter(stage, adapter, below)
        return Export([folder / name for name in names.values()], difference, check.tolerance)

    def weights(self, layers: Sequence[Layer], out: Path) -> Export:
        """Write the base model with the layers applied."""
        writer, dialect, network = self.writer, self.writer.dialect, empty_network(self.family)
        writer.check_mapped(named_weights(network))
        if writer.format == "diffusers" and _is_file(out):
            raise InputError(f"--out {out} names a file, but diffusers keeps whole weights in a folder; name one.")
        in_folders = (writer.format == "diffusers" or dialect.config) and not _is_file(out)
        pieces = {part: self.formats.pieces(dialect, part) for part in self._parts_to_write(layers)}
        folder, names = self._places(out, {part: part if in_folders else self._file(part) for part in pieces})
        with staged(folder, names.values(), self._inputs()) as stage:
            for part, name in names.items():
                say(f"Writing {folder / name}")
                tensors = chain.from_iterable(self._tensors(piece, layers) for piece in pieces[part])
                if in_folders:
                    config = json.loads(getattr(network, part).to_json_string())
                    writer.folder(
                        stage / name, part, tensors, dialect.config(part, config) if dialect.config else config
                    )
                else:
                    writer.file(stage / name, part, tensors)
            check = self._check(layers)
            difference = check.weights({stage / name: pieces[part] for part, name in names.items()})
        return Export([folder / name for name in names.values()], difference, check.tolerance)

    def _parts_to_write(self, layers: Sequence[Layer]) -> list[str]:
        """Those that training changed. Parts that share modules go together, less any that another holds whole."""
        borrowed = {module for modules in self.writer.dialect.borrowed.values() for module in modules}
        changed = {self.formats.split(name)[0] for layer in layers for name in layer.tensors}
        chosen = self.formats.parts if borrowed or not changed else changed
        return [part for part in self.formats.parts if part in chosen and part not in borrowed]

    def _tensors(self, piece: Piece, layers: Sequence[Layer]) -> Iterator[Named]:
        """Under their stored names. Unlike `stack`, this merges nothing outside the piece."""
        inside = f"{piece.module}."

        def own() -> Iterator[Named]:
            for name, tensor in self.family.weights():
                if name.startswith(inside):
                    for layer in layers:
                        tensor = layer.over(name, tensor)
                    yield name.removeprefix(inside), tensor

        return ((piece.prefix + name, tensor) for name, tensor in piece.names.to_native(own()))

    def _check(self, layers: Sequence[Layer]) -> Check:
        say("Reading the export back, to compare it with the trained model")
        check, settings = Check(self.family, layers, self.writer.dtype), self.family.settings
        if self.base not in (None, check.base):
            raise InputError(
                f"The weights of {settings.path or settings.family} are not those that the run was trained on; "
                "restore them, or name the ones to use with model.path=FOLDER."
            )
        return check

    def _file(self, part: str) -> str:
        return self.formats.labels.get(part, part) + SUFFIX

    def _places(self, out: Path, names: dict[str, str]) -> tuple[Path, dict[str, str]]:
        """The folder, and each part's name in it."""
        if not _is_file(out):
            return out, names
        if len(names) > 1:
            raise InputError(
                f"--out {out} names a file, but this model has {' and '.join(names.values())}; name a folder."
            )
        return out.parent, dict.fromkeys(names, out.name)

    def _inputs(self) -> list[Path]:
        values = self.family.settings.plain().values()
        return [Path(value) for value in values if isinstance(value, str) and Path(value).is_absolute()]


def _is_file(out: Path) -> bool:
    return out.suffix == SUFFIX
