"""The objectives, one module each. Importing them loads no torch, so that a bad recipe fails at once."""

from functools import cache

from kinoloom.core.errors import InputError
from kinoloom.core.registry import Registry
from kinoloom.engine.training.objectives.base import Objective

OBJECTIVES: Registry[Objective] = Registry(Objective, __name__, "kinoloom.objectives")


@cache
def open_objective(name: str) -> Objective:
    """The objective that `train.objective` names."""
    if name not in OBJECTIVES:
        names = OBJECTIVES.names()
        raise InputError(
            f"train.objective is {name!r}, which is not installed; use one of {', '.join(names)}, or install the "
            "package that adds it."
        )
    return OBJECTIVES[name]()
