"""Saving checkpoints while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

from torch import Tensor

from kinoloom.core.errors import KinoloomError, OutageError
from kinoloom.engine.checkpoint.claim import Claim
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.engine.parallel.world import World
from kinoloom.io import storage
from kinoloom.io.console import warn
from kinoloom.io.tensors.distributed import start_saving, wait_for


class Saver:
    """Writes checkpoints in the background, one at a time.

    A checkpoint is committed once every rank has written its files, and only then are old ones pruned.
    """

    def __init__(
        self, claim: Claim, world: World, keep: int | Literal["all"], on_saved: Callable[[dict[str, Any]], None]
    ) -> None:
        """`wait` calls `on_saved` with each complete checkpoint's `step` and `location`, before it can be pruned."""
        self.claim, self.world, self.keep, self.on_saved = claim, world, keep, on_saved
        self.checkpoints = claim.run.checkpoints
        self.spare: set[int] = set()
        """Steps whose checkpoints are never pruned, such as the one with the best held-out loss."""
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[int] | None = None

    def save(self, step: int, state: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """Start saving `state`, once the last save has ended. `notes` go into the manifest."""
        self.wait()
        self.world.on_rank0(lambda: self._clear(step))
        saving, files = start_saving(state, self.checkpoints.place(step), self.world.background)
        self._pending = self._thread.submit(self._commit, saving, files, {"step": step, **notes})

    def check(self) -> None:
        """Raise the error of a save that has failed, without waiting for one that has not."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Block until the save in progress is committed, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        try:
            step = pending.result()
        except (OSError, RuntimeError, OutageError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise KinoloomError(
                f"A checkpoint could not be written to {storage.redact(self.checkpoints.location)} ({cause}); "
                "free some space or check the store, and run the same command. Earlier checkpoints are intact."
            ) from error
        self.on_saved({"step": step, "location": self.checkpoints.place(step)})

    def close(self) -> None:
        """Let a save in progress end before the run's lock is let go. Among several ranks, one may never end."""
        self._thread.shutdown(wait=self.world.size == 1)

    def _clear(self, step: int) -> None:
        """Remove what a killed save, or a damaged checkpoint, has left at a step's place."""
        self.claim.check_held(step)
        self.checkpoints.remove(step)
        storage.abandon_uploads(f"{self.checkpoints.location}/step-")

    def _commit(self, saving: Future[Any], own: dict[str, Any], manifest: dict[str, Any]) -> int:
        wait_for(saving)
        files = {name: sums for rank in self.world.gather_in_background(own) for name, sums in rank.items()}
        step = manifest["step"]
        if self.world.rank == 0:
            self.claim.check_held(step)
            self.claim.run.publish()  # so that the log on a store is never behind a checkpoint
            Checkpoint.commit(self.checkpoints.place(step), manifest | {"writer": self.claim.writer, "files": files})
            self.claim.note_saved(step)
            try:
                self.checkpoints.prune(self.keep, {*self.spare, *self.claim.spared})
            except KinoloomError as error:
                warn(f"Step {step} is saved, but older checkpoints stay until the next save: {error}")
        return step
