"""`--part I/N`: one job's share of some work, which it finds without talking to the other jobs."""

import re
from dataclasses import dataclass

from kinoloom.core import rng
from kinoloom.core.errors import InputError


@dataclass(frozen=True)
class JobPart:
    """Share `number` of `count`, counted from 1. The default is all of the work."""

    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "JobPart":
        if text is None:
            return cls()
        found = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise InputError(f"--part is {text!r}; give I/N with I from 1 to N, such as 1/8.")
        return cls(int(found[1]), int(found[2]))

    def owns(self, key: str) -> bool:
        """Whether an item is this job's. Only its key decides, so adding items moves none to another job."""
        return rng.key(key) % self.count == self.number - 1

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"
