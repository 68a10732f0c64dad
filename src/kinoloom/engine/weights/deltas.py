"""Trained weights as deltas over a base model: each replaces some tensors, or adds an adapter's update to them."""

import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.core.files import write_text
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.engine.weights.updates import FACTORS, LORA_A, LORA_B, Update, split_factor, update_of
from kinoloom.families.common.files import read_tensors
from kinoloom.families.common.names import Named
from kinoloom.io.tensors.distributed import CheckpointTensors

DOWN, UP = f".{LORA_A}", f".{LORA_B}"

_SHARD_BYTES = 2 << 30


@dataclass(frozen=True)
class WeightDelta:
    """What one run trained, by weight name: full tensors, adapters' factors, or both."""

    tensors: Mapping[str, Tensor]
    scale: float = 1.0
    """The factor on an adapter's update: alpha / rank."""
    strength: float = 1.0
    """How strongly an adapter is applied. It is not stored."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, *, ema: bool = False, strength: float = 1.0) -> "WeightDelta":
        """The weights of a checkpoint, or their EMA. Tensors are read when they are used."""
        tensors = CheckpointTensors(checkpoint.location, "ema/" if ema else "model/")
        if not tensors:
            raise InputError(f"The checkpoint of step {checkpoint.step} has no EMA weights; train with train.ema set.")
        return cls(tensors, checkpoint.manifest["adapter_scale"], strength)

    @classmethod
    def read(cls, folder: Path) -> "WeightDelta":
        return cls(dict(read_tensors(folder)), json.loads((folder / "layer.json").read_bytes())["scale"])

    def write(self, folder: Path, **origin: str | int) -> None:
        """Store it in a new folder, with a note of its `origin`."""
        folder.mkdir(parents=True)
        tensors = ((name, tensor.contiguous()) for name, tensor in self.tensors.items())
        for index, shard in enumerate(in_shards(tensors, _SHARD_BYTES)):
            save_file(shard, folder / f"{index:05d}.safetensors")
        write_text(folder / "layer.json", json.dumps({"scale": self.scale, **origin}))

    def without(self, names: Container[str]) -> "WeightDelta":
        """The same delta less some tensors. None is read."""
        return replace(self, tensors=_Subset(self.tensors, [name for name in self.tensors if name not in names]))

    def without_parts(self, parts: Container[str]) -> "WeightDelta":
        """The same delta less the tensors of some of a network's parts, such as an expert."""
        return self.without({name for name in self.tensors if name.partition(".")[0] in parts})

    @property
    def parts(self) -> set[str]:
        return {name.partition(".")[0] for name in self.tensors}

    @property
    def is_adapter(self) -> bool:
        return any(map(split_factor, self.tensors))

    @property
    def layers(self) -> list[str]:
        """The layers that it holds an adapter for. No tensor is read."""
        return list(dict.fromkeys(found[0] for name in self.tensors if (found := split_factor(name))))

    def adapts(self, name: str) -> bool:
        """Whether this holds an adapter for the named weight, or layer."""
        return bool(self._factors(name))

    def update(self, name: str) -> Update:
        """The adapter of a weight, or of its layer."""
        factors = {factor: self.tensors[key] for factor, key in self._factors(name).items()}
        return update_of(factors, self.scale, self.strength)

    def over(self, name: str, tensor: Tensor) -> Tensor:
        """A base tensor with this delta applied: with its adapter merged in float32, replaced, or else unchanged."""
        return self.update(name).over(tensor) if self.adapts(name) else self.tensors.get(name, tensor)

    def _factors(self, name: str) -> dict[str, str]:
        keys = {factor: f"{name.removesuffix('.weight')}.{factor}" for factor in FACTORS}
        return {factor: key for factor, key in keys.items() if key in self.tensors}


class _Subset(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor], names: Iterable[str]) -> None:
        self._tensors, self._names = tensors, dict.fromkeys(names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._tensors[name]


def read_deltas(folder: Path) -> list[WeightDelta]:
    """The deltas that a run inherited, in the order in which they apply."""
    return [WeightDelta.read(note.parent) for note in sorted(folder.glob("*/layer.json"))]


def stack(base: Iterable[Named], deltas: Sequence[WeightDelta], unmerged: Container[str] = ()) -> Iterator[Named]:
    """The base model's tensors with `deltas` applied in order. Adapters on the weights in `unmerged` are left out.

    It is an error for a delta to hold a tensor that the base model lacks.
    """
    unplaced = {name for delta in deltas for name in delta.tensors if not split_factor(name)}
    unplaced |= {f"{layer}.weight" for delta in deltas for layer in delta.layers}
    for name, tensor in base:
        unplaced.discard(name)
        for delta in deltas:
            if not (name in unmerged and delta.adapts(name)):
                tensor = delta.over(name, tensor)
        yield name, tensor
    if unplaced:
        raise InputError(f"The trained weights hold {min(unplaced)}, which the model lacks; check the [model] table.")


def in_shards(tensors: Iterable[Named], most_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Group tensors into shards of at most `most_bytes`, or of one larger tensor.

    The same dict is yielded each time, emptied, so that one shard is freed before the next is gathered.
    """
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > most_bytes:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
