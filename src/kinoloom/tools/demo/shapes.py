"""Drawing a moving shape, and finding it again in a video."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kinoloom.data.specs import Pixels

SIDE, FRAMES, FPS = 32, 9, 8
COLOURS = {"red": (235, 45, 45), "green": (45, 220, 60), "blue": (55, 90, 245), "yellow": (240, 225, 50)}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
FORMS = ("square", "circle")
BACKGROUND = 24

_RADIUS, _TRAVEL = 6.5, 14.0

Track = NDArray[np.float64]
"""A position (x, y) in pixels for each frame."""


@dataclass(frozen=True)
class Motion:
    """One clip: a coloured shape that moves in a straight line."""

    colour: str
    form: str
    direction: str
    middle: tuple[float, float]
    """Where the shape is halfway through."""

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Motion":
        colour, form, direction = (str(rng.choice(list(options))) for options in (COLOURS, FORMS, DIRECTIONS))
        room = SIDE / 2 - _RADIUS - np.abs(DIRECTIONS[direction]) * _TRAVEL / 2
        x, y = SIDE / 2 + rng.uniform(-room, room)
        return cls(colour, form, direction, (x, y))

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.form} moving {self.direction}"

    @property
    def track(self) -> Track:
        return self.middle + np.outer(np.linspace(-0.5, 0.5, FRAMES) * _TRAVEL, DIRECTIONS[self.direction])

    def render(self, background: int = BACKGROUND) -> Pixels:
        """The clip's frames, uint8 [FRAMES, SIDE, SIDE, 3]."""
        centres = np.arange(SIDE) + 0.5
        x, y = (np.abs(centres - self.track[:, axis, None]) for axis in (0, 1))
        across, down = x[:, None, :], y[:, :, None]
        outside = (
            np.maximum(across, down) - _RADIUS + 0.5 if self.form == "square" else np.hypot(across, down) - _RADIUS
        )
        cover = np.clip(0.5 - outside, 0, 1)[..., None]
        return (background + cover * (np.array(COLOURS[self.colour]) - background)).round().astype(np.uint8)


@dataclass(frozen=True)
class ObservedMotion:
    """The colour and path of the shape in a video, measured from its pixels."""

    colour: str
    track: Track

    @classmethod
    def of(cls, pixels: Pixels) -> "ObservedMotion":
        weight = np.clip(pixels.max(-1) / 255 - 0.35, 0, None) + 1e-9  # the shape is what is bright
        centres = np.arange(pixels.shape[1]) + 0.5
        track = np.stack([weight.sum(1) @ centres, weight.sum(2) @ centres], axis=1) / weight.sum((1, 2))[:, None]
        mean = np.einsum("thw,thwc->c", weight, pixels - float(BACKGROUND))
        hues = np.array(list(COLOURS.values())) - BACKGROUND
        return cls(list(COLOURS)[int(np.argmax(hues @ mean / np.linalg.norm(hues, axis=1)))], track)

    @property
    def direction(self) -> str | None:
        """The way the shape moves. None unless it travels at least half as far as in the training clips."""
        travelled = {name: (self.track[-1] - self.track[0]) @ way for name, way in DIRECTIONS.items()}
        best = max(travelled, key=travelled.__getitem__)
        return best if travelled[best] >= _TRAVEL / 2 else None

    def follows(self, track: Track, frames: slice | list[int] = slice(None)) -> bool:
        """Whether the shape is within 3 pixels of `track` in each of `frames`."""
        return bool(np.linalg.norm(self.track - track, axis=1)[frames].max() <= 3)
