"""Which clips of a source have sound, and what is amiss with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinoloom.core.sound import CLIPPED_ABOVE, SILENT_BELOW
from kinoloom.core.tasks import TASKS
from kinoloom.data.index.clip import AUDIO, TARGET, Clip
from kinoloom.data.index.refusals import Check, Mask
from kinoloom.data.index.table import Index

SILENT, CLIPPED, SHORT, UNREADABLE = "silent", "clipped", "shorter than the picture", "unreadable"

_SLACK = 0.1  # Seconds. A track ends on a whole block of samples, and so seldom just where the picture does.


@dataclass(frozen=True)
class Sounds:
    """The track of each clip, which is that of `Clip.sound`. Arrays are [clips], by row of the index."""

    index: Index

    @cached_property
    def _tracks(self) -> pa.Table | None:
        """Each clip's track as flat columns, which are null where it is unknown. None if the scan did not listen."""
        import pyarrow.compute as pc

        rows, streams = self.index.items("streams")
        if "track" not in streams.column_names or streams["track"].null_count == len(streams):
            return None
        flat = streams.select(["role", "fault", "track"]).flatten()
        unreadable = pc.or_(pc.not_equal(flat["fault"], ""), pc.not_equal(flat["track.fault"].fill_null(""), ""))
        has_track = pc.or_(unreadable, pc.greater(flat["track.channels"].fill_null(0), 0)).to_numpy()
        is_file, is_target = (pc.equal(flat["role"], role).to_numpy() for role in (AUDIO, TARGET))
        chosen = np.full(len(self.index), -1)
        for candidates in (is_target, is_target & has_track, is_file):  # later ones take precedence
            owners, firsts = np.unique(rows[candidates], return_index=True)
            chosen[owners] = np.flatnonzero(candidates)[firsts]
        figures = {name: flat[f"track.{name}"] for name in ("channels", "start", "end", "peak", "clipped")}
        return pa.table(figures | {"unreadable": unreadable}).take(pa.array(chosen, mask=chosen < 0))

    @property
    def known(self) -> bool:
        """Whether the scan listened to any file. If not, nothing below is worth working out."""
        return self._tracks is not None

    def _column(self, name: str, default: float = 0) -> NDArray[Any]:
        if self._tracks is None:
            return np.full(len(self.index), default)
        values: NDArray[Any] = self._tracks[name].fill_null(default).to_numpy()
        return values

    @cached_property
    def listened(self) -> Mask:
        """The videos that the scan has listened to, whether or not it found sound."""
        return self._videos & ((self._column("channels", -1) >= 0) | self.unreadable)

    @cached_property
    def _videos(self) -> Mask:
        return self.index.column("usable") & (self.index.column("frames") > 1)

    @cached_property
    def unreadable(self) -> Mask:
        return self._videos & self._column("unreadable", False)

    @cached_property
    def _uncovered(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each clip's length, and the seconds of it that lie before or after its track."""
        start, seconds = (
            self.index.column(f"{name}.n") / self.index.column(f"{name}.d") for name in ("start", "duration")
        )
        covered = np.minimum(self._column("end"), start + seconds) - np.maximum(self._column("start"), start)
        return seconds, seconds - np.maximum(covered, 0)

    @cached_property
    def present(self) -> Mask:
        """The clips that have sound for at least some of their frames."""
        seconds, uncovered = self._uncovered
        return self._videos & (self._column("channels") > 0) & (uncovered < seconds)

    @cached_property
    def flaws(self) -> dict[str, Mask]:
        """The clips whose sound may not be what their owner meant, by what is amiss."""
        has_track = self._videos & (self._column("channels") > 0)
        return {
            SILENT: has_track & (self._column("peak") < SILENT_BELOW),
            CLIPPED: has_track & (self._column("clipped") > CLIPPED_ABOVE),
            SHORT: has_track & (self._uncovered[1] > _SLACK),
            UNREADABLE: self.unreadable,
        }

    def flaws_of(self, row: int) -> list[str]:
        return [flaw for flaw, rows in self.flaws.items() if rows[row]]

    def checks(self, task: str) -> Iterator[Check]:
        """The checks of a source that trains on sound. Only a task that makes one stream from the other needs any."""
        yield Check("unusable sound", self.unreadable, lambda clip: f"{clip.id} cannot use its sound: {_fault(clip)}")
        if TASKS[task].given:
            yield Check("no sound", ~self.present, lambda clip: _lacks_sound(clip, task))
            yield Check(
                "short sound",
                self.flaws[SHORT],
                lambda clip: f"{clip.id} has sound for only part of its picture, and {task} needs it for all; trim it.",
            )

    def evidence(self, flaw: str, row: int) -> str:
        """The figure or message behind a clip's flaw, if there is one to give."""
        if flaw == UNREADABLE:
            return _fault(self.index[row])
        if flaw == CLIPPED:
            return f"{self._column('clipped')[row]:.1%} of its samples"
        return f"by {self._uncovered[1][row]:.2f} s" if flaw == SHORT else ""


def _lacks_sound(clip: Clip, task: str) -> str:
    if clip.target.still:
        return f"{clip.id} is one image, and {task} needs a video with sound; it serves t2v."
    return f"{clip.id} has no sound, which {task} needs; put a sound file of its name beside it."


def _fault(clip: Clip) -> str:
    stream = clip.sound
    assert stream
    return stream.track.fault if stream.track else stream.fault
