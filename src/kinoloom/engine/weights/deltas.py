"""Trained weights as deltas over a base model: each replaces some tensors, or adds a LoRA's update to them."""

import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.core.files import write_text
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.families.common.files import read_tensors
from kinoloom.families.common.names import Named
from kinoloom.io.tensors.distributed import CheckpointTensors

DOWN, UP = ".lora_A.weight", ".lora_B.weight"

_SHARD_BYTES = 2 << 30


@dataclass(frozen=True)
class WeightDelta:
    """What one run trained, by weight name: full tensors, pairs of LoRA matrices, or both."""

    tensors: Mapping[str, Tensor]
    scale: float = 1.0
    """The factor on a LoRA's update: alpha / rank, times its strength."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, *, ema: bool = False, strength: float = 1.0) -> "WeightDelta":
        """The weights of a checkpoint, or their EMA. Tensors are read when they are used."""
        tensors = CheckpointTensors(checkpoint.location, "ema/" if ema else "model/")
        if not tensors:
            raise InputError(f"The checkpoint of step {checkpoint.step} has no EMA weights; train with train.ema set.")
        return cls(tensors, checkpoint.manifest["adapter_scale"] * strength)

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
        return WeightDelta(_Subset(self.tensors, [name for name in self.tensors if name not in names]), self.scale)

    @property
    def is_adapter(self) -> bool:
        return any(name.endswith(DOWN) for name in self.tensors)

    def adapts(self, name: str) -> bool:
        """Whether this holds a LoRA for the named weight."""
        return name.removesuffix(".weight") + DOWN in self.tensors

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        """The LoRA of a weight, in float32: `down` [rank, in] and `up` [out, rank]."""
        stem = name.removesuffix(".weight")
        return self.tensors[stem + DOWN].float(), self.tensors[stem + UP].float()

    def over(self, name: str, tensor: Tensor) -> Tensor:
        """A base tensor with this delta applied: with its LoRA merged in float32, replaced, or else unchanged."""
        if self.adapts(name):
            down, up = self.pair(name)
            return tensor.float().addmm(up, down, alpha=self.scale)
        return self.tensors.get(name, tensor)


class _Subset(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor], names: Iterable[str]) -> None:
        self._tensors, self._names = tensors, dict.fromkeys(names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._tensors[name]


def read_deltas(folder: Path) -> list[WeightDelta]:
    """The deltas that a run inherited, in the order in which they apply."""
    return [WeightDelta.read(note.parent) for note in sorted(folder.glob("*/layer.json"))]


def stack(base: Iterable[Named], deltas: Sequence[WeightDelta], unmerged: Container[str] = ()) -> Iterator[Named]:
    """The base model's tensors with `deltas` applied in order. LoRAs on the weights in `unmerged` are left out.

    It is an error for a delta to hold a tensor that the base model lacks.
    """
    unplaced = {name.replace(DOWN, ".weight").replace(UP, ".weight") for delta in deltas for name in delta.tensors}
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
