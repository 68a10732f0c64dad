"""Reading a model's configs and tensors, without running code."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.families.common.names import Named
from kinoloom.io.tensors.gguf import GgufFile
from kinoloom.io.tensors.mapped import Safetensors, unpickle

Shapes = dict[str, tuple[int, ...]]

PICKLES = (".pth", ".pt", ".bin", ".ckpt")
"""The suffixes of files that `torch.save` wrote."""

_OWN_INDEX = "model.safetensors.index.json"
_PREFIX = "model.diffusion_model."
_EXTRAS = (
    ".scale_weight",
    ".weight_scale",
    "scaled_fp8",
    ".scale_input",
    ".input_scale",
    ".comfy_quant",
    "spiece_model",
)
"""The names that ComfyUI keeps beside the weights."""


def read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read as a model's config ({error}); download the model again.") from error


def read_tensors(path: Path) -> Iterator[Named]:
    """The tensors of a safetensors file or a folder of shards, just as they are, as read-only views of the files."""
    for shard in shards_of(path):
        yield from Safetensors(shard).tensors()


def read_weights(path: Path) -> Iterator[Named]:
    """A model's tensors in any format, read-only, without ComfyUI's prefix and extras.

    Quantized matrices stay so, as `Quantized` tensors.
    """
    from kinoloom.families.common.scales import with_scales

    if path.suffix == ".gguf":
        tensors = GgufFile(path).tensors()
    elif path.suffix in PICKLES:
        tensors = with_scales(path, dict(unpickle(path)), [])
    else:
        shards = list(map(Safetensors, shards_of(path)))
        stored = {name: tensor for shard in shards for name, tensor in shard.tensors()}
        tensors = with_scales(path, stored, [shard.metadata for shard in shards])
    yield from ((name.removeprefix(_PREFIX), tensor) for name, tensor in tensors if not name.endswith(_EXTRAS))


def read_shapes(path: Path) -> Shapes:
    """The shapes of the tensors that `read_weights` gives. Only a pickle needs torch for this."""
    if path.suffix == ".gguf":
        shapes = GgufFile(path).shapes()
    elif path.suffix in PICKLES:
        shapes = {name: tuple(tensor.shape) for name, tensor in unpickle(path)}
    else:
        shapes = {name: shape for shard in shards_of(path) for name, shape in Safetensors(shard).shapes().items()}
    return {name.removeprefix(_PREFIX): shape for name, shape in shapes.items() if not name.endswith(_EXTRAS)}


def check_one_model(path: Path) -> None:
    """Refuse a folder whose files are not shards of one model, such as both experts or one model in two precisions."""
    if not path.is_dir():
        return
    holders: dict[str, Path] = {}
    for shard in shards_of(path):
        for name in Safetensors(shard).shapes():
            if not name.endswith(_EXTRAS) and (other := holders.setdefault(name, shard)) != shard:
                raise InputError(
                    f"{path} holds more than one model, as {other.name} and {shard.name} both have {name}; "
                    "give the one file that you mean."
                )


def listed_shards(folder: Path) -> list[str]:
    """The files that a folder's index names, if it has one. Of two, transformers' is taken, as transformers would."""
    indexes = sorted(folder.glob("*.safetensors.index.json"), key=lambda file: (file.name != _OWN_INDEX, file.name))
    return sorted(set(read_config(indexes[0]).get("weight_map", {}).values())) if indexes else []


def shards_of(path: Path) -> list[Path]:
    """The files that are read for the weights at `path`."""
    if not path.is_dir():
        return [path]
    if listed := listed_shards(path):
        return [path / name for name in listed]
    if shards := sorted(path.glob("*.safetensors")):
        return shards
    raise InputError(f"{path} holds no .safetensors file; download the weights in that format.")
