"""The stages of a run, as its report marks them on the curves and lists them."""

import json
from typing import NamedTuple

from kinoloom.data.plan.epochs import Epochs


class Stage(NamedTuple):
    number: int
    first_step: int
    amended: bool
    changes: list[str]
    epochs: Epochs


def read_stages(text: str) -> list[Stage]:
    """The stages in a run's `history/stages.json`."""
    return [
        Stage(number, int(each["first_step"]), each["amended"], list(each["changes"]), Epochs(**each["epochs"]))
        for number, each in enumerate(json.loads(text)["stages"], 1)
    ]
