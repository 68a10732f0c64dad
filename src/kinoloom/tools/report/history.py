"""A run's `metrics.jsonl` as columns. It may hold millions of clip ids, so those stay on disk until asked for."""

import json
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from pyarrow import json as arrow_json

from kinoloom.core.errors import InputError
from kinoloom.core.rng import Ints
from kinoloom.tools.report.charts import Reals

_NUMBERS = (
    *("step", "epoch", "loss", "grad_norm", "learning_rate"),
    *("seconds", "data_wait_seconds", "tokens_per_second", "peak_memory_bytes"),
)
_SCHEMA = pa.schema(
    {"task": pa.string(), "expert": pa.string(), "skipped": pa.bool_()} | dict.fromkeys(_NUMBERS, pa.float64())
)
_PIECE_BYTES = 1 << 22
_NEIGHBOURS = 25


class History:
    """The metrics of each step, with a row for each complete line of the log. A number that a line lacks is NaN."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: list[int] = []
        self._table = pa.concat_tables([_SCHEMA.empty_table(), *(self._read() if path.is_file() else ())])
        self.tasks = self._rows_by("task")
        """The rows of each task."""
        self.experts = self._rows_by("expert")
        """The rows of each expert. Those that name none are under the empty name."""
        self.skipped = np.flatnonzero(self._table["skipped"].fill_null(False).to_numpy())

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, name: str) -> Reals:
        return self._table[name].to_numpy()

    def entry(self, row: int) -> dict[str, Any]:
        """A row's whole line, with its clip ids, read from the file."""
        with self.path.open("rb") as file:
            file.seek(self._offsets[row])
            return json.loads(file.readline())

    def usual_loss(self) -> Reals:
        """For each row, the median loss of the steps of its task and expert around it."""
        losses, usual = self["loss"], np.full(len(self), np.nan)
        for of_task, of_expert in product(self.tasks.values(), self.experts.values()):
            rows = np.intersect1d(of_task, of_expert, assume_unique=True)
            rows = rows[np.isfinite(losses[rows])]
            if len(rows) >= _NEIGHBOURS:
                around = sliding_window_view(np.pad(losses[rows], _NEIGHBOURS // 2, "edge"), _NEIGHBOURS)
                usual[rows] = np.sort(around)[:, _NEIGHBOURS // 2]
        return usual

    def _rows_by(self, column: str) -> dict[str, Ints]:
        names = self._table[column].fill_null("").combine_chunks().dictionary_encode()
        codes = names.indices.to_numpy()
        return {name: np.flatnonzero(codes == code) for code, name in enumerate(names.dictionary.to_pylist())}

    def _read(self) -> list[pa.Table]:
        parsing = arrow_json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="ignore")
        tables, offset = [], 0
        with self.path.open("rb") as file:
            while lines := file.readlines(_PIECE_BYTES):
                whole = bytearray()
                for line in lines:
                    if line.startswith(b"{") and line.endswith(b"}\n"):  # the trainer may be writing the last
                        whole += line
                        self._offsets.append(offset)
                    offset += len(line)
                reading = arrow_json.ReadOptions(use_threads=False, block_size=len(whole) + 1)
                try:
                    tables += [arrow_json.read_json(pa.BufferReader(whole), reading, parsing)] if whole else []
                except pa.ArrowInvalid as error:
                    raise InputError(f"{self.path} is damaged ({error}); remove that line.") from None
        return tables
