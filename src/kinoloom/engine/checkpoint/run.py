"""A run's folder: where its files are, its record, its lock and its logs."""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.files import check_format, patiently, write_text, writing
from kinoloom.core.settings import is_url
from kinoloom.core.workers import Ranks
from kinoloom.engine.checkpoint.moves import relocated
from kinoloom.engine.checkpoint.saves import Saves
from kinoloom.engine.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore, Owner
from kinoloom.io.console import warn
from kinoloom.io.documents import read_toml
from kinoloom.io.storage import redact

FORMAT = 1

_LOCK_SECONDS = 1
"""How long to wait for the lock, which may outlast a killed process by a moment."""


@dataclass(frozen=True)
class Run:
    """The `output` folder of a recipe. Making one reads and writes nothing."""

    folder: Path

    @classmethod
    def holding(cls, path: str | Path | None) -> "Run | None":
        """The run that a path names, as its folder or as one of its checkpoints. None if it names neither."""
        if path is None or not os.path.isdir(path):  # noqa: PTH112 (Path raises for a name that is too long)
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
    def loras(self) -> Path:
        """The files that `lora.export` writes."""
        return self.folder / "loras"

    def export_name(self, step: int) -> str:
        """How the files exported from a step begin, where several steps share a folder."""
        return f"{self.folder.resolve().name}-{step}"

    def exported_steps(self) -> list[int]:
        """The steps that `lora.export` has written, oldest first."""
        pattern = re.compile(rf"{re.escape(self.folder.resolve().name)}-([1-9]\d*)(-.*)?")
        found = (pattern.fullmatch(file.stem) for file in self.loras.glob("*.safetensors"))
        return sorted({int(match[1]) for match in found if match})

    def lora_files(self, step: int) -> list[Path]:
        """What `lora.export` has written of a step: one file, or one for each expert."""
        name = glob.escape(self.export_name(step))
        return sorted(file for end in ("", "-*") for file in self.loras.glob(f"{name}{end}.safetensors"))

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
        # Either system may have written the record, and a Windows path splits at both kinds of slash.
        gone = parent and path and not Path(path).exists() and PureWindowsPath(parent["path"]).name == Path(path).name
        return parent if gone else None

    @property
    def saves(self) -> Saves | None:
        """Where the run has trained, and how far it has saved. The first release kept no such record."""
        return Saves.read(self.folder) if self.record else None

    @property
    def homes(self) -> list[str]:
        """Where the folder was when it last saved, and where it has trained since."""
        if saves := self.saves:
            return saves.folders
        output = self._saved_recipe().get("output")
        return [output] if isinstance(output, str) else []

    @property
    def has_moved(self) -> bool:
        """Whether the folder has been moved or copied since it last trained."""
        return any(Path(home).resolve() != self.folder.resolve() for home in self.homes[-1:])

    def relocated(self, location: str) -> str:
        """Where a location that the run stored is now, as its folder may have been moved or copied."""
        return relocated(location, self.homes, self.folder)

    @property
    def model(self) -> dict[str, Any]:
        """The `[model]` table of its base, with the files where they are now."""
        return self.relocated_table(self.record["model"])

    def relocated_table(self, table: dict[str, Any]) -> dict[str, Any]:
        """A table whose texts are locations or names, with each location `relocated`."""
        return {key: self.relocated(value) if isinstance(value, str) else value for key, value in table.items()}

    def encloses(self, location: str) -> bool:
        """Whether a location lies in this folder, links followed, so that a copy of the folder has its own."""
        return not is_url(location) and Path(location).resolve().is_relative_to(self.folder.resolve())

    @property
    def checkpoints(self) -> CheckpointStore:
        """The run's checkpoints, where it last kept them."""
        location = self.record.get("checkpoints")
        return self.checkpoints_in(location and self.relocated(location))

    def checkpoints_in(self, location: str | None) -> CheckpointStore:
        """The run's checkpoints under a value of `train.checkpoints`."""
        location, run = location or str(self.folder / "checkpoints"), self.record.get("id")
        if self.encloses(location):
            return CheckpointStore(location, Owner(run))
        saves, last_step = self.saves, None
        if self.has_moved:
            last_step = max(saves.step if saves else 0, self.metrics.last_step())
        return CheckpointStore(location, Owner(run, frozenset(saves.writers) if saves else None, last_step))

    def has_saved(self) -> bool:
        """Whether the run has ever had a checkpoint, even if none can be found now."""
        if not self.record:
            return False
        if saves := self.saves:
            return bool(saves.step or self.checkpoints.steps())
        train = self._saved_recipe().get("train", {})
        due = [train[key] for key in ("save_every", "steps") if key in train]
        return bool(self.checkpoints.steps()) or self.report.exists() or self.metrics.last_step() >= min(due, default=1)

    def newest_in(self, checkpoints: CheckpointStore, ranks: Ranks) -> Checkpoint | None:
        """The run's newest intact checkpoint, or None if it has never saved. It is an error if all have gone."""
        found, saves, where = checkpoints.newest(ranks), self.saves, redact(checkpoints.location)
        if found and saves and found.step < saves.step:
            warn(
                f"{self.folder} has saved step {saves.step}, but its newest intact checkpoint is of step {found.step}."
            )
        if found or not ranks.on_rank0(self.has_saved):
            return found
        if self.checkpoints != checkpoints:
            raise InputError(
                f"{self.folder} keeps its checkpoints in {redact(self.checkpoints.location)}, and {where} has none; "
                "set train.checkpoints as before, or copy them there first."
            )
        raise InputError(
            f"{self.folder} has saved checkpoints, but {where} holds none of them. Mount its disk, put them back, or "
            "set train.checkpoints to where they are now. To train from the start, delete the run folder or set "
            "another output."
        )

    def _saved_recipe(self) -> dict[str, Any]:
        return read_toml(self.recipe) if self.recipe.is_file() else {}

    def checkpoint(self, step: int | None, ranks: Ranks) -> Checkpoint:
        """The checkpoint of a step, or else the newest intact one. Its checksums are verified."""
        found = self.newest_in(self.checkpoints, ranks) if step is None else self.checkpoints.at(step)
        if found is None:
            raise InputError(f"The run {self.folder} has no checkpoint yet; train it further.")
        if step is not None and (faults := found.faults(ranks)):
            raise InputError(f"The checkpoint of step {step} in {self.folder} is damaged ({faults[0]}); use another.")
        return found

    def is_locked(self) -> bool:
        """Whether a process is training the run."""
        try:
            with self.lock():
                return False
        except InputError:
            return True

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other processes out. The lock ends with this process, however it ends."""
        from filelock import FileLock, Timeout  # slow to import

        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock").acquire(timeout=_LOCK_SECONDS)
        except Timeout:
            raise InputError(
                f"Another process is training {self.folder}; let it finish, stop it, or set another output."
            ) from None
        with held:
            yield


@dataclass(frozen=True)
class Log:
    """A JSON Lines file whose entries each have a `step`. Resuming drops the entries after the checkpoint."""

    path: Path

    def read(self) -> list[dict[str, Any]]:
        """The entries. A line that a kill or a full disk cut short is left out."""
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        return [entry for line in lines if (entry := _entry(line))]

    def last_step(self) -> int:
        return max((entry["step"] for entry in self.read()), default=0)

    def append(self, entry: dict[str, Any]) -> None:
        with writing(self.path), patiently(lambda: self.path.open("a+b")) as file:
            file.seek(max(file.tell() - 1, 0))
            torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * torn + json.dumps(entry).encode() + b"\n")

    def rewind(self, step: int, source: "Log | None" = None) -> None:
        """Keep only the entries up to `step`: this log's own, or for a branched run, those of `source`."""
        entries = [entry for entry in (source or self).read() if entry["step"] <= step]
        write_text(self.path, "".join(json.dumps(entry) + "\n" for entry in entries))

    def sync(self) -> None:
        with writing(self.path), patiently(lambda: self.path.open("ab")) as file:
            os.fsync(file.fileno())


def _entry(line: bytes) -> dict[str, Any] | None:
    """A log line's entry, if it is whole. The first release wrote the next entry straight after a torn one."""
    for text in (line, line[line.rfind(b'{"step": ') :]):
        with suppress(ValueError):
            if isinstance(entry := json.loads(text), dict) and "step" in entry:
                return entry
    return None
