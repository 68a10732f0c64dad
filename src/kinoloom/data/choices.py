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
    """The source of one draw's random choices. Each has a `purpose`, which seeds it and so never changes."""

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
        """A random integer from 0 to `most`, both included."""
        return int(self.free(purpose).integers(most + 1)) if most > 0 else 0

    def _place(self, purpose: str, shares: np.typing.NDArray[np.float64]) -> int:
        return int(self._chance(purpose).choice(len(shares), p=shares))


class _Scripted(Choices):
    """Choices that follow a script of option indices, then take each first option and note the others in `forks`."""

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
    """The results of `make` for every combination of its picks. One fixed value stands for each `free` choice.

    If `make` picks from "ab" and then from "xy", the empty script gives "ax" and forks (1,) and (0, 1). Those give
    "bx", which forks (1, 1) for "by", and "ay".
    """
    scripts: list[tuple[int, ...]] = [()]
    while scripts:
        choices = _Scripted(scripts.pop())
        yield make(choices)
        scripts += choices.forks
