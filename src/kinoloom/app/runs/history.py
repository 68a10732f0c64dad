"""A run's recorded history: what each of its stages, planned or amended, draws from. Earlier steps replay from it.

`history/stages.json` is replaced in one move, after the indexes that it names have been written beside it. A stage
counts once a checkpoint lies in it. Until then the next start may replace it, as its steps would be taken again anyway.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from kinoloom.app.recipe import Recipe
from kinoloom.app.recipe.defaults import Defaults
from kinoloom.app.runs.fingerprint import Fingerprint
from kinoloom.core.errors import InputError
from kinoloom.core.files import check_format, write_text
from kinoloom.core.geometry import Geometry
from kinoloom.core.settings import Settings
from kinoloom.core.settings.marks import Mark
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.table import Index
from kinoloom.data.plan.draws import Draws
from kinoloom.data.settings import DataSettings
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.io.storage import redact

FORMAT = 1

_Table = TypeVar("_Table", bound=Settings)


@dataclass(frozen=True)
class RecordedStage:
    """All that the draws of a stage depend on."""

    first_step: int
    amended: bool
    """Whether it began with an amendment, rather than as its recipe planned."""
    changes: list[str]
    """How it differs from the stage before, in words."""
    epochs: dict[str, int]
    """The fields of its `Epochs`, for the report."""
    fingerprint: Fingerprint
    seed: int
    train: dict[str, Any]
    sources: list[list[dict[str, Any]]]
    """For each `[[data]]` table, the settings of its data sets."""
    indexes: list[str]
    """The index of each data set, as a path in the run's folder."""


@dataclass(frozen=True)
class History:
    """The stages that a run's folder records, some of which may lie ahead, and the recipe that it last started with."""

    run: Run
    recipe: dict[str, Any]
    stages: Sequence[RecordedStage]

    @classmethod
    def read(cls, run: Run) -> "History | None":
        """None if the run has not begun, or was last trained by a release that kept no history."""
        if not run.stages.is_file():
            return None
        try:
            stored = json.loads(run.stages.read_bytes())
            check_format(run.stages, stored["format"], FORMAT)
            return cls(run, stored["recipe"], [RecordedStage(**each) for each in stored["stages"]])
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{run.stages} is damaged; restore it. If the run has never been amended, deleting it will do."
            ) from None

    def until(self, step: int) -> list[RecordedStage]:
        """The stages that have begun by a step."""
        return [each for each in self.stages if each.first_step <= step]

    def indexes_at(self, step: int) -> list[Path]:
        return [self.run.folder / name for name in self.until(step)[-1].indexes]

    def corpus(self, stage: RecordedStage, geometry: Geometry, defaults: Defaults) -> Corpus:
        """A stage's corpus, from the stored indexes. No source is read."""
        indexes, tables = map(self._index, stage.indexes), data_settings(stage, defaults)
        return Corpus([[Source(settings, next(indexes), geometry) for settings in parts] for parts in tables])

    def _index(self, name: str) -> Index:
        try:
            return Index(self.run.folder / name)
        except (OSError, ValueError):
            raise InputError(
                f"{self.run.folder / name} is missing or damaged, and the order of the run's steps depends on it; "
                "restore it, or start a new run from these weights with model.path."
            ) from None


def recorded_stage(draws: Draws, fingerprint: Fingerprint, changes: list[str], *, amended: bool) -> RecordedStage:
    """The record of a stage, whose indexes `write_history` has yet to store."""
    sources = [[_stored(source.settings) for source in parts] for parts in draws.corpus.parts]
    train, epochs = _stored(draws.settings), asdict(draws.epochs)
    return RecordedStage(draws.first_step, amended, changes, epochs, fingerprint, draws.seed, train, sources, [])


def data_settings(stage: RecordedStage, defaults: Defaults) -> list[list[DataSettings]]:
    return [[_restored(DataSettings, each, defaults["data"]) for each in parts] for parts in stage.sources]


def train_settings(stage: RecordedStage, defaults: Defaults) -> TrainSettings:
    return _restored(TrainSettings, stage.train, defaults["train"])


def shareable(table: Settings, values: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A table's given values, with secrets taken out of its locations. Text that changes a step is kept whole."""

    def within(key: str, plain: Any) -> Any:
        value = getattr(table, key)
        if isinstance(value, Settings):
            return shareable(value, plain)
        if key == "data":
            return list(map(shareable, value, plain))
        return plain if table.mark_of(key) is Mark.STEP else json.loads(redact(json.dumps(plain, ensure_ascii=False)))

    return {key: within(key, plain) for key, plain in (table.explicit() if values is None else values).items()}


def write_history(run: Run, recipe: Recipe, stages: Sequence[RecordedStage], corpora: Sequence[Corpus]) -> None:
    """Record a run's stages, each with its corpus. This comes before the run's own `data` is replaced.

    A run that has only ever had one stage names the indexes in `data`, and so keeps no second copy of them.
    """
    folder, written = run.stages.parent, dict[Path, Index]()

    def store(stage: RecordedStage, corpus: Corpus) -> Iterator[Path]:
        for place, index in enumerate(source.index for source in corpus.sources):
            if len(stages) == 1 and not any(folder.glob("*.arrow")):
                yield run.index(place)
                continue
            alike = (path for path, other in written.items() if other.table.equals(index.table))
            own = folder / f"{stage.first_step:08d}-{place}.arrow"
            path = index.path if index.path.parent == folder else next(alike, own)
            if path not in written and path != index.path:
                index.save(path)
            written.setdefault(path, index)
            yield path

    entries = [
        asdict(replace(stage, indexes=[path.relative_to(run.folder).as_posix() for path in store(stage, corpus)]))
        for stage, corpus in zip(stages, corpora, strict=True)
    ]
    run.publish("history/*.arrow", run.damage.path.name)  # on a store too, what the record relies on comes first
    write_text(run.stages, json.dumps({"format": FORMAT, "recipe": shareable(recipe), "stages": entries}, indent=1))
    run.publish("history/stages.json")
    for unused in set(folder.glob("*.arrow")) - written.keys():
        unused.unlink()


def _stored(table: Settings) -> dict[str, Any]:
    return {"given": shareable(table), "defaults": shareable(table, table.unset())}


def _restored(kind: type[_Table], stored: Mapping[str, Any], defaults: Mapping[str, Any]) -> _Table:
    """A stored table. The run's `defaults` serve the keys that have been added since."""
    return kind.parse(stored["given"]).with_defaults({**defaults, **stored["defaults"]})
