"""One source, scanned: which of its clips serve which task, and in what windows."""

from functools import cache, cached_property

import numpy as np
import pyarrow as pa

from kinoloom.core.geometry import Geometry
from kinoloom.core.rng import Ints
from kinoloom.data.corpus.checks import Checks
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.refusals import Check, Mask, Refusal
from kinoloom.data.index.remarks import REMARKS
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings
from kinoloom.data.windows.numbering import Windows


class Source:
    """A source's index with its settings. `serves`, `used` and `held_out` flag its clips, [clips]."""

    def __init__(self, settings: DataSettings, index: Index, geometry: Geometry) -> None:
        if settings.regularisation:
            settings = settings.replace(trigger="")
        self.settings, self.index, self.geometry = settings, index, geometry
        if settings.context_frames:
            geometry.check_frames(settings.context_frames, f"context_frames of {settings.source}")
        self.checks = Checks(index, settings, geometry)
        self.shortest = cache(self.checks.shortest)
        self.tasks: dict[str, float] = {task: weight for task, weight in settings.tasks.items() if weight > 0}
        self._checks: dict[str, list[Check]] = {task: list(self.checks.of(task)) for task in self.tasks}
        usable = index.column("usable")
        self.serves: dict[str, Mask] = {
            task: usable & ~np.any([check.failed for check in checks], axis=0) for task, checks in self._checks.items()
        }
        self.used: Mask = np.any(list(self.serves.values()), axis=0)
        """The clips that serve some task, held-out ones included."""
        self.held_out: Mask = self.used & (index.column("lot") < settings.held_out)

    @property
    def is_one_group(self) -> bool:
        """Whether it has several clips that `held_out` cannot part, as when they are cut from one video."""
        lots = self.index.column("lot")[self.used]
        return len(lots) > 1 and bool((lots == lots[0]).all())

    @cached_property
    def listed(self) -> Mask:
        """The rows that are clips, used or rejected, and not remarks."""
        faults = self.index.table["fault"].combine_chunks().dictionary_encode()
        return np.array([each not in REMARKS for each in faults.dictionary.to_pylist()], bool)[
            faults.indices.to_numpy()
        ]

    def __reduce__(self) -> tuple[object, ...]:
        return Source, (self.settings, self.index, self.geometry)

    def windows(self, task: str, among: Mask) -> Windows:
        """The windows for a task of some of the clips, such as those `held_out`."""
        return self._windows(np.flatnonzero(self.serves[task] & among), self.shortest(task))

    @cached_property
    def window_count(self) -> int:
        """The number of training windows, with their repeats. One that serves several tasks counts once."""
        unserved = np.iinfo(np.int64).max
        shortest = np.min([np.where(self.serves[task], self.shortest(task), unserved) for task in self.tasks], axis=0)
        return len(self._windows(np.flatnonzero(self.used & ~self.held_out), shortest))

    def _windows(self, rows: Ints, shortest: Ints) -> Windows:
        sizes = np.stack([self.index.column("width")[rows], self.index.column("height")[rows]], axis=1)
        return Windows(self.settings, self.geometry, rows, self.checks.available()[rows], shortest[rows], sizes)

    def captions(self) -> tuple[Ints, pa.Table]:
        """Every caption of the used clips as a flat table, and the row of the clip that each belongs to."""
        rows, table = self.index.items("captions")
        used = self.used[rows]
        return rows[used], table if used.all() else table.filter(used)

    def refusal(self, row: int, clip: Clip, task: str) -> Refusal | None:
        """Why a clip cannot serve a task, if it cannot. A remark is no clip, and has none."""
        if clip.fault in REMARKS:
            return None
        if clip.fault:
            return Refusal(clip.fault, clip.reason)
        failed = (Refusal(check.fault, check.explain(clip)) for check in self._checks[task] if check.failed[row])
        return next(failed, None)
