"""A run's folder: where its files are, its record, its lock and its logs."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.files import check_format, write_text, writing
from kinoloom.core.workers import Ranks
from kinoloom.engine.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore

FORMAT = 1


@dataclass(frozen=True)
class Run:
    """The `output` folder of a recipe. Making one reads and writes nothing."""

    folder: Path

    @classmethod
    def holding(cls, path: str | Path | None) -> "Run | None":
        """The run that a path names, as its folder or as one of its checkpoints. None if it names neither."""
        if path is None:
            return None
        folder = Path(path).absolute()
        inside = (folder / MANIFEST).exists() and folder.parent.name == "checkpoints"
        run = cls(folder.parent.parent if inside else folder)
        return run if run.record else None

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        run = cls.holding(path)
        if run is None:
            raise InputError(f"{path} is not a run folder; give the `output` of a recipe that has been trained.")
        return run

    @property
    def recipe(self) -> Path:
        return self.folder / "recipe.toml"

    @property
    def samples(self) -> Path:
        return self.folder / "samples"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def inherited(self) -> Path:
        """Weights taken from earlier runs, kept here so that those may be deleted."""
        return self.folder / "inherited"

    @property
    def metrics(self) -> "Log":
        return Log(self.folder / "metrics.jsonl")

    @property
    def held_out(self) -> "Log":
        return Log(self.folder / "held_out.jsonl")

    @property
    def damage(self) -> "Log":
        """The draws that were replaced because their clips turned out damaged."""
        return Log(self.folder / "damage.jsonl")

    def index(self, source: int) -> Path:
        """A source's index as it was when training last began."""
        return self.folder / "data" / f"{source}.arrow"

    @property
    def record(self) -> dict[str, Any]:
        """What the recipe does not say: the run's `id` and `parent`, its base `model`, its commonest `shape`.

        It also holds the `defaults` that the run began with, its `choices` for its machine, and its model's `sources`.
        """
        path = self.folder / "run.json"
        if not path.is_file():
            return {}
        try:
            record = json.loads(path.read_bytes())
            check_format(self.folder, record["format"], FORMAT)
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} is damaged; restore it, or branch a new run from one of its checkpoints."
            ) from None
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        write_text(self.folder / "run.json", json.dumps({**record, "format": FORMAT}, indent=1))

    def lost_parent(self, path: str | None) -> dict[str, str] | None:
        """The record of the run that this one started from, if that was at `path` and has been moved or deleted."""
        parent = self.record.get("parent")
        gone = parent and path and not Path(path).exists() and Path(parent["path"]).name == Path(path).name
        return parent if gone else None

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.record.get("checkpoints") or str(self.folder / "checkpoints"))

    def checkpoint(self, step: int | None, ranks: Ranks) -> Checkpoint:
        """The checkpoint of a step, or else the newest intact one. Its checksums are verified."""
        found = self.checkpoints.newest(ranks) if step is None else self.checkpoints.at(step)
        if found is None:
            raise InputError(f"The run {self.folder} has no checkpoint yet; train it further.")
        if step is not None and (faults := found.faults(ranks)):
            raise InputError(f"The checkpoint of step {step} in {self.folder} is damaged ({faults[0]}); use another.")
        return found

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other processes out. The lock ends with this process, however it ends, and workers do not inherit it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / ".lock").open("a") as file:
            try:
                os.lockf(file.fileno(), os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                raise InputError(
                    f"Another process is training {self.folder}; let it finish, stop it, or set another output."
                ) from None
            yield


@dataclass(frozen=True)
class Log:
    """A JSON Lines file whose entries each have a `step`. Resuming drops the entries after the checkpoint."""

    path: Path

    def read(self) -> list[dict[str, Any]]:
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []  # a kill may cut the last short
        return [json.loads(line) for line in lines if line.startswith(b"{") and line.endswith(b"}")]

    def append(self, entry: dict[str, Any]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def rewind(self, step: int, source: "Log | None" = None) -> None:
        """Keep only the entries up to `step`: this log's own, or for a branched run, those of `source`."""
        entries = [entry for entry in (source or self).read() if entry["step"] <= step]
        write_text(self.path, "".join(json.dumps(entry) + "\n" for entry in entries))

    def sync(self) -> None:
        with writing(self.path), self.path.open("a") as file:
            os.fsync(file.fileno())
