"""The optimizer state in a `checkpoint-N/` of OmniWeaving's trainer, as that of our `Optimizer`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.engine.training.optimizer import MOMENTUM, Optimizer
from kinoloom.engine.weights.deltas import DOWN
from kinoloom.engine.weights.loading import fill
from kinoloom.families.hunyuan15.names import TRANSFORMER
from kinoloom.io import pickles
from kinoloom.io.console import count, say
from kinoloom.io.tensors.distributed import CheckpointTensors

_PARTS = {
    "muon": {"momentum_buffer": "momentum", "moment1": "mean", "moment2": "square"},
    "adamw": {"exp_avg": "mean", "exp_avg_sq": "square"},
}
"""Our name for each tensor that upstream's two optimizers keep for a weight."""


def carry_over(optimizer: Optimizer, checkpoint: Path) -> None:
    """Fill a new optimizer's state from a checkpoint, a tensor at a time. A weight that it lacks starts afresh."""
    item = f"train.optimizer_from {checkpoint}"
    if not (checkpoint / "optimizer/.metadata").is_file() or not (checkpoint / "training_state.pt").is_file():
        raise InputError(f"{item} lacks optimizer/ or training_state.pt; name a checkpoint-N, or remove the key.")
    stored = CheckpointTensors(str(checkpoint / "optimizer"), "optimizer.state.")
    steps = _steps(checkpoint / "training_state.pt")
    kind = "muon" if any(name.endswith(".momentum_buffer") for name in stored) else "adamw"
    if kind != optimizer.settings.optimizer:
        raise InputError(f'{item} was trained with {kind}; set train.optimizer = "{kind}", or remove the key.')
    carried = set()
    for part, name, tensor in _renamed(stored, _PARTS[kind]):
        if name not in optimizer.weights:  # upstream also keeps state for weights that get no gradient
            continue
        if (state := optimizer.state.get(f"{part}/{name}")) is None:
            raise InputError(f"{item} trained {name} with Muon; set train.muon_convolutions = true.")
        if tensor.shape[:1] != state.shape[:1] or tensor.numel() != state.numel():
            raise InputError(
                f"{item} holds {name} as {list(tensor.shape)}, but this run's is {list(state.shape)}; "
                "use that checkpoint's model and LoRA rank, or remove the key."
            )
        # Upstream's momentum is a sum of gradients, and ours a mean.
        fill(state, tensor.reshape(state.shape) * (1 - MOMENTUM if part == "momentum" else 1))
        if part == "mean":
            fill(optimizer.state[f"count/{name}"], torch.tensor(steps))
        carried.add(name)
    if not carried:
        raise InputError(f"{item} holds none of the weights that this run trains; add or remove [lora], as it had it.")
    say(f"Optimizer: {len(carried):,} of {len(optimizer.weights):,} weights go on from {count(steps, 'step')} upstream")


def _steps(file: Path) -> int:
    """The optimizer steps taken. The scheduler counts them, where `global_step` counts micro-batches."""
    try:
        return int(pickles.load(file.read_bytes(), str(file))["lr_scheduler"]["last_epoch"])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{file} holds no scheduler's step count; copy the checkpoint again.") from error


def _renamed(stored: Mapping[str, Tensor], parts: Mapping[str, str]) -> Iterator[tuple[str, str, Tensor]]:
    """Each tensor of the state in float32, after our names for its part and its weight."""
    for key in stored:
        native, _, part = key.replace(".default.", ".").rpartition(".")
        if part not in parts:
            continue
        tensor = stored[key].float()
        if native.endswith(DOWN):  # its rows are not the layer's outputs, so they are neither split nor swapped
            pieces = dict.fromkeys(TRANSFORMER.diffusers(native), tensor)
        else:
            pieces = dict(TRANSFORMER.from_native([(native, tensor)]))
        yield from ((parts[part], f"transformer.{name}", piece) for name, piece in pieces.items())
