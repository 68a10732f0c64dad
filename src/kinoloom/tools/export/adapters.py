"""Reading a LoRA as diffusers, peft, musubi-tuner, DiffSynth, ComfyUI or a model's own program stores it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.engine.weights.loading import empty_network
from kinoloom.families.base import Family
from kinoloom.families.common.files import read_config, read_tensors
from kinoloom.families.common.names import Names, Pair, some
from kinoloom.tools.export.metadata import PART, PEFT_CONFIG, read_header
from kinoloom.tools.export.pairs import delta_of

_KEY = re.compile(r"(?P<module>.+?)\.(?:lora[._](?P<half>A|B|down|up)(?:\.\w+)?\.weight|alpha)")
_HALVES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}
_WRAPPERS = re.compile(
    r"^(base_model\.model\.|(model\.)?diffusion_model\.|pipe\.dit2?\.|module\.|lora_unet_+)*(net\.)?"
    r"|(_checkpoint_wrapped_module|_orig_mod)\."
)


def read_adapter(path: str | Path, family: Family) -> WeightDelta:
    """The adapter in a file or folder, under our names and with alpha folded in, so that its scale is 1.

    Ranks that add nothing are dropped, which undoes the padding of a fused layer. So layers may differ in rank.
    """
    pairs: dict[str, Pair] = {}
    for name, (down, up) in read_pairs(path, family):
        if (used := up.any(dim=0)).any():
            pairs[name] = down[used], up[:, used]
    if family.boundary:
        _check_experts(path, family, pairs)
    return delta_of(pairs)


def _check_experts(path: str | Path, family: Family, layers: Iterable[str]) -> None:
    """Refuse an adapter for an expert that the recipe freezes."""
    formats, network = family.export_formats(), empty_network(family)
    frozen = network.frozen_modules(family.tasks)
    for part in sorted({formats.split(layer)[0] for layer in layers}):
        if network.get_submodule(part) in frozen:
            raise InputError(
                f"{path} adapts the {formats.labels[part]} expert, which this run does not train; "
                "give only the other expert's file, or change model.trains."
            )


def read_pairs(path: str | Path, family: Family) -> Iterator[tuple[str, Pair]]:
    """An adapter's pairs one at a time, under our names and with alpha folded in."""
    layers, seen = _LayerNames(family), set()
    for file in _files(Path(path)):
        for name, pair in layers.read(file):
            if name in seen:
                raise InputError(f"{path} holds two adapters for {name}; name the one file to start from.")
            seen.add(name)
            yield name, pair


