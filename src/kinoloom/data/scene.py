"""What a model is asked for, in training or sampling, described without reading any pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from kinoloom.data.clip import Stream
from kinoloom.geometry import Size
from kinoloom.tasks import Kind

Pixels = NDArray[np.uint8]
"""RGB frames, [T, H, W, 3]."""

Fit = Literal["crop", "stretch", "pad"]


class Effect(Protocol):
    """A change to decoded frames, such as finding edges. A frozen dataclass, as its `repr` goes into cache keys."""

    def __call__(self, pixels: Pixels) -> Pixels: ...


@dataclass(frozen=True)
class Cut:
    """Frames of a stream at a size. Frame k is shown at `start + k / fps` seconds."""

    stream: Stream
    size: Size
    frames: Sequence[int] = range(1)
    fps: Fraction = Fraction(1)
    start: Fraction = Fraction(0)
    fit: Fit = "crop"
    effect: Effect | None = None

    def pick(self, *positions: int) -> "Cut":
        """Some of this cut's frames."""
        return replace(self, frames=tuple(self.frames[position] for position in positions))

    def identity(self) -> list[Any]:
        """All that the pixels depend on. The stream's name and place are no part of it."""
        timing = len(self.frames) if self.stream.still else (self.start, self.fps, list(self.frames))
        return [self.stream.digest, timing, self.size, self.fit, self.effect and repr(self.effect)]


@dataclass(frozen=True)
class Given:
    """One input of a task: a frame, a reference image or an aligned video."""

    kind: Kind
    name: str
    """Such as `first_frame`, `source` or `depth`."""
    cuts: tuple[Cut, ...]
    """One for each view."""
    at: int = 0
    """The latent frame where given frames begin, or a reference's place among the references."""
    weight: float = 1.0


@dataclass(frozen=True)
class Scene:
    """A video to make: its shape, prompts and inputs."""

    task: str
    size: Size
    frames: int
    fps: Fraction
    captions: tuple[str, ...]
    """One for each view."""
    givens: tuple[Given, ...] = ()
    """Dropout removes some, so a family must accept any part of its task's inputs."""
    view_ids: tuple[int, ...] = (0,)

    def given(self, kind: Kind) -> tuple[Given, ...]:
        return tuple(given for given in self.givens if given.kind == kind)


@dataclass(frozen=True)
class Example:
    """A scene with its right answer."""

    clip: str
    scene: Scene
    targets: tuple[Cut, ...]
    """One for each view."""
    masks: tuple[Cut, ...] = ()
    """One for each view, or none: white where the loss counts."""
    repeatable: bool = True
    """False for a draw that will never come again, and is not worth caching."""
