"""What the data loader's workers run. A spawned worker imports this module, so it must not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kinoloom.core.errors import KinoloomError, OutageError, UnusableError
from kinoloom.data.plan.draws import Draw
from kinoloom.data.plan.stages import StagedDraws
from kinoloom.engine.cache.fetch import Fetched, fetch
from kinoloom.engine.cache.keys import CacheKeys
from kinoloom.engine.cache.store import Store

Damage = dict[str, Any]
"""A line of `damage.jsonl`: the `step`, `slot` and `attempt` of a draw, its `clip` and the `reason`."""


@dataclass(frozen=True)
class Fetcher:
    """Loads some slots of a step in a worker. A draw whose clip is damaged is replaced by its next attempt."""

    draws: StagedDraws
    keys: CacheKeys
    store: Store | None
    attempts: Mapping[tuple[int, int], int]
    """The attempt to begin at, for draws that were replaced before a restart."""

    def __call__(self, work: tuple[int, Sequence[int]]) -> list[tuple[Draw, Fetched, list[Damage]]] | KinoloomError:
        step, slots = work
        try:
            return [self._slot(step, slot) for slot in slots]
        except KinoloomError as error:
            return error
        except OSError as error:
            return OutageError(f"A clip of step {step} cannot be read ({error}); check the disk, and run again.")

    def _slot(self, step: int, slot: int) -> tuple[Draw, Fetched, list[Damage]]:
        damage: list[Damage] = []
        attempt = self.attempts.get((step, slot), 0)
        while True:
            draw = self.draws.at(step, slot, attempt)
            try:
                return draw, fetch(draw, self.keys, self.store), damage
            except UnusableError as error:
                position = {"step": step, "slot": slot, "attempt": draw.attempt}
                damage.append(position | {"clip": draw.example.clip, "reason": str(error)})
                attempt = draw.attempt + 1