class _LayerNames:
    """A network's linear layers, under every name that they go by."""

    def __init__(self, family: Family) -> None:
        formats, network = family.export_formats(), empty_network(family)
        if not formats.dialects:
            raise InputError(
                f"The {family.name} family has no export formats, so it reads no LoRA file; to go on from a run of "
                "it, give that run as model.path."
            )
        self.family, self.labels, self.parts = family.settings.family, formats.labels, formats.parts
        self.shapes = {name: each.weight.shape for name, each in network.named_modules() if isinstance(each, nn.Linear)}
        self.known: dict[str, dict[str, tuple[Names, str]]] = defaultdict(dict)
        """By a name with underscores for dots, as kohya writes it, and then by part."""
        for dialect, (part, module) in product(formats.dialects.values(), map(formats.split, self.shapes)):
            for names in dialect.tensor_names(part), dialect.layer_names(part):
                theirs = names.native(module)
                self.known[theirs.replace(".", "_")].setdefault(part, (names, theirs))

    def read(self, file: Path) -> Iterator[tuple[str, Pair]]:
        stored, header = _halves(file), read_header(file)
        config = _peft_config(file, header)
        labelled = [part for part, label in self.labels.items() if _letters(label) in _letters(file.name)]
        part = header.get(PART) or (labelled[0] if len(labelled) == 1 else None)
        if part not in (None, *self.parts):
            named = f"the {self.labels[part]} expert" if part and part in self.labels else part
            raise InputError(f"{file} is for {named}, which this {self.family} model lacks; check the [model] table.")
        candidates = {module: self._candidates(module, part) for module in stored}
        if unknown := [module for module, found in candidates.items() if not found]:
            raise InputError(
                f"{file} adapts {some(unknown)}, which this {self.family} model has no linear layer for; "
                "check that the adapter was trained for this model."
            )
        for module, halves in stored.items():
            if len(candidates[module]) > 1:
                labels = " or ".join(self.labels.get(part, part) for part in candidates[module])
                raise InputError(f"{file} does not say which part of the model it adapts; put {labels} in its name.")
            ((part, (names, theirs)),) = candidates[module].items()
            down, up = self._checked_pair(file, module, halves, [f"{part}.{name}" for name in names.diffusers(theirs)])
            scale = float(halves["alpha"]) / len(down) if "alpha" in halves else _scale(file, config, module, len(down))
            for name, pair in names.pairs_from_native({theirs: (down, up * (scale or 1))}).items():
                yield f"{part}.{name}", pair

    def _candidates(self, module: str, part: str | None) -> dict[str, tuple[Names, str]]:
        """The parts that a stored layer may belong to. diffusers calls either expert `transformer`, so `part` wins."""
        for named in (named for named in self.parts if module.startswith(f"{named}.")):
            module, part = module.removeprefix(f"{named}."), part or named
        return {at: found for at, found in self.known[module.replace(".", "_")].items() if part in (None, at)}

    def _checked_pair(self, file: Path, module: str, halves: Mapping[str, Tensor], ours: list[str]) -> Pair:
        if not {"down", "up"} <= halves.keys():
            raise InputError(f"{file} lacks one of the two matrices of {module}; save or download the adapter again.")
        down, up = halves["down"].float(), halves["up"].float()
        outputs, inputs = sum(self.shapes[name][0] for name in ours), self.shapes[ours[0]][1]
        if down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)) or not len(down):
            raise InputError(
                f"{file} adapts {module} with {list(up.shape)} by {list(down.shape)}, but that layer is "
                f"{[outputs, inputs]}; check that the adapter was trained for a model of this size."
            )
        alpha = halves.get("alpha", up.new_ones(1))
        if alpha.numel() != 1 or not all(each.float().isfinite().all() for each in (down, up, alpha)):
            raise InputError(f"{file} has a bad alpha, or values that are not finite, in {module}; use another file.")
        return down, up


def _files(path: Path) -> list[Path]:
    """A folder holds a file for each part, or is a training checkpoint with its adapter under `lora/`."""
    if path.is_file():
        return [path]
    for pattern in ("lora/*/*.safetensors", "*.safetensors", "*/*.safetensors"):
        if files := sorted(path.glob(pattern)):
            return files
    fault = "holds no .safetensors file" if path.exists() else "does not exist"
    raise InputError(f"The adapter {path} {fault}; give a LoRA's safetensors file, or its folder.")


def _halves(file: Path) -> dict[str, dict[str, Tensor]]:
    """Each stored layer's `down`, `up` and perhaps `alpha`."""
    stored: dict[str, dict[str, Tensor]] = defaultdict(dict)
    others = []
    for name, tensor in read_tensors(file):
        if key := _KEY.fullmatch(name):
            stored[_WRAPPERS.sub("", key["module"])][_HALVES[key["half"]]] = tensor
        else:
            others.append(name)
    if others or not stored:
        raise InputError(
            f"{file} holds {some(others) or 'nothing'}, so it is not a plain LoRA; "
            "use one without DoRA, LoHa, LoKr or whole tensors."
        )
    return stored


def _peft_config(file: Path, header: Mapping[str, str]) -> dict[str, Any]:
    """A LoRA file's peft config, if it has one.

    peft keeps it beside the file. diffusers keeps it in the header, and a pipeline puts a part's name before each key.
    """
    if PEFT_CONFIG not in header:
        beside = file.with_name("adapter_config.json")
        return read_config(beside) if beside.exists() else {}
    try:
        return {key.rpartition(".")[2]: value for key, value in json.loads(header[PEFT_CONFIG]).items()}
    except (ValueError, AttributeError) as error:
        raise InputError(f"{file} has a damaged {PEFT_CONFIG} in its header; save the adapter again.") from error


def _scale(file: Path, config: Mapping[str, Any], module: str, rank: int) -> float:
    """A module's alpha / rank, found as peft finds it. With no config, every program takes alpha to be the rank."""
    spellings = (module, module.partition(".")[2])  # with and without a part's name
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if any(re.fullmatch(rf"(.*\.)?({key})", name) for name in spellings))
        return next(own, config.get("lora_alpha", rank)) / (rank**0.5 if config.get("use_rslora") else rank)
    except (AttributeError, TypeError, re.error) as error:
        raise InputError(
            f"The config of {file} has a bad lora_alpha or alpha_pattern ({error}); correct it."
        ) from error


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
