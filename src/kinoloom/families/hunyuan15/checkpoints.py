"""The `checkpoint-N/` folders that OmniWeaving's `train.py` writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kinoloom.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


def trained_transformer(path: Path) -> Path | None:
    """The distributed checkpoint of the transformer, if `path` is that or the folder that holds it."""
    return next((folder for folder in (path / "transformer", path) if (folder / ".metadata").is_file()), None)


def read_trained(folder: Path) -> Mapping[str, "Tensor"]:
    """A checkpoint's tensors under their native names, each read when asked for, however many ranks wrote them."""
    from kinoloom.io.tensors.distributed import CheckpointTensors

    stored = CheckpointTensors(str(folder), "model.")
    if any(".lora_A." in name for name in stored):
        raise InputError(
            f"model.transformer {folder.parent} is a checkpoint of a LoRA, whose base weights never changed; "
            f"remove that key, and set lora.path to {folder.parent / 'lora/default'}."
        )
    return stored
