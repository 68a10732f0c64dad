"""A task is data: the conditions that the model is given beside the prompt."""

from dataclasses import dataclass
from typing import ClassVar, Literal

Kind = Literal["frames", "reference", "aligned"]

VIDEO, AUDIO = "video", "audio"
"""The names of the latent streams that a batch can hold."""


@dataclass(frozen=True)
class Frames:
    """A condition made of frames of the target itself, such as its first, each at its own time."""

    kind: ClassVar[Kind] = "frames"
    role: str
    at: tuple[int, ...] = (0,)
    """The latent frames where the parts begin, with -1 the last. A clip's own streams of this `role` replace them."""
    length: int = 1
    """Pixel frames in each part."""


@dataclass(frozen=True)
class Reference:
    """A condition made of images of a subject, tied to no time or place."""

    kind: ClassVar[Kind] = "reference"
    role: str
    most: int = 4


@dataclass(frozen=True)
class Aligned:
    """A condition that is a video, which matches the target frame for frame and pixel for pixel."""

    kind: ClassVar[Kind] = "aligned"
    role: str


@dataclass(frozen=True)
class Task:
    """The inputs that a model gets beside the prompt.

    A task's name, its `order` and the roles of its conditions reach draws and cache keys, so they never change.
    """

    order: int
    """The task's turn when a source's steps are dealt among its tasks. A new task takes the next number."""
    conditions: tuple[Frames | Reference | Aligned, ...] = ()
    needs_caption: bool = True
    given: str | None = None
    """A latent stream that the model is given whole. It is clean and has no loss, and the others are made to fit it."""


TASKS = {
    "t2v": Task(0),
    "i2v": Task(1, (Frames("first_frame"),)),
    "key_frames_to_v": Task(2, (Frames("key_frame", at=(0, -1)),)),
    "multi_imgs_to_v": Task(3, (Reference("reference"),)),
    "v2v": Task(4, (Aligned("source"),), needs_caption=False),
    "tiv2v": Task(5, (Aligned("source"), Reference("reference")), needs_caption=False),
    "control": Task(6, (Aligned("control"),)),
    "extend": Task(7, (Frames("opening", length=5),)),
    "v2a": Task(8, given=VIDEO),
    "a2v": Task(9, given=AUDIO),
}

TaskName = Literal[
    "t2v", "i2v", "key_frames_to_v", "multi_imgs_to_v", "v2v", "tiv2v", "control", "extend", "v2a", "a2v"
]


def given_length(condition: Frames, context_frames: int | None) -> int:
    """The pixel frames in each part of a condition. Only a run of frames, as `extend` has, can be set."""
    return context_frames if context_frames and condition.length > 1 else condition.length
