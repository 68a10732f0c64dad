"""A run's checkpoints, in a folder or an object store. One exists once its manifest does, and that is written last."""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.files import check_format, write_text
from kinoloom.core.settings import is_url
from kinoloom.core.workers import Ranks
from kinoloom.io import storage
from kinoloom.io.console import warn

FORMAT = 1
MANIFEST = "checkpoint.json"
_SET_ASIDE = "damaged.json"
_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    """One step's saved state: its folder or URL, and its manifest."""

    location: str
    manifest: dict[str, Any]
    """`step`, the size and CRC-32 of each of the `files`, and what the trainer adds."""

    @classmethod
    def open(cls, location: str) -> "Checkpoint":
        try:
            manifest = json.loads(storage.read_bytes(f"{location}/{MANIFEST}"))
            version, _, _ = manifest["format"], manifest["step"], manifest["files"]
        except (InputError, OSError, ValueError, KeyError, TypeError) as error:
            raise _NoCheckpointError(
                f"{storage.redact(location)} is not a whole checkpoint, as its {MANIFEST} is missing or damaged; "
                "name another folder of the run's checkpoints."
            ) from error
        check_format(storage.redact(location), version, FORMAT)
        return cls(location, manifest)

    @classmethod
    def commit(cls, location: str, manifest: dict[str, Any]) -> "Checkpoint":
        """Write the manifest, which makes the files at `location` a checkpoint."""
        manifest = {"format": FORMAT, **manifest}
        if is_url(location):
            files, path = storage.filesystem(location)
            storage.retry(lambda: files.pipe_file(f"{path}/{MANIFEST}", json.dumps(manifest).encode()), location)
        else:
            write_text(Path(location, MANIFEST), json.dumps(manifest, indent=1))
        return cls(location, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    def faults(self, ranks: Ranks) -> list[str]:
        """A message for each file that is missing or fails its checksum. Ranks share the reading.

        torch would load corrupted numbers silently, and reads only the pieces that a rank needs. So every file is read
        here first, before any model loads, while an earlier checkpoint can still be chosen.
        """
        found = [self._fault(name) for name in ranks.share(sorted(self.manifest["files"]))]
        return [fault for fault in ranks.collect(found) if fault]

    def _fault(self, name: str) -> str | None:
        files, path = storage.filesystem(f"{self.location}/{name}")

        def measure() -> list[int] | None:
            if not files.exists(path):
                return None
            size = crc = 0
            with files.open(path, "rb") as file:
                while chunk := file.read(1 << 24):
                    size, crc = size + len(chunk), zlib.crc32(chunk, crc)
            return [size, crc]

        found = storage.retry(measure, self.location)
        return None if found == self.manifest["files"][name] else f"{name} is {'altered' if found else 'missing'}"


class _NoCheckpointError(InputError):
    pass


@dataclass(frozen=True)
class CheckpointStore:
    """The folder or URL that holds a run's `step-N` checkpoints."""

    location: str

    def place(self, step: int) -> str:
        """The location of a step's checkpoint, whether or not it exists."""
        return f"{self.location}/step-{step:08d}"

    def steps(self) -> list[int]:
        """The steps that have a committed checkpoint, oldest first."""
        return sorted(step for step, names in self._listing().items() if MANIFEST in names)

    def at(self, step: int) -> Checkpoint:
        if step not in self.steps():
            have = ", ".join(map(str, self.steps())) or "none"
            raise InputError(f"{storage.redact(self.location)} has no checkpoint of step {step}; it has {have}.")
        return Checkpoint.open(self.place(step))

    def newest(self, ranks: Ranks) -> Checkpoint | None:
        """The newest intact checkpoint. Damaged ones are reported and skipped."""
        steps = ranks.on_rank0(self.steps)
        for step in reversed(steps):
            try:
                checkpoint = Checkpoint.open(self.place(step))
                faults = checkpoint.faults(ranks)
            except _NoCheckpointError:
                faults = [f"{MANIFEST} is unreadable"]
            if not faults:
                return checkpoint
            warn(f"The checkpoint {self.place(step)} is damaged ({faults[0]}); trying the one before it.")
        if steps:
            raise InputError(
                f"Every checkpoint in {storage.redact(self.location)} is damaged; restore one, or set another output."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Mark the checkpoints after `step` as damaged, so that pruning does not keep them in place of good ones."""
        for later in (later for later in self.steps() if later > step):
            files, path = storage.filesystem(self.place(later))
            files.mv(f"{path}/{MANIFEST}", f"{path}/{_SET_ASIDE}")

    def prune(self, keep: int, spare: set[int]) -> None:
        """Keep the newest checkpoints and some `spare` ones. Remove the rest, and what killed saves left behind."""
        listing = self._listing()
        kept = {*[step for step in sorted(listing) if MANIFEST in listing[step]][-keep:], *spare}
        for step, names in listing.items():
            if step not in kept and _SET_ASIDE not in names:
                self.remove(step)

    def remove(self, step: int) -> None:
        files, path = storage.filesystem(self.place(step))
        for each in (f"{path}/{MANIFEST}", path):  # the manifest first, so that a half-removed one does not count
            storage.retry(lambda each=each: files.exists(each) and files.rm(each, recursive=True), self.location)  # type: ignore[misc]

    def _listing(self) -> dict[int, set[str]]:
        files, path = storage.filesystem(self.location)
        files.invalidate_cache()
        listing: dict[int, set[str]] = {}
        for found in storage.retry(lambda: files.find(path, maxdepth=2), self.location):
            folder, name = found.split("/")[-2:]
            if match := _NAME.fullmatch(folder):
                listing.setdefault(int(match[1]), set()).add(name)
        return listing
