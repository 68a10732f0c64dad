"""Exporting a run's weight deltas: write the files, read them back to check them, and move them into place."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.exhaustion import exhausted
from kinoloom.core.machine import Machine
from kinoloom.core.settings.marks import Mark
from kinoloom.engine.weights.building import stored_schemes
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.engine.weights.loading import empty_network, named_weights
from kinoloom.engine.weights.updates import Update
from kinoloom.families.base import Family
from kinoloom.families.common.names import Named
from kinoloom.families.formats import FormatName, Piece
from kinoloom.io.console import say
from kinoloom.tools.export.adapters import Adapters
from kinoloom.tools.export.checking import Comparison, ExportChecker
from kinoloom.tools.export.staging import exported_step, staged
from kinoloom.tools.export.writing import SUFFIX, Writer

_PEFT_FILE = "pytorch_lora_weights.safetensors"
_UNCHECKED = "The export is unchecked, as it could not be read back"
_QUANTIZED = (
    "The base model is quantized, and these weights keep its rounding; "
    "to merge into a 16-bit file instead, name one with model.transformer=FILE."
)


@dataclass
class Export:
    """What an export wrote, and how it was checked."""

    paths: list[Path]
    """A file or folder for each part of the network that was trained."""
    comparison: Comparison | None = None
    """The strictest comparison that was made, or None if the export is unchecked."""
    warnings: list[str] = field(default_factory=list)
    """What the user should know, such as what could not be checked."""
    replaced: dict[Path, int] = field(default_factory=dict)
    """The earlier exports that were at `paths`, each with its step."""

    @contextmanager
    def checking(self, otherwise: str) -> Iterator[None]:
        """Run a check. A mismatch rejects the export; any other failure adds a warning that begins with `otherwise`."""
        try:
            yield
        except Exception as error:
            if isinstance(error, KinoloomError) and not exhausted(error):
                raise
            reason = "the host ran out of memory" if exhausted(error) else f"{type(error).__name__}: {error}"
            self.warnings.append(f"{otherwise} ({reason}).")


class Exporter:
    """Exports a family's weights in one format. A `name` goes before each file's, so that steps can share a folder."""

    def __init__(
        self, family: Family, format: FormatName, dtype: torch.dtype, header: Mapping[str, str], name: str = ""
    ) -> None:
        self.family, self.formats, self.name = family, family.export_formats(), name
        self.writer = Writer(format, self.formats.dialect(format), dtype, header)
        self.checker = ExportChecker(family, dtype, self.writer.dialect)

    def adapter(self, deltas: Sequence[WeightDelta], out: Path, below: Sequence[WeightDelta] = ()) -> Export:
        """Write adapters as one. `below` is what they were trained over, which only a DoRA's file depends on."""
        adapters = Adapters(self.family, deltas, below)
        self.writer.check_mapped(adapters.layers)
        parts: dict[str, dict[str, Callable[[], Update]]] = defaultdict(dict)
        for name in chain(adapters.layers, *self.formats.fused(self.writer.dialect, adapters.rescaled)):
            part, module = self.formats.split(name)
            parts[part][module] = partial(adapters.exported, name)
        folder, names = self._adapter_destinations(parts, out)
        export = self._export(folder, names)
        with staged(folder, names.values(), self._inputs()) as stage:
            for part, name in names.items():
                self.writer.adapter(stage / name, part, parts[part])
            with export.checking(_UNCHECKED):
                export.comparison = self.checker.adapter(stage, adapters)
        return export

    def adapter_paths(self, deltas: Sequence[WeightDelta], out: Path) -> list[Path]:
        """The files that `adapter` would write. No tensor is read."""
        parts = {self.formats.split(layer)[0] for delta in deltas for layer in delta.layers}
        folder, names = self._adapter_destinations(parts, out)
        return [folder / name for name in names.values()]

    def weights(self, deltas: Sequence[WeightDelta], out: Path) -> Export:
        """Write the base model with the deltas applied."""
        writer, dialect, network = self.writer, self.writer.dialect, empty_network(self.family)
        writer.check_mapped(named_weights(network))
        if unloaded := {part for delta in deltas for part in delta.parts} & set(self.formats.absent):
            raise InputError(
                f"This run keeps what the {self.formats.labels[min(unloaded)]} expert learned, but does not load it; "
                "add model.load_other_expert=true."
            )
        if writer.format == "diffusers" and _is_file(out):
            raise InputError(f"--out {out} names a file, but diffusers keeps whole weights in a folder; name one.")
        in_folders = (writer.format == "diffusers" or dialect.config) and not _is_file(out)
        pieces = {part: self.formats.pieces(dialect, part) for part in self._parts_to_write(deltas)}
        out = out / self.name if in_folders else out
        folder, names = self._destinations(out, {part: part if in_folders else self._file(part) for part in pieces})
        export, trained = self._export(folder, names), partial(self._trained, deltas)
        if stored_schemes(self.family):
            export.warnings.append(_QUANTIZED)
        with staged(folder, names.values(), self._inputs()) as stage:
            for part, name in names.items():
                say(f"Writing {folder / name}")
                layout = _native_tensors(
                    pieces[part], lambda piece: named_weights(network.get_submodule(piece.module)).items()
                )
                tensors = _native_tensors(pieces[part], trained)
                if in_folders:
                    config = json.loads(getattr(network, part).to_json_string())
                    config = dialect.config(part, config) if dialect.config else config
                    writer.folder(stage / name, part, layout, tensors, config)
                else:
                    writer.file(stage / name, part, layout, tensors)
            say("Reading the export back, to compare it with the trained model")
            files = {stage / name: pieces[part] for part, name in names.items()}
            with export.checking(_UNCHECKED):
                export.comparison = self.checker.tensors(files, trained)
            if Machine.of(torch.device("cpu")).holds_network(sum(weight.numel() for weight in network.parameters())):
                with export.checking("The predictions were not compared"):
                    export.comparison = self.checker.predictions(files, deltas)
        return export

    def _parts_to_write(self, deltas: Sequence[WeightDelta]) -> list[str]:
        """The parts that training changed. Parts that share modules go together, less any that another holds whole."""
        borrowed = {module for modules in self.writer.dialect.borrowed.values() for module in modules}
        changed = {self.formats.split(name)[0] for delta in deltas for name in delta.tensors}
        chosen = self.formats.parts if borrowed or not changed else changed
        return [part for part in self.formats.parts if part in chosen and part not in borrowed]

    def _trained(self, deltas: Sequence[WeightDelta], piece: Piece) -> Iterator[Named]:
        """A piece's tensors with the deltas applied. Unlike `stack`, this merges nothing outside the piece."""
        inside = f"{piece.module}."
        for name, tensor in self.family.weights():
            if name.startswith(inside):
                for delta in deltas:
                    tensor = delta.over(name, tensor)
                yield name.removeprefix(inside), tensor

    def _file(self, part: str) -> str:
        label = self.formats.labels.get(part, "" if self.name and len(self.formats.parts) == 1 else part)
        return "-".join(filter(None, (self.name, label))) + SUFFIX

    def _adapter_destinations(self, parts: Collection[str], out: Path) -> tuple[Path, dict[str, str]]:
        if len(parts) == 1 and not self.formats.labels and (self.name or self.writer.for_peft):
            return self._destinations(out, dict.fromkeys(parts, self.name + SUFFIX if self.name else _PEFT_FILE))
        return self._destinations(out, {part: self._file(part) for part in parts})

    def _export(self, folder: Path, names: Mapping[str, str]) -> Export:
        """An export to these places, with what it replaces, and a warning if it leaves another expert's old file."""
        paths = [folder / name for name in names.values()]
        export = Export(paths, replaced={path: step for path in paths if (step := exported_step(path)) is not None})
        in_folder = all(name == self._file(part) for part, name in names.items())
        for other in (folder / self._file(part) for part in self.formats.labels if in_folder and part not in names):
            if (step := exported_step(other)) is not None:
                export.warnings.append(
                    f"{other} is left from an earlier export, of step {step}, and this one has no such expert; "
                    "remove it, unless you mean to use the two as a pair."
                )
        return export

    def _destinations(self, out: Path, names: dict[str, str]) -> tuple[Path, dict[str, str]]:
        """The folder, and each part's name in it."""
        if not _is_file(out):
            return out, names
        if len(names) > 1:
            raise InputError(
                f"--out {out} names a file, but this model has {' and '.join(names.values())}; name a folder."
            )
        return out.parent, dict.fromkeys(names, out.name)

    def _inputs(self) -> list[Path]:
        values = self.family.settings.marked(Mark.LOCATION).values()
        return [Path(value) for value in values if isinstance(value, str)]


def _native_tensors(pieces: Sequence[Piece], tensors: Callable[[Piece], Iterable[Named]]) -> Iterator[Named]:
    """The pieces' tensors, fused and named as their file has them."""
    for piece in pieces:
        yield from ((piece.prefix + name, tensor) for name, tensor in piece.names.to_native(tensors(piece)))


def _is_file(out: Path) -> bool:
    return out.suffix == SUFFIX
