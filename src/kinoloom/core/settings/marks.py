"""A setting's mark: whether it changes a training step, leaves every step as it is, or only says where something is.

Each key says so once, in its type, as in `retries: KeepsStep[int] = 8`. Resuming, `plan`, evaluation, the index and
export headers all ask the marks, and keep no lists of keys.
"""

from enum import Enum, IntEnum
from typing import Annotated, TypeVar, get_args

from pydantic.fields import FieldInfo

_T = TypeVar("_T")


class Mark(Enum):
    """What a change to a key does to a run."""

    STEP = "step"
    NEUTRAL = "neutral"
    LOCATION = "location"
    LOCATION_OR_NAME = "location or name"
    """A path or URL is only a location. A name, such as a Hub id, says which thing is meant, and so changes a step."""


class Span(IntEnum):
    """For how long a key holds, where its mark does not tell."""

    STAGE = 1
    RUN = 2
    BRANCHES = 3


ChangesStep = Annotated[_T, Mark.STEP]
"""The key changes what a step computes, so a run that has begun may change it only in a new stage."""

FixedForRun = Annotated[_T, Mark.STEP, Span.RUN]
"""The key changes a step, and no stage may change it: it decides what a checkpoint holds, or stands on."""

FixedForBranches = Annotated[_T, Mark.STEP, Span.BRANCHES]
"""The key decides which weights train, so not even a branch can change it and keep its checkpoint's optimizer."""

FitsStage = Annotated[_T, Mark.NEUTRAL, Span.STAGE]
"""The key leaves the steps as they are, and a stage may set it to suit its own."""

KeepsStep = Annotated[_T, Mark.NEUTRAL]
"""The key leaves the steps as they are, but for rounding: it is about speed, memory, saving, logging or sampling."""

OnlyLocation = Annotated[_T, Mark.LOCATION]
"""The key says where something is, or grants access to it. Files count by their content, so they may move.

It is never written to an export's header. The types `Location` and `Folder` have this mark already.
"""


def declared_mark(field: FieldInfo) -> Mark | None:
    """The outermost mark in a field's type, which may lie within it, as in `Location | None`."""
    parts = [*reversed(field.metadata), field.annotation]
    for part in parts:
        if isinstance(part, Mark):
            return part
        parts.extend(get_args(part))
    return None
