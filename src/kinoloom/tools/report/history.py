"""What a report shows of `metrics.jsonl`, in a summary whose size does not grow with the run.

The summary is kept as `history.json`, so that a refresh reads only the lines that are new.
"""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from pyarrow import json as arrow_json

from kinoloom.core.errors import InputError
from kinoloom.core.files import atomic, digest
from kinoloom.engine.checkpoint.log import Log
from kinoloom.tools.report.charts import Reals, Stretches
from kinoloom.tools.report.choosing import highest

FORMAT = 1

_COLUMNS = ("grad_norm", "learning_rate", "seconds", "data_wait_seconds", "tokens_per_second", "peak_memory_bytes")
_SCHEMA = pa.schema(
    {"step": pa.int64(), "task": pa.string(), "expert": pa.string(), "skipped": pa.bool_()}
    | dict.fromkeys(("loss", *_COLUMNS), pa.float64())
)
_NAMED_LOSS = re.compile(rb'"(losses/[^"\\]+)":')
_MOST_STRETCHES = 512
_STEPS_LISTED = 8
_RECENT_STEPS = 50
_NEIGHBOURS = 25


class Step(NamedTuple):
    """A step that is remembered whole."""

    step: int
    loss: float
    usual: float
    """The median loss of the steps of its task and expert around it. NaN while there are too few."""
    line: str
    """Its line of the log, which names its clips."""


@dataclass
class _Losses:
    """The finite losses of one task and expert."""

    stretches: Stretches = field(default_factory=Stretches.none)
    recent: list[Step] = field(default_factory=list)


