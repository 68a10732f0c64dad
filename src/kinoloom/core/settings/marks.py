"""A setting's mark: whether it changes a training step, leaves every step as it is, or only says where something is.

Each key says so once, in its type, as in `retries: KeepsStep[int] = 8`. Resuming, `plan`, evaluation, the index and
export headers all ask the marks, and keep no lists of keys.
"""

from enum import Enum
from typing import Annotated, Any, TypeVar, get_args

from pydantic.fields import FieldInfo

_T = TypeVar("_T")


class Mark(Enum):
    """What a change to a key does to a run."""

    STEP = "step"
    NEUTRAL = "neutral"
    LOCATION = "location"


ChangesStep = Annotated[_T, Mark.STEP]
"""The key changes what a step computes, so a run that has begun may not change it."""

KeepsStep = Annotated[_T, Mark.NEUTRAL]
"""The key leaves the steps as they are, but for rounding: it is about speed, memory, saving, logging or sampling."""

OnlyLocation = Annotated[_T, Mark.LOCATION]
"""The key says where something is, or grants access to it. Files count by their content, so they may move.

It is never written to an export's header. The types `Location`, `Folder` and `LocationOrName` have this mark already.
"""


def declared_mark(field: FieldInfo) -> Mark | None:
    """The mark on a field's type, or else on a type within it, as in `Location | None`."""
    return next((each for each in annotations_of(field) if isinstance(each, Mark)), None)


def annotations_of(field: FieldInfo) -> list[Any]:
    """All that a field's type is made of, outermost first. The keys of a nested table are not entered."""
    parts = [*reversed(field.metadata), field.annotation]
    for part in parts:
        parts.extend(get_args(part))
    return parts
