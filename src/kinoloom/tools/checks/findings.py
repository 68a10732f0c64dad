"""Running checks one after another, so that one that fails hides no other."""

import gc
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from kinoloom.core.errors import KinoloomError
from kinoloom.core.exhaustion import Phase, naming_exhaustion
from kinoloom.core.machine import polling, process_bytes
from kinoloom.io.console import say
from kinoloom.io.storage import redact

Status = Literal["passed", "failed", "skipped"]

_FRAMES_SHOWN = 4
_WORTH_COLLECTING = 256 << 20


@dataclass(frozen=True)
class Verdict:
    """The result of one check."""

    status: Status
    detail: str
    """What was found, and after a failure what to do."""
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class Usage:
    """The time and peak memory that one check took."""

    seconds: float = 0.0
    host_bytes: int = 0
    """The peak of this process's own memory, without the mapped files that the system may drop."""
    gpu_bytes: int = 0


@dataclass
class Findings:
    """Each check's verdict and what it took, by name, in the order that they ran."""

    verdicts: dict[str, Verdict] = field(default_factory=dict)
    usages: dict[str, Usage] = field(default_factory=dict)
    _first_bytes: int = field(default_factory=process_bytes)

    def run(self, name: str, phase: Phase, check: Callable[[], Verdict], needs: Sequence[str] = ()) -> None:
        """Whatever `check` raises is its failure. It is skipped unless the checks that it `needs` have passed."""
        if torch.cuda.is_initialized() or process_bytes() > self._first_bytes + _WORTH_COLLECTING:
            gc.collect()  # the last check's model: modules refer to one another, so only the collector frees them
            torch.cuda.empty_cache()
        with _measured() as self.usages[name]:
            if lacking := [each for each in needs if not self.passed(each)]:
                verdict = Verdict("skipped", f"it needs the {lacking[0]} check to pass")
            else:
                say(f"Checking: {name}")
                verdict = _attempt(check, phase)
        self.verdicts[name] = Verdict(verdict.status, shareable(verdict.detail), verdict.figures)

    def passed(self, name: str) -> bool:
        return self.verdicts[name].status == "passed"


def shareable(text: str) -> str:
    """Text without the secrets in its URLs, or the name of the user's home folder."""
    home = Path.home()
    return redact(text.replace(f"{home}/", "~/") if home.name else text)


def _attempt(check: Callable[[], Verdict], phase: Phase) -> Verdict:
    try:
        with naming_exhaustion(phase):
            return check()
    except (KinoloomError, OSError) as error:
        return Verdict("failed", str(error))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-_FRAMES_SHOWN:]
        places = [f"  at {Path(*Path(each.filename).parts[-3:])}:{each.lineno} in {each.name}" for each in frames]
        return Verdict("failed", "\n".join([f"{type(error).__name__}: {error}", *places]))


@contextmanager
def _measured() -> Iterator[Usage]:
    """Measure a block's `Usage`.

    Peaks are polled: the system keeps none that can be reset, and training resets the GPU's at each step.
    """
    usage, began = Usage(), time.perf_counter()

    def read() -> None:
        usage.host_bytes = max(usage.host_bytes, process_bytes())
        if torch.cuda.is_initialized():
            usage.gpu_bytes = max(usage.gpu_bytes, torch.cuda.max_memory_allocated())

    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with polling(read):
        yield usage
    usage.seconds = round(time.perf_counter() - began, 1)
