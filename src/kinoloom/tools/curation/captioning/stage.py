"""The stage that captions each kept row that has no caption of its owner's."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from typing import Any

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.data.index.captions import PLACEHOLDER, with_trigger
from kinoloom.data.index.clip import Caption
from kinoloom.data.settings import DataSettings
from kinoloom.tools.curation.captioning.questions import Captioner, Length, Question, caption_in, question_for
from kinoloom.tools.curation.frames import sample_frames
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.stage import Stage

CAPTIONER = "Qwen/Qwen3-VL-4B-Instruct"
CONCURRENCY = 4
FRAMES = 8

_LONGEST_SIDE = 640


@dataclass(frozen=True)
class Captioning(Stage):
    name = "captions"
    label = "Captioning"

    model: str
    """A folder or Hub id, or the name by which `server` knows its model."""
    server: Captioner | None
    concurrency: int
    lengths: Sequence[Length]
    instruction: str
    """Empty for the usual one."""
    trigger: str
    frames: int

    def wants(self, row: Row) -> bool:
        return not row.captions or "captioner" in row.columns

    def identity(self, row: Row) -> Any:
        return self.model, self._questions(row), self.frames

    def compute(self, rows: Sequence[Row]) -> Iterator[tuple[Row, Any]]:
        if not self.server:
            captioner = self._load()
            yield from (self._caption(captioner, row) for row in rows)
            return
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            for done in as_completed([pool.submit(self._caption, self.server, row) for row in rows]):
                yield done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def apply(self, row: Row, result: Any) -> Row:
        settings = DataSettings(source=".", trigger=self.trigger)
        captions = tuple(
            Caption(with_trigger(result[length], settings), style=length if len(self.lengths) > 1 else "")
            for length in self.lengths
        )
        return replace(row, captions=captions).with_columns(captioner=self.model)

    def _load(self) -> Captioner:
        from kinoloom.tools.curation.captioning.local import LocalCaptioner

        try:
            return LocalCaptioner(self.model)
        except InputError as error:
            raise InputError(f"{error} `--captioner none` writes the manifest without captions.") from error

    def _questions(self, row: Row) -> dict[Length, Question]:
        instruction = self.instruction.replace(PLACEHOLDER, self.trigger)
        return {length: question_for(length, instruction, still=row.end is None) for length in self.lengths}

    def _caption(self, captioner: Captioner, row: Row) -> tuple[Row, dict[Length, str] | UnusableError]:
        try:
            frames = sample_frames(row, self.frames, _LONGEST_SIDE)
            return row, {length: caption_in(captioner(frames, asked)) for length, asked in self._questions(row).items()}
        except UnusableError as error:
            return row, UnusableError(error.kind, f"{row.id} got no caption: {error}")
