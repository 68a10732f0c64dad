"""Reading other programs' adapters into our names: which layer each tensor is for, and which expert."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.engine.weights.adapter_keys import MODULATION, WHOLE, StoredAdapter
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.engine.weights.fusing import split
from kinoloom.engine.weights.loading import empty_network
from kinoloom.engine.weights.updates import Difference, Update
from kinoloom.families.base import Family
from kinoloom.families.common.names import Names, some
from kinoloom.io.console import count, say

PART = "kinoloom.part"
"""The key, in an export's header, of the part of the network that the file belongs to."""
HAS_EXPERTS = "kinoloom.has_experts"
"""The key that says whether that part was one of several experts, as `true` or `false`."""

Paths = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class AdapterFile:
    """What one file changes."""

    path: Path
    updates: Mapping[str, Update]
    """By the name of their weight. Their tensors are views of the mapped file."""
    summary: str
    """A sentence on what it holds, which expert it goes into and why, and what is left out."""


def read_adapter(paths: Paths, family: Family, *, announce: bool = False) -> WeightDelta:
    """The adapter to start a run with, from files or folders, with alpha folded in so that its scale is 1.

    Ranks that add nothing are dropped, which undoes the padding of a fused layer. So layers may differ in rank. With
    `announce`, say what goes into which expert.
    """
    reader, listed = AdapterReader(family), [paths] if isinstance(paths, str | Path) else paths
    files = [file for path in listed for file in reader.read(path)]
    _check_one_learns(files, reader)
    tensors: dict[str, Tensor] = {}
    for file, name, update in distinct_updates(files):
        if isinstance(update, Difference):
            raise InputError(
                f"{file.path} holds a whole difference for {name}, as step-distillation files do, and no adapter can "
                "train on from that; to preview with it, give it in validation.loras or to `sample --lora`."
            )
        factors = dict(update.folded().factors)
        if factors[update.lead].any() or update.rescales:
            for down, up in (pair for pair in update.pairs if pair[0] in factors):
                used = factors[up].any(dim=0)
                factors[down], factors[up] = factors[down][used], factors[up][:, used]
            tensors |= {f"{name.removesuffix('.weight')}.{factor}": each for factor, each in factors.items()}
    if announce:
        for file in files:
            say(f"Starting from {file.summary}")
    return WeightDelta(tensors)


def distinct_updates(files: Sequence[AdapterFile]) -> Iterator[tuple[AdapterFile, str, Update]]:
    """The updates of files that make one adapter between them, so that no weight may have two."""
    seen: dict[str, AdapterFile] = {}
    for file in files:
        for name, update in file.updates.items():
            if (other := seen.setdefault(name, file)) is not file:
                raise InputError(
                    f"{other.path} and {file.path} are two adapters for {name.removesuffix('.weight')}; name the one "
                    "file to start from, or if they are for two experts, put HIGH and LOW in their names."
                )
            yield file, name, update


def _check_one_learns(files: Sequence[AdapterFile], reader: "AdapterReader") -> None:
    """Refuse files that are all for an expert that the recipe freezes."""
    parts = {name.partition(".")[0] for file in files for name in file.updates}
    if reader.frozen_experts and parts <= reader.frozen_experts:
        label = reader.formats.labels[min(reader.frozen_experts)]
        raise InputError(
            f"{files[0].path} adapts the {label} expert, which this run does not train; add the other expert's file, "
            "or change model.trains. To preview with this one, give it in validation.loras."
        )


