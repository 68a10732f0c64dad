"""Which of a model's experts a checkpoint was meant to train, but never did."""

from collections.abc import Iterator

from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.families.base import Family
from kinoloom.io.tensors.distributed import CheckpointTensors

_TENSORS_READ = 16
"""A step moves the state of nearly all an expert's weights, so a few of them tell."""


def untrained_expert_notes(checkpoint: Checkpoint, family: Family) -> Iterator[str]:
    """A warning for each expert whose optimizer has taken no step, which any release's checkpoint can tell."""
    if not family.boundary or checkpoint.manifest["past"].get("lora.shared"):
        return
    state = CheckpointTensors(checkpoint.location, "optimizer/")
    for part, label in family.export_formats().labels.items():
        counts = [name for name in state if name.startswith(f"count/{part}.")]
        witnesses = counts or [name for name in state if name.startswith((f"momentum/{part}.", f"mean/{part}."))]
        if witnesses and not any(state[name].any() for name in sorted(witnesses)[:_TENSORS_READ]):
            yield (
                f"The {label} expert got none of the first {checkpoint.step:,} steps, so it is as the run began; "
                "export a later step, or give it more with train.high_noise_share in a new run."
            )
