"""One reason for which clips may be left out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kinoloom.data.clip import Clip

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Check:
    fault: str
    failed: Mask
    explain: Callable[[Clip], str]
