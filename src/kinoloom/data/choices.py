"""The random choices behind an example. One piece of code makes them, whether to draw one example or list them all."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from kinoloom.core import rng

Result = TypeVar("Result")

Chance = Callable[[str], np.random.Generator]
"""The generator of one draw, for a purpose such as "caption"."""


class Choices:
    def __init__(self, chance: Chance) -> None:
        self._chance = chance
        self.repeatable = True
        """Whether every choice so far was among few enough options to come again."""

    def pick(self, purpose: str, options: Sequence[Result], weights: Sequence[float] | None = None) -> Result:
        """One of a few options. Without any weight above 0, they are equally likely."""
        shares = np.array(weights if weights and any(weights) else [1] * len(options), np.float64)
        return options[self._place(purpose, shares / shares.sum()) if len(options) > 1 else 0]

    def free(self, purpose: str) -> np.random.Generator:
        """A generator, for a choice among too many options to list."""
        self.repeatable = False
        return self._chance(purpose)

    def up_to(self, purpose: str, most: int) -> int:
        """Any of 0 to `most`."""
        return int(self.free(purpose).integers(most + 1)) if most > 0 else 0

    def _place(self, purpose: str, shares: np.typing.NDArray[np.float64]) -> int:
        return int(self._chance(purpose).choice(len(shares), p=shares))


class _Scripted(Choices):
    """Follows a script of places, takes the first option wherever it has run out, and notes the roads not taken."""

    def __init__(self, script: tuple[int, ...]) -> None:
        super().__init__(partial(rng.generator, "instance"))
        self._script = script
        self._taken: tuple[int, ...] = ()
        self.forks: list[tuple[int, ...]] = []

    def _place(self, purpose: str, shares: np.typing.NDArray[np.float64]) -> int:
        if len(self._taken) < len(self._script):
            place = self._script[len(self._taken)]
        else:
            place, *others = np.flatnonzero(shares).tolist()
            self.forks += [(*self._taken, other) for other in reversed(others)]
        self._taken += (place,)
        return place


def every_outcome(make: Callable[[Choices], Result]) -> Iterator[Result]:
    """What `make` gives for every way that its picks can fall. One fixed instance stands for each free choice."""
    scripts: list[tuple[int, ...]] = [()]
    while scripts:
        choices = _Scripted(scripts.pop())
        yield make(choices)
        scripts += choices.forks
