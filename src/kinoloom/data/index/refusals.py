"""Why clips are left out: a check finds them all at once, and a refusal explains one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kinoloom.data.index.clip import Clip

Mask = NDArray[np.bool_]
"""A flag for each row of an index."""


@dataclass(frozen=True)
class Check:
    fault: str
    failed: Mask
    explain: Callable[[Clip], str]


@dataclass(frozen=True)
class Refusal:
    fault: str
    reason: str