class History:
    """The curves, totals and notable steps of a log. A stretch is one step, and doubles as the run grows."""

    def __init__(self) -> None:
        self.step = 0
        """The last step that it covers."""
        self.skipped: list[Step] = []
        """The last few of the `skipped_count` steps that were not finite."""
        self.skipped_count = 0
        self._columns = dict.fromkeys(_COLUMNS, Stretches.none())
        self._losses: dict[tuple[str, str], _Losses] = {}
        self._notable: list[Step] = []

    @classmethod
    def of(cls, log: Log, settled: float = math.inf) -> "History":
        """Summarise a log. What is kept for next time ends at step `settled`, as a resume may drop later ones."""
        path = log.path.with_name("history.json")
        history = cls._kept(path, log) or cls()
        kept = history.step
        history._read(log, settled)
        if history.step > max(kept, _MOST_STRETCHES):
            with suppress(OSError):  # another's run may be read-only
                history._keep(path, log)
        history._read(log, math.inf)
        return history

    @property
    def tasks(self) -> list[str]:
        return list({task: None for task, _ in self._losses})

    @property
    def experts(self) -> list[str]:
        return sorted({expert for _, expert in self._losses if expert})

    @property
    def named_losses(self) -> dict[str, Stretches]:
        """Each part of the loss, such as each stream's, over the steps that have it."""
        return {name.partition("/")[2]: each for name, each in self._columns.items() if name not in _COLUMNS}

    def column(self, name: str) -> Stretches:
        """One of the numbers that every step logs, such as `grad_norm`."""
        return self._columns[name]

    def loss(self, *, task: str | None = None, expert: str | None = None) -> Stretches:
        """The loss of all steps, or of those of a task or an expert."""
        return self._merged(each.stretches for each in self._chosen(task, expert))

    def recent_losses(self, expert: str | None = None) -> Reals:
        """The finite losses of the last tenth of the steps, or of the last 50 if those are fewer."""
        steps = sorted(step for each in self._chosen(None, expert) for step in each.recent)
        tenth = math.ceil(self.loss(expert=expert).counts.sum() / 10)
        return np.array([each.loss for each in steps[-min(_RECENT_STEPS, tenth) :]])

    def notable(self) -> tuple[list[Step], list[Step]]:
        """The steps with the highest loss, and those furthest above their neighbours, each with the worst first."""
        steps = sorted([*self._notable, *(step for each in self._losses.values() for step in each.recent)])
        high, above = _worst(*_numbers(steps))
        return [steps[row] for row in high], [steps[row] for row in above]

    def _chosen(self, task: str | None, expert: str | None) -> list[_Losses]:
        return [each for key, each in self._losses.items() if task in (None, key[0]) and expert in (None, key[1])]

    def _merged(self, parts: Iterable[Stretches]) -> Stretches:
        joined = Stretches(*np.concatenate([Stretches.none(), *parts], axis=1))
        width = 1 << (max(self.step - 1, 0) // _MOST_STRETCHES).bit_length()
        return joined.merged((joined.step_sums / joined.counts - 1) // width)

    def _read(self, log: Log, until: float) -> None:
        for piece in log.pieces(log.end_of(self.step)):
            lines = [line for line in piece if line.startswith(b"{") and line.endswith(b"}\n")]  # or it is torn
            if not lines:
                continue
            text = b"".join(lines)
            for name in dict.fromkeys(_NAMED_LOSS.findall(text)):
                self._columns.setdefault(_text(name), Stretches.none())
            schema = pa.schema([*_SCHEMA, *((name, pa.float64()) for name in self._columns if name not in _COLUMNS)])
            parsing = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
            try:
                reading = arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1)
                table = arrow_json.read_json(pa.BufferReader(text), reading, parsing)
            except pa.ArrowInvalid as error:
                raise InputError(f"{log.path} is damaged ({error}); remove that line.") from None
            if wanted := int(np.searchsorted(table["step"].to_numpy(), until, "right")):
                self._add(table[:wanted], lines)
            if wanted < len(table):
                return

    def _add(self, table: pa.Table, lines: list[bytes]) -> None:
        steps, losses = table["step"].to_numpy(), table["loss"].to_numpy()
        self.step = int(steps[-1])
        for name, before in self._columns.items():
            values = table[name].to_numpy()
            if name not in _COLUMNS:  # a stream that is given or absent is logged with a loss of 0
                values = np.where(values == 0, np.nan, values)
            self._columns[name] = self._merged([before, Stretches.of(steps, values)])
        skipped = [row for row, flag in enumerate(table["skipped"].to_pylist()) if flag]
        self.skipped += [Step(int(steps[row]), math.nan, math.nan, _text(lines[row])) for row in skipped]
        self.skipped, self.skipped_count = self.skipped[-_STEPS_LISTED:], self.skipped_count + len(skipped)
        groups: dict[tuple[str, str], list[int]] = {}
        for row, (task, expert) in enumerate(zip(table["task"].to_pylist(), table["expert"].to_pylist(), strict=True)):
            if math.isfinite(losses[row]):
                groups.setdefault((task or "", expert or ""), []).append(row)
        for key, rows in groups.items():
            group = self._losses.setdefault(key, _Losses())
            self._note(group, steps[rows].tolist(), losses[rows], [lines[row] for row in rows])
            group.stretches = self._merged([group.stretches, Stretches.of(steps[rows], losses[rows])])

    def _note(self, group: _Losses, steps: list[int], new: Reals, lines: list[bytes]) -> None:
        """Add steps to a group's recent ones. Of those that this pushes out, only the worst are remembered."""
        before, side = group.recent, _NEIGHBOURS // 2
        losses = np.concatenate([_numbers(before)[0], new])
        usual = np.full(len(losses), np.nan)
        if len(losses) >= _NEIGHBOURS:
            usual[:] = np.sort(sliding_window_view(np.pad(losses, side, "edge"), _NEIGHBOURS))[:, side]
        if group.stretches.counts.sum() > len(before):  # the first few had neighbours that have gone
            usual[:side] = _numbers(before)[1][:side]

        def step(row: int) -> Step:
            if row < len(before):
                return before[row]._replace(usual=float(usual[row]))
            return Step(
                steps[row - len(before)], float(losses[row]), float(usual[row]), _text(lines[row - len(before)])
            )

        gone = max(len(losses) - _RECENT_STEPS, 0)
        group.recent = list(map(step, range(gone, len(losses))))
        candidates = sorted([*self._notable, *map(step, set().union(*_worst(losses[:gone], usual[:gone])))])
        self._notable = [candidates[row] for row in set().union(*_worst(*_numbers(candidates)))]

    def _keep(self, path: Path, log: Log) -> None:
        stored = {
            "format": FORMAT,
            "step": self.step,
            "last_line": digest(log.at(self.step)),
            "columns": self._columns,
            "losses": [[*key, each.stretches, each.recent] for key, each in self._losses.items()],
            "notable": self._notable,
            "skipped": [self.skipped_count, self.skipped],
        }
        with atomic(path, durable=False) as partial:
            partial.write_text(json.dumps(stored, default=np.ndarray.tolist))

    @classmethod
    def _kept(cls, path: Path, log: Log) -> "History | None":
        """The stored summary, unless it is damaged or the log tells another story. The log may begin after it."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored: dict[str, Any] = json.loads(path.read_bytes())
            last = log.latest(stored["step"])
            if stored["format"] == FORMAT and (last is None or digest(last) == stored["last_line"]):
                history = cls()
                history.step, history.skipped_count = stored["step"], stored["skipped"][0]
                history.skipped, history._notable = _steps(stored["skipped"][1]), _steps(stored["notable"])
                history._columns |= {name: Stretches(*np.array(each)) for name, each in dict(stored["columns"]).items()}
                for task, expert, stretches, recent in stored["losses"]:
                    history._losses[task, expert] = _Losses(Stretches(*np.array(stretches)), _steps(recent))
                return history
        return None


def _worst(losses: Reals, usual: Reals) -> tuple[list[int], list[int]]:
    """The rows of the highest losses, and of those furthest above the usual, as the first steps hide a later spike."""
    with np.errstate(divide="ignore", invalid="ignore"):
        excess = np.where(losses > usual, losses / usual, np.nan)
    return highest(losses, _STEPS_LISTED).tolist(), highest(excess, _STEPS_LISTED).tolist()


def _numbers(steps: list[Step]) -> tuple[Reals, Reals]:
    return np.array([each.loss for each in steps]), np.array([each.usual for each in steps])


def _steps(stored: list[Any]) -> list[Step]:
    return [Step(*each) for each in stored]


def _text(line: bytes) -> str:
    return line.decode(errors="replace")
