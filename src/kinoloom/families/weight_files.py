"""Weights as other programs hand them out: pickled or not, with prefixes and extras, and in scaled fp8."""

import io
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path

from kinoloom.errors import InputError
from kinoloom.families.hub import PICKLES, read_shapes, read_tensors
from kinoloom.families.names import Named

Shapes = dict[str, tuple[int, ...]]

_PREFIX = "model.diffusion_model."
_SCALES = (".scale_weight", ".weight_scale")
_UNUSED = ("scaled_fp8", ".scale_input", ".input_scale", ".comfy_quant", "spiece_model")
"""What ComfyUI keeps beside the weights."""


def stored_tensors(path: Path) -> Iterator[Named]:
    """The weights in a file or a folder of shards, one at a time. Those in fp8 are multiplied by their scales."""
    scales = {name.rpartition(".")[0] + ".weight": scale for name, scale in _read(path) if name.endswith(_SCALES)}
    if blockwise := [name for name, scale in scales.items() if scale.numel() != 1]:
        raise InputError(f"{path} has several scales for {blockwise[0]}; use weights in 16 bits, or in plain fp8.")
    for name, tensor in _read(path):
        if not name.endswith(_SCALES + _UNUSED):
            yield name.removeprefix(_PREFIX), tensor.float() * scales[name].float() if name in scales else tensor


def stored_shapes(path: Path) -> Shapes:
    """The shapes of `stored_tensors`. Only a pickle needs torch for this."""
    pickled = path.suffix in PICKLES
    shapes = {name: tuple(tensor.shape) for name, tensor in _unpickle(path)} if pickled else read_shapes(path)
    return {name.removeprefix(_PREFIX): each for name, each in shapes.items() if not name.endswith(_SCALES + _UNUSED)}


def _read(path: Path) -> Iterator[Named]:
    return _unpickle(path) if path.suffix in PICKLES else read_tensors(path)


def _unpickle(file: Path) -> Iterator[Named]:
    """`weights_only` builds nothing but tensors and plain containers, so the file runs no code."""
    import torch

    try:
        with torch.serialization.safe_globals([io.BytesIO]):  # NVIDIA's kernels keep their state in these
            stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{file} is damaged, or holds objects that only running its code would restore; "
            "download it again, or use a safetensors file."
        ) from error
    for wrapper in ("model", "module", "state_dict"):
        if isinstance(stored, dict) and isinstance(stored.get(wrapper), dict):
            stored = stored[wrapper]
    if not isinstance(stored, dict):
        raise InputError(f"{file} holds no named tensors; give a model's weights.")
    return ((str(name), value.detach()) for name, value in stored.items() if isinstance(value, torch.Tensor))
