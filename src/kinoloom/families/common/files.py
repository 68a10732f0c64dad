"""Reading a model's configs and tensors, without running code."""

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kinoloom.errors import InputError
from kinoloom.families.common.names import Named

Shapes = dict[str, tuple[int, ...]]

PICKLES = (".pth", ".pt", ".bin", ".ckpt")
"""The suffixes of files that `torch.save` wrote."""

_PREFIX = "model.diffusion_model."
_SCALES = (".scale_weight", ".weight_scale")
_EXTRAS = (*_SCALES, "scaled_fp8", ".scale_input", ".input_scale", ".comfy_quant", "spiece_model")
"""What ComfyUI keeps beside the weights."""


def read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read as a model's config ({error}); download the model again.") from error


def read_tensors(path: Path) -> Iterator[Named]:
    """The tensors of a safetensors file or a folder of shards, just as they are, mapped one shard at a time."""
    return _read(path, "pt", lambda file, name: file.get_tensor(name))


def read_weights(path: Path) -> Iterator[Named]:
    """A model's tensors, pickled or not, without ComfyUI's prefix and extras. Scaled fp8 is multiplied out."""
    read = _unpickle if path.suffix in PICKLES else read_tensors
    scales = {f"{name.rpartition('.')[0]}.weight": scale for name, scale in read(path) if name.endswith(_SCALES)}
    if blockwise := [name for name, scale in scales.items() if scale.numel() != 1]:
        raise InputError(f"{path} has several scales for {blockwise[0]}; use weights in 16 bits, or in plain fp8.")
    for name, tensor in read(path):
        if not name.endswith(_EXTRAS):
            yield name.removeprefix(_PREFIX), tensor.float() * scales[name].float() if name in scales else tensor


def read_shapes(path: Path) -> Shapes:
    """The shapes of `read_weights`. Only a pickle needs torch for this."""
    if path.suffix in PICKLES:
        shapes = {name: tensor.shape for name, tensor in _unpickle(path)}
    else:
        shapes = dict(_read(path, "numpy", lambda file, name: file.get_slice(name).get_shape()))
    return {name.removeprefix(_PREFIX): tuple(shape) for name, shape in shapes.items() if not name.endswith(_EXTRAS)}


def _read(path: Path, framework: str, get: Callable[[Any, str], Any]) -> Iterator[tuple[str, Any]]:
    from safetensors import SafetensorError, safe_open

    for shard in _shards(path):
        try:
            with safe_open(shard, framework) as file:
                names = file.keys()
                yield from ((name, get(file, name)) for name in names)
        except (SafetensorError, OSError) as error:
            raise InputError(f"{shard} is not a whole safetensors file ({error}); download it again.") from error


def _shards(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if indexes := sorted(path.glob("*.safetensors.index.json")):
        return [path / name for name in sorted(set(read_config(indexes[0])["weight_map"].values()))]
    if shards := sorted(path.glob("*.safetensors")):
        return shards
    raise InputError(f"{path} holds no .safetensors file; download the weights in that format.")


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
