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
    """One reason to leave clips out: the rows that fail, and a function that explains a failure."""

    fault: str
    failed: Mask
    explain: Callable[[Clip], str]


@dataclass(frozen=True)
class Refusal:
    """Why one clip is left out: the fault in a few words, and the full message."""

    fault: str
    reason: str