class AdapterReader:
    """Reads adapters for one model. It knows the model's weights under every name that they go by."""

    def __init__(self, family: Family) -> None:
        formats, network = family.export_formats(), empty_network(family)
        if not formats.dialects:
            raise InputError(
                f"The {family.name} family has no export formats, so it reads no LoRA file; to go on from a run of "
                "it, give that run as model.path."
            )
        self.family, self.formats = family.settings.family, formats
        self.experts, self._parts = tuple(formats.labels) if network.experts else (), (*formats.parts, *formats.absent)
        frozen = network.frozen_modules(family.tasks)
        self.frozen_experts = {*formats.absent, *(x for x in network.experts if network.get_submodule(x) in frozen)}
        for part in formats.absent:  # it has the shapes of the expert that is loaded
            network.add_module(part, network.get_submodule(formats.parts[0]))
        self.shapes = {name: weight.shape for name, weight in network.named_parameters(remove_duplicate=False)}
        modules = network.named_modules(remove_duplicate=False)
        self._linear = {f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear)}
        self._known: dict[str, dict[str, tuple[Names, str]]] = defaultdict(dict)
        """By a module's name with underscores for dots, as kohya writes it, and then by part."""
        for name in self.shapes:
            if not name.endswith(".bias"):
                part, module = formats.split(name.removesuffix(".weight"))
                tables = (
                    x for each in formats.dialects.values() for x in (each.tensor_names(part), each.layer_names(part))
                )
                for names in {id(each): each for each in tables}.values():
                    theirs = names.native(module)
                    self._known[theirs.replace(".", "_")].setdefault(part, (names, theirs))

    def read(self, path: str | Path, expert: str | None = None) -> list[AdapterFile]:
        """Each file of an adapter. `expert`, such as `high`, says which one it is for, whatever it is named."""
        return [self._read(StoredAdapter(file), expert) for file in _files(Path(path))]

    def _read(self, stored: StoredAdapter, expert: str | None) -> AdapterFile:
        file, (part, reason) = stored.file, self._part_of(stored, expert)
        if part not in (None, *self._parts):
            raise InputError(f"{file} is for {part}, which this {self.family} model lacks; check the [model] table.")
        by_keys = any(module.startswith(f"{each}.") for module in stored.modules for each in self.experts[1:])
        found = {
            module: self._candidates(module, part, by_keys=by_keys)
            for module, tensors in stored.modules.items()
            if tensors.keys() != {MODULATION}
        }
        absent = [module for module in found if not found[module]]
        unknown = [module for module in absent if not any(word in module for word in self.formats.optional_layers)]
        if unknown or len(absent) == len(found):
            raise self._no_layer(file, unknown or list(stored.modules))
        updates: dict[str, Update] = {}
        for module, candidates in found.items():
            if len(candidates) > 1 and not candidates.keys() <= set(self.experts):
                labels = " or ".join(self.formats.labels.get(each, each) for each in candidates)
                raise InputError(f"{file} does not say which part of the model it adapts; put {labels} in its name.")
            for at, (names, theirs) in candidates.items():
                for name, update in self._updates(stored, module, at, names, theirs):
                    if updates.setdefault(name, update) is not update:
                        raise InputError(f"{file} holds two adapters for {name}; save the adapter again.")
        reason = "by its keys" if by_keys and not part else reason
        return AdapterFile(file, updates, self._summary(stored, updates, reason, absent))

    def _part_of(self, stored: StoredAdapter, expert: str | None) -> tuple[str | None, str]:
        """The part that a whole file is for, if anything says so, and what does."""
        if expert:
            if not self.experts:
                raise InputError(f"{stored.file} is given for the {expert} expert, but this model has none; omit that.")
            return next(part for part, label in self.formats.labels.items() if label.startswith(expert)), "as asked"
        if self.experts and stored.header.get(HAS_EXPERTS) == "false":
            return None, "as it was trained on a model without experts"
        if PART in stored.header:
            return stored.header[PART], "by its header"
        named = self.formats.part_in_name(stored.file)
        return named, "by its name" if named else "as its name does not say HIGH or LOW"

    def _candidates(self, module: str, part: str | None, *, by_keys: bool) -> dict[str, tuple[Names, str]]:
        """The parts that a stored layer may belong to.

        diffusers calls either expert `transformer`, so that prefix counts only in a file that is told apart `by_keys`.
        """
        for named in (named for named in self._parts if module.startswith(f"{named}.")):
            module = module.removeprefix(f"{named}.")
            part = part or (named if by_keys or not self.experts else None)
        return {at: found for at, found in self._known[module.replace(".", "_")].items() if part in (None, at)}

    def _updates(
        self, stored: StoredAdapter, module: str, part: str, names: Names, theirs: str
    ) -> Iterator[tuple[str, Update]]:
        """The updates that a stored module makes, by the names of our weights."""
        keys, ours = stored.modules[module].keys(), [f"{part}.{name}" for name in names.diffusers(theirs)]
        factored = [""] if keys - {*WHOLE, MODULATION} else []
        for key in (*factored, *(key for key in WHOLE if key in keys)):
            ending = "" if ours[0] in self.shapes else WHOLE.get(key, ".weight")  # some weights are in no module
            if ours[0] + ending not in (self.shapes if key else self._linear):
                raise self._no_layer(stored.file, [f"{module}.{key}" if key else module])
            shapes = [self.shapes[name + ending] for name in ours]
            shape = sum(each[0] for each in shapes), *shapes[0][1:]
            update = stored.difference(module, key, shape) if key else stored.update(module, shape)
            for name, own in split(names, theirs, update, shape[0]).items():
                yield f"{part}.{name}{ending}", own

    def _summary(self, stored: StoredAdapter, updates: Mapping[str, Update], reason: str, absent: list[str]) -> str:
        parts = list(dict.fromkeys(name.partition(".")[0] for name in updates))
        distinct = {name.partition(".")[2] if self.experts else name: each for name, each in updates.items()}.values()
        held = []
        for method, number in Counter(each.method for each in distinct).most_common():
            rank = max(each.rank or 0 for each in distinct if each.method == method)
            kind = f"a {method} of rank {rank}" if rank else f"a {method}"
            held.append(count(number, method) if method == Difference.name else f"{kind} on {count(number, 'layer')}")
        where = f", into {self._experts(parts)}, {reason}" if self.experts else ""
        sentences = [f"{stored.file.name}, {' and '.join(held)}{where}."]
        if unloaded := [part for part in parts if part in self.formats.absent]:
            sentences.append(f"This run does not load {self._experts(unloaded)}.")
        if absent:
            sentences.append(f"This model lacks {some(absent)}, which it also adapts.")
        if skipped := sum(MODULATION in tensors for tensors in stored.modules.values()):
            sentences.append(f"As in ComfyUI, its {MODULATION} is left out, in {count(skipped, 'block')}.")
        return " ".join(sentences)

    def _experts(self, parts: Sequence[str]) -> str:
        return f"the {self.formats.labels[parts[0]]} expert" if len(parts) == 1 else "both experts"

    def _no_layer(self, file: Path, modules: Sequence[str]) -> InputError:
        return InputError(
            f"{file} adapts {some(modules)}, which this {self.family} model has no linear layer for; "
            "check that the adapter was trained for this model."
        )


def _files(path: Path) -> list[Path]:
    """A folder holds a file for each part, or is a training checkpoint with its adapter under `lora/`."""
    if path.is_file():
        return [path]
    for pattern in ("lora/*/*.safetensors", "*.safetensors", "*/*.safetensors"):
        if files := sorted(path.glob(pattern)):
            return files
    if ".safetensors:" in path.name:
        raise InputError(f"The adapter {path} does not exist; a strength and an expert follow it as in FILE:0.8:high.")
    fault = "holds no .safetensors file" if path.exists() else "does not exist"
    raise InputError(f"The adapter {path} {fault}; give a LoRA's safetensors file, or its folder.")
