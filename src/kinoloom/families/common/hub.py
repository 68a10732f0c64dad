"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NoReturn

from kinoloom.core.errors import InputError
from kinoloom.families.common.files import listed_shards

TOP = "."
"""A repository's own folder, without those inside it."""
SMALL_FILES = (".json", ".txt", ".model")
"""The suffixes of configs and tokenizers."""

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TOP_WEIGHTS = tuple("[!/]" * length + ".safetensors" for length in range(1, 128))
"""The patterns for top-level weights. A `*` would match slashes too, and fetch every model that a repository holds."""


class HubError(InputError):
    """The Hub did not give a model."""


def is_hub_id(location: str) -> bool:
    """Whether a location reads as `owner/name` or `owner/name@revision`, and is nothing on disk."""
    return bool(_HUB_ID.fullmatch(location)) and not Path(location).exists()


@dataclass(frozen=True)
class Repository:
    """A folder or a Hub id. From the Hub, only what is asked for is downloaded, and all of it from one commit."""

    location: str
    commits: dict[str, str]
    """The commit of each Hub id. One that is not here yet is added when it is first resolved."""

    def find(self, *names: str) -> Path | None:
        """The first of these files or folders that the repository has."""
        root = self._fetch(*names, *(f"{name}/*" for name in names))
        return next((root / name for name in names if (root / name).exists()), None)

    def need(self, name: str) -> Path:
        """`find`, but a missing file is an error."""
        return self.find(name) or self.lacks(name)

    def need_listed(self, folder: str) -> Path:
        """`need`, but of a folder with an index only the shards that it names are downloaded."""
        listed = listed_shards(self._fetch(f"{folder}/*.json") / folder)
        return self._fetch(*(f"{folder}/{name}" for name in listed)) / folder if listed else self.need(folder)

    def lacks(self, *names: str) -> NoReturn:
        raise InputError(
            f"The model at {self.location} has no {' or '.join(names)}; check model.family, and that the download "
            "is whole."
        )

    def top(self, *, weights: bool = True) -> Path:
        """The repository's top folder, with the configs and tokenizers, and perhaps the weights that lie directly in
        it.
        """
        return self._fetch(*(f"*{suffix}" for suffix in SMALL_FILES), *(_TOP_WEIGHTS if weights else ()))

    def on_disk(self, name: str) -> Path | None:
        """A file's path, if it is on disk already. The network is not asked."""
        if Path(self.location).exists():
            return file if (file := Path(self.location, name)).exists() else None
        from huggingface_hub import try_to_load_from_cache

        repo_id, revision = self._reference()
        try:
            cached = try_to_load_from_cache(repo_id, name, revision=revision)
        except ValueError:  # no id that the Hub allows
            return None
        return Path(cached) if isinstance(cached, str) else None

    def _reference(self) -> tuple[str, str | None]:
        repo_id, _, revision = self.location.partition("@")
        return repo_id, self.commits.get(self.location) or revision or None

    def _fetch(self, *patterns: str) -> Path:
        if Path(self.location).exists():
            return Path(self.location)
        try:
            snapshot = _download(*self._reference(), patterns)
        except Exception as error:  # the client raises errors of its own, of its HTTP library and of the system
            cause = str(error).strip().partition("\n")[0]
            raise HubError(
                f"{self.location} is not on disk, and the Hub did not give it ({cause}); check the path or the id, "
                "and for a gated model run `hf auth login`."
            ) from error
        if _COMMIT.fullmatch(snapshot.name):
            self.commits[self.location] = snapshot.name
        return snapshot


@cache
def _download(repo_id: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()  # it warns of each name that a repository lacks, and layouts are told apart by those
    try:
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=list(patterns)))
    finally:
        logging.set_verbosity(level)
