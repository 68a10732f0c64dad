"""Finding a model's files, in a folder or on the Hugging Face Hub, and reading them without running code."""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kinoloom.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+(@[\w./-]+)?")


def check_model_path(path: str | None, family: str) -> str:
    """Refuse what can be neither a path nor a Hub id, without asking the network."""
    if path is None:
        raise InputError(f"model.path is not set, and {family} has no weights of its own; give a folder or a Hub id.")
    if not Path(path).exists() and not (_HUB_ID.fullmatch(path) and not path.startswith(".")):
        raise InputError(f"model.path {path} does not exist; give a folder, a Hub id or an earlier run.")
    return path


@cache
def component(path: str, name: str) -> Path:
    """The folder or file `name` of a model. From the Hub, only that part is downloaded."""
    found = (Path(path) if Path(path).exists() else _download(path, name)) / name
    if not found.exists():
        raise InputError(f"The model at {path} has no {name}; check model.family, and that the download is whole.")
    return found


def _download(repo: str, name: str) -> Path:
    from huggingface_hub import snapshot_download

    repo_id, _, revision = repo.partition("@")
    try:
        return Path(snapshot_download(repo_id, revision=revision or None, allow_patterns=[name, f"{name}/*"]))
    except Exception as error:  # the client raises errors of its own, of its HTTP library and of the system
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"model.path {repo} is no folder, and the Hub did not give it ({cause}); check the path or the id."
        ) from error


def read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read as a model's config ({error}); download the model again.") from error


def read_tensors(path: Path) -> Iterator[tuple[str, "Tensor"]]:
    """The tensors of a safetensors file, or of a folder of shards, mapped from disk one shard at a time."""
    from safetensors import SafetensorError, safe_open

    for shard in _shards(path):
        try:
            with safe_open(shard, "pt") as file:
                names = file.keys()
                yield from ((name, file.get_tensor(name)) for name in names)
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
