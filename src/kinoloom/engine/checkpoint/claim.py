"""Keeping a checkpoint store to one run folder, and to one process at a time.

The lock of a run folder guards the checkpoints inside it. A store elsewhere has an `owner.json`, which names the folder
and the process that last began to train with it. A store offers no lock, so that file is read again before each save.
"""

import json
import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.settings import is_url
from kinoloom.engine.checkpoint.moves import resolved
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.saves import Saves
from kinoloom.engine.checkpoint.store import CheckpointStore
from kinoloom.io import storage
from kinoloom.io.console import quoted, say, warn

FORMAT = 1


class Claim:
    """One training process's hold on a run's checkpoint store. Only rank 0 uses it."""

    def __init__(self, run: Run, checkpoints: CheckpointStore) -> None:
        self.run, self.checkpoints = run, checkpoints
        self.writer = secrets.token_hex(8)
        self._file, self._where = f"{checkpoints.location}/owner.json", storage.redact(checkpoints.location)
        self.spared: list[int] = []
        """The steps that another folder may need, once the store is taken."""
        self._shared = not run.encloses(checkpoints.location)

    def check_free(self) -> None:
        """Refuse a store that another run, or a copy of this one, has saved in last or is using."""
        folder, committed = self.run.location, self.checkpoints.committed()
        if committed and self.checkpoints.is_foreign(committed[-1]):
            branch = f"train.branch_from={storage.redact(self.checkpoints.place(committed[-1]))}"
            raise InputError(
                f"{self._where} holds checkpoints, but not those of {folder}: another run, or a copy of this one, "
                f"saved step {committed[-1]}. Give each run its own train.checkpoints; to carry on from that step in a "
                f"new output, also set {quoted(branch)}."
            )
        if self._shared and (rival := next(filter(self._is_rival, self._known_users()), None)):
            copy = rival.record["id"] == self.run.record.get("id")
            raise InputError(
                f"{rival.location} keeps its checkpoints in {self._where}, so {folder} cannot; "
                + (
                    "copy them to a new place and set train.checkpoints to that, or delete the other folder."
                    if copy
                    else "give each run its own train.checkpoints."
                )
            )

    def take(self, saved: int) -> None:
        """Make this process the store's writer. `saved` is the step that it resumes from, or 0."""
        self.check_free()  # again, as the model may have taken long to load
        before, here = self.run.saves, self.run.location
        homes = [home for home in self.run.homes if home != here]
        writers = {*(before.writers if before else ()), *self.checkpoints.writers(), self.writer}
        self.spared = self._steps_to_spare()
        Saves(saved, [*homes, here], sorted(writers), self.spared).write(self.run.folder)
        if self._shared:
            self._write_owner()

    def check_held(self, step: int) -> None:
        """Refuse to write a step's checkpoint if another process has taken the store, or has saved that far."""
        holder = self._holder() if self._shared else {"writer": self.writer}
        if holder.get("writer", self.writer) != self.writer or any(s >= step for s in self.checkpoints.committed()):
            raise KinoloomError(
                f"{holder.get('folder', 'Another run')} has begun to keep its checkpoints in {self._where}, so step "
                f"{step} of {self.run.location} was not saved; give each run its own train.checkpoints."
            )
        if not holder:
            warn(f"{storage.redact(self._file)} has gone, and is written again; check that its disk is still mounted.")
            self._write_owner()

    def note_saved(self, step: int) -> None:
        if saves := self.run.saves:
            replace(saves, step=step, folders=saves.folders[-1:]).write(self.run.folder)
            self.run.publish("saves.json")

    def _steps_to_spare(self) -> list[int]:
        """A folder that has moved cannot tell itself from a copy whose original has, and which needs its steps."""
        run, location = self.run, self.checkpoints.location
        if not self._shared or location != run.record.get("checkpoints"):
            return []
        if not run.has_moved:
            return saves.spared if (saves := run.saves) else []
        if steps := self.checkpoints.steps():
            say(
                f"{run.location} was at {run.homes[-1]}. The checkpoints up to step {steps[-1]} in {self._where} will "
                "not be pruned, as a copy of the run may need them; delete them when none does."
            )
        return steps

    def _write_owner(self) -> None:
        owner = {"format": FORMAT, "folder": self.run.location, "writer": self.writer}
        storage.put_text(self._file, json.dumps(owner, indent=1))

    def _holder(self) -> dict[str, str]:
        """What the store's `owner.json` says, or nothing."""
        try:
            owner = json.loads(storage.read_bytes(self._file))
            return {key: str(owner[key]) for key in ("folder", "writer")}
        except (storage.MissingError, ValueError, KeyError, TypeError):
            return {}

    def _known_users(self) -> list[Run]:
        """The folders that may use the store: its holder, the one that this was copied from, and any around it."""
        holder, location = self._holder(), self.checkpoints.location
        folders = self.run.homes[-1:] + ([holder["folder"]] if holder else [])
        folders += [] if is_url(location) else [str(Path(location).parent)]
        users = []
        for folder in folders:
            with suppress(InputError):  # a store that the run was copied from may be closed to this user
                users.append(Run.at(folder, records_only=True))
        return users

    def _is_rival(self, other: Run) -> bool:
        """Whether another run folder needs the store. One that stopped before its first checkpoint does not."""
        with suppress(OSError):  # another user's folder may be closed to this one
            if other.record and not other.folder.samefile(self.run.folder):
                same_store = resolved(other.checkpoints.location) == resolved(self.checkpoints.location)
                return same_store and (other.has_saved() or other.is_locked())
        return False
