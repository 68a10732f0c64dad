"""Finding a model's files, in a folder or on the Hugging Face Hub, and reading them without running code."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kinoloom.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

PICKLES = (".pth", ".pt", ".bin", ".ckpt")
"""The suffixes of files that `torch.save` wrote."""

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")


class HubError(InputError):
    """The Hub did not give a model."""


def is_hub_id(location: str) -> bool:
    """Whether it reads as `owner/name` or `owner/name@revision`, and is nothing on disk."""
    return bool(_HUB_ID.fullmatch(location)) and not Path(location).exists()


def find(path: str, name: str) -> Path | None:
    """The folder or file `name` of a model, if it has one. From the Hub, only that part is downloaded."""
    found = (Path(path) if Path(path).exists() else _download(path, name, f"{name}/*")) / name
    return found if found.exists() else None


def component(path: str, name: str) -> Path:
    """`find`, for what a model must have."""
    if found := find(path, name):
        return found
    raise InputError(f"The model at {path} has no {name}; check model.family, and that the download is whole.")


def repository(hub_id: str, *, weights: bool = True) -> Path:
    """A repository that is one part of a model: its configs and tokenizer, and perhaps its weights."""
    return _download(hub_id, "*.json", "*.txt", "*.model", *["*.safetensors"] * weights)


@cache
def _download(hub_id: str, *patterns: str) -> Path:
    from huggingface_hub import snapshot_download

    repo_id, _, revision = hub_id.partition("@")
    try:
        return Path(snapshot_download(repo_id, revision=revision or None, allow_patterns=list(patterns)))
    except Exception as error:  # the client raises errors of its own, of its HTTP library and of the system
        cause = str(error).strip().partition("\n")[0]
        raise HubError(
            f"{hub_id} is not on disk, and the Hub did not give it ({cause}); check the path or the id, "
            "and for a gated model run `hf auth login`."
        ) from error


def read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read as a model's config ({error}); download the model again.") from error


def read_tensors(path: Path) -> Iterator[tuple[str, "Tensor"]]:
    """The tensors of a safetensors file, or of a folder of shards, mapped from disk one shard at a time."""
    return _read(path, "pt", lambda file, name: file.get_tensor(name))


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """The shapes of `read_tensors`, without loading torch."""
    return dict(_read(path, "numpy", lambda file, name: tuple(file.get_slice(name).get_shape())))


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
