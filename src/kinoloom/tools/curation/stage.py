"""`Stage`: costly work on each kept row, such as captioning, which is stored so that it is done once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from kinoloom.core.errors import UnusableError
from kinoloom.core.files import digest
from kinoloom.io.console import count, progress, warn
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.store import Store


class Stage(ABC):
    """A stage computes a JSON value for a row, and changes the row by it. `run_stage` stores, resumes and reports."""

    name: ClassVar[str]
    """Its folder in the store, such as `captions`."""
    label: ClassVar[str]
    """Its progress bar's label, such as `Captioning`."""

    def wants(self, row: Row) -> bool:
        """Whether the stage applies to a row that is kept."""
        return True

    @abstractmethod
    def identity(self, row: Row) -> Any:
        """All that the result depends on besides the row's pixels, as JSON values: a model, a prompt, a version."""

    @abstractmethod
    def compute(self, rows: Sequence[Row]) -> Iterator[tuple[Row, Any]]:
        """Yield each row with its result, in any order, or with an `UnusableError`, which is reported and not stored.

        It is called once, and only if some row has no result yet, so this is where a model is loaded and released.
        """

    def is_intact(self, row: Row, result: Any) -> bool:
        """Whether a stored result still holds. One that names a file does not once the file is gone."""
        return True

    @abstractmethod
    def apply(self, row: Row, result: Any) -> Row:
        """The row with a result in it."""


def each_row(work: Callable[[Row], Any], rows: Sequence[Row]) -> Iterator[tuple[Row, Any]]:
    """What `Stage.compute` yields, for work that is done on one row at a time."""
    for row in rows:
        try:
            yield row, work(row)
        except UnusableError as error:
            yield row, error


def run_stage(stage: Stage, rows: Sequence[Row], store: Store, failures: list[dict[str, str]]) -> list[Row]:
    """The rows after a stage. One that it fails on is left as it was, and is added to `failures`."""

    def key(row: Row) -> str:
        return digest(row.key, stage.identity(row))

    wanted = {key(row): row for row in rows if not row.rejected and stage.wants(row)}
    stored = {each: store.get(stage.name, each) for each in wanted}
    results = {
        each: found for each, found in stored.items() if found is not None and stage.is_intact(wanted[each], found)
    }
    errors: list[tuple[Row, UnusableError]] = []
    if missing := [row for each, row in wanted.items() if each not in results]:
        with progress(stage.label, len(wanted), len(results)) as advance:
            for row, result in stage.compute(missing):
                if isinstance(result, UnusableError):
                    errors.append((row, result))
                else:
                    store.put(stage.name, key(row), result)
                    results[key(row)] = result
                advance()
    if errors:
        warn(f"{stage.label} failed on {count(len(errors), 'clip')}, which the next run tries again. {errors[0][1]}")
        failures += [{"id": row.id, "stage": stage.name, "fault": why.kind, "reason": str(why)} for row, why in errors]
    return [
        stage.apply(row, results[key(row)]) if not row.rejected and stage.wants(row) and key(row) in results else row
        for row in rows
    ]
