"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import re
from functools import cache
from pathlib import Path

from kinoloom.errors import InputError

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
    patterns = ["*.json", "*.txt", "*.model"]
    return _download(hub_id, *patterns, "*.safetensors") if weights else _download(hub_id, *patterns)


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
