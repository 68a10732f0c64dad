"""A run's checkpoints, in a folder or an object store. One exists once its manifest does, and that is written last."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from kinoloom.core.errors import InputError
from kinoloom.core.files import check_format
from kinoloom.core.workers import Ranks
from kinoloom.io import storage
from kinoloom.io.console import warn

FORMAT = 1
MANIFEST = "checkpoint.json"
_SET_ASIDE = "damaged.json"
_NAME = re.compile(r"step-(\d{8,})")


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
        except (storage.MissingError, ValueError, KeyError, TypeError) as error:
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
        storage.put_text(f"{location}/{MANIFEST}", json.dumps(manifest, indent=1))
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
        location = f"{self.location}/{name}"

        def measure() -> list[int]:
            with storage.open_object(location) as file:
                return storage.measure(file)

        try:
            found = storage.retry(measure, location)  # for a disk; each read from a store has its own retries
        except storage.MissingError:
            return f"{name} is missing"
        return None if found == self.manifest["files"][name] else f"{name} is altered"


class _NoCheckpointError(InputError):
    pass


@dataclass(frozen=True)
class Owner:
    """What tells a run folder's checkpoints from those of another run, or of a copy of the folder."""

    run: str | None
    """The run's id, which its copies share."""
    writers: frozenset[str] | None = None
    """The id of each process that has trained the folder. None admits any."""
    last_step: int | None = None
    """No later checkpoint is its own. A folder that is copied during training has the id of its original's writer."""

    def wrote(self, checkpoint: Checkpoint) -> bool:
        writer = checkpoint.manifest.get("writer")  # the first release stored none
        return (
            checkpoint.manifest.get("run") == self.run
            and (writer is None or self.writers is None or writer in self.writers)
            and (self.last_step is None or checkpoint.step <= self.last_step)
        )


@dataclass(frozen=True)
class CheckpointStore:
    """The folder or URL that holds a run's `step-N` checkpoints. Those that `owner` did not write are left alone."""

    location: str
    owner: Owner | None = field(default=None, compare=False)

    def place(self, step: int) -> str:
        """The location of a step's checkpoint, whether or not it exists."""
        return f"{self.location}/step-{step:08d}"

    def committed(self) -> list[int]:
        """The steps that have a committed checkpoint, whoever wrote it, oldest first."""
        return sorted(step for step, names in self._listing().items() if MANIFEST in names)

    def steps(self) -> list[int]:
        """The steps of the owner's committed checkpoints, oldest first."""
        steps = self.committed()
        return [
            step for step, foreign in zip(steps, storage.at_once(self.is_foreign, steps), strict=True) if not foreign
        ]

    def writers(self) -> list[str]:
        """The processes that wrote the owner's checkpoints."""
        found = []
        for step in self.steps():
            with suppress(_NoCheckpointError, KeyError):
                found.append(Checkpoint.open(self.place(step)).manifest["writer"])
        return found

    def is_foreign(self, step: int) -> bool:
        """Whether a step's manifest shows that another than the owner wrote it."""
        try:
            return self.owner is not None and not self.owner.wrote(Checkpoint.open(self.place(step)))
        except _NoCheckpointError:
            return False

    def at(self, step: int) -> Checkpoint:
        if step not in (steps := self.steps()):
            have = ", ".join(map(str, steps)) or "none"
            raise InputError(
                f"{storage.redact(self.location)} has no checkpoint of step {step} of this run; it has {have}."
            )
        return Checkpoint.open(self.place(step))

    def newest(self, ranks: Ranks) -> Checkpoint | None:
        """The owner's newest intact checkpoint. Damaged ones are reported and skipped."""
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
            manifest = f"{self.place(later)}/{MANIFEST}"
            storage.put_text(f"{self.place(later)}/{_SET_ASIDE}", storage.read_bytes(manifest).decode(errors="replace"))
            storage.remove(manifest)

    def prune(self, keep: int | Literal["all"], spare: set[int]) -> None:
        """Keep the newest checkpoints and some `spare` ones. Remove the rest, and what killed saves left behind."""
        listing = self._listing()
        if keep != "all" and sum(MANIFEST in names for names in listing.values()) > keep:  # else read no manifest
            for step in set(self.steps()[:-keep]) - spare:
                self.remove(step)
        for step, names in listing.items():
            if names.isdisjoint((MANIFEST, _SET_ASIDE)):
                self.remove(step)

    def remove(self, step: int) -> None:
        storage.remove(f"{self.place(step)}/{MANIFEST}")  # first, so that a half-removed checkpoint does not count
        storage.remove(self.place(step))

    def _listing(self) -> dict[int, set[str]]:
        """The names of each step's files."""
        steps = [int(match[1]) for name in storage.names_in(self.location) if (match := _NAME.fullmatch(name))]
        return dict(zip(steps, storage.at_once(storage.names_in, map(self.place, steps)), strict=True))
