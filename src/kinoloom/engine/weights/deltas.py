"""Trained weights as layers over a base model: each replaces some tensors, or adds an adapter's update to them."""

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
from kinoloom.io.tensors.distributed import Stored

DOWN, UP = ".lora_A.weight", ".lora_B.weight"

_SHARD_BYTES = 2 << 30


@dataclass(frozen=True)
class WeightDelta:
    tensors: Mapping[str, Tensor]
    scale: float = 1.0
    """Of an adapter's update."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, *, ema: bool = False, strength: float = 1.0) -> "WeightDelta":
        tensors = Stored(checkpoint.location, "ema/" if ema else "model/")
        if not tensors:
            raise InputError(f"The checkpoint of step {checkpoint.step} has no EMA weights; train with train.ema set.")
        return cls(tensors, checkpoint.manifest["adapter_scale"] * strength)

    @classmethod
    def read(cls, folder: Path) -> "WeightDelta":
        return cls(dict(read_tensors(folder)), json.loads((folder / "layer.json").read_bytes())["scale"])

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        tensors = ((name, tensor.contiguous()) for name, tensor in self.tensors.items())
        for place, shard in enumerate(in_shards(tensors, _SHARD_BYTES)):
            save_file(shard, folder / f"{place:05d}.safetensors")
        write_text(folder / "layer.json", json.dumps({"scale": self.scale}))

    @property
    def is_adapter(self) -> bool:
        return any(name.endswith(DOWN) for name in self.tensors)

    def adapts(self, name: str) -> bool:
        return name.removesuffix(".weight") + DOWN in self.tensors

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        """The adapter of a weight, in float32: `down` [rank, in] and `up` [out, rank]."""
        stem = name.removesuffix(".weight")
        return self.tensors[stem + DOWN].float(), self.tensors[stem + UP].float()

    def over(self, name: str, tensor: Tensor) -> Tensor:
        if self.adapts(name):
            down, up = self.pair(name)
            return tensor.float().addmm(up, down, alpha=self.scale)
        return self.tensors.get(name, tensor)


def read_deltas(folder: Path) -> list[WeightDelta]:
    """The layers that a run inherited, lowest first."""
    return [WeightDelta.read(note.parent) for note in sorted(folder.glob("*/layer.json"))]


def stack(base: Iterable[Named], layers: Sequence[WeightDelta], unmerged: Container[str] = ()) -> Iterator[Named]:
    """The base's tensors with the layers applied, but for the adapters of those named in `unmerged`.

    A layer's tensor that has no place in the base is an error.
    """
    unplaced = {name.replace(DOWN, ".weight").replace(UP, ".weight") for layer in layers for name in layer.tensors}
    for name, tensor in base:
        unplaced.discard(name)
        for layer in layers:
            if not (name in unmerged and layer.adapts(name)):
                tensor = layer.over(name, tensor)
        yield name, tensor
    if unplaced:
        raise InputError(f"The trained weights hold {min(unplaced)}, which the model lacks; check the [model] table.")


def in_shards(tensors: Iterable[Named], most_bytes: int) -> Iterator[dict[str, Tensor]]:
    """The same dict each time, emptied, so that the last shard is freed before the next is gathered."""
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
