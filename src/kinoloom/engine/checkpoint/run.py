"""A run's folder: where its files are, its record and its lock."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.files import check_format, write_text
from kinoloom.core.settings import is_url
from kinoloom.core.workers import Ranks
from kinoloom.engine.checkpoint.log import Log
from kinoloom.engine.checkpoint.moves import relocated, resolved
from kinoloom.engine.checkpoint.saves import Saves
from kinoloom.engine.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore, Owner
from kinoloom.io import storage
from kinoloom.io.console import warn
from kinoloom.io.documents import read_toml
from kinoloom.io.storage import redact

FORMAT = 1

_LOCK_SECONDS = 1
"""How long to wait for the lock, which may outlast a killed process by a moment."""

# The files of a run on a store, by who needs a copy of them.
_RECORDS = ("*.json", "*.toml", "*.jsonl", "!status.json", "!metrics.jsonl")
_DATA = ("data/*", "history/*")
_INHERITED = ("inherited/*",)
_LOG = ("metrics.jsonl",)
_SHOWN = ("samples/*", "eval/*")
# These are in the order of their upload. A kill at any point leaves a run that can begin again or go on.
_WRITTEN_AT_THE_START = (*_INHERITED, "run.json", "history/*.arrow", "history/*", *_RECORDS, *_DATA)
_WRITTEN_BY_TRAINING = (
    *(each for each in _WRITTEN_AT_THE_START if each != "!metrics.jsonl"),
    *("samples/*", "loras/*", "tensorboard/*", "report.html"),
)


@dataclass(frozen=True)
class Run:
    """The `output` folder of a recipe, or this node's copy of one that is on a store. Making one touches nothing.

    All but the checkpoints of a run on a store are read and written in the copy, and pass through `fetch` and
    `publish`. For a folder on disk, those do nothing.
    """

    folder: Path

    @classmethod
    def at(cls, location: str | Path, *, records_only: bool = False) -> "Run":
        """The run at a path or a URL, whether or not it has begun. A store's records and indexes are fetched."""
        run = cls(storage.Mirror.at(str(location)).folder if is_url(str(location)) else Path(location))
        if run.mirror:
            run._refresh(_RECORDS)
            if run.record and not records_only:
                run._refresh(_DATA)
        return run

    @classmethod
    def holding(cls, path: str | Path | None) -> "Run | None":
        """The run that a path names, as its folder or as one of its checkpoints. None if it names neither."""
        if path is not None and is_url(str(path)):
            url = re.sub(r"/checkpoints/step-\d{8,}$", "", str(path).rstrip("/"))
            return cls.at(url) if _is_run(url) else None
        if path is None or not os.path.isdir(path):  # noqa: PTH112 (Path raises for a name that is too long)
            return None
        folder = Path(path).absolute()
        inside = (folder / MANIFEST).exists() and folder.parent.name == "checkpoints"
        run = cls.at(folder.parent.parent if inside else folder)
        return run if run.record else None

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        run = cls.holding(path)
        if run is None:
            raise InputError(f"{path} is not a run folder; give the `output` of a recipe that has been trained.")
        return run

    @cached_property
    def mirror(self) -> storage.Mirror | None:
        return storage.Mirror.holding(self.folder)

    @property
    def location(self) -> str:
        """The run's URL, or its folder."""
        return self.mirror.url if self.mirror else str(self.folder)

    def fetch(self, *patterns: str) -> None:
        """Get files that any node may add to, such as `samples/*`."""
        if self.mirror:
            self.mirror.pull(patterns, keep_own=True)

    def fetch_log(self) -> None:
        self._refresh(_LOG)

    def fetch_to_report(self) -> None:
        self.fetch_log()
        self.fetch(*_SHOWN)

    def fetch_to_train(self) -> None:
        """Get all that the job goes on from, and drop what a killed one left unpublished. Call this under the lock."""
        if self.mirror:
            self.mirror.pull(_RECORDS)
            self.mirror.pull((*_LOG, *_INHERITED, *(_DATA if self.record else ()), "samples/*"))

    def publish(self, *patterns: str) -> None:
        """Upload what has changed among some files, or by default among all that training writes."""
        if self.mirror:
            self.mirror.push(patterns or _WRITTEN_BY_TRAINING)

    def share(self, ranks: Ranks) -> None:
        """Let every node see what rank 0, which holds the lock, has written or deleted while starting."""
        if mirror := self.mirror:
            ranks.on_rank0(lambda: mirror.push(_WRITTEN_AT_THE_START, removals=True))
            self._refresh((*_RECORDS, *_DATA))

    def exchange(self, ranks: Ranks, folder: Path) -> None:
        """Let every node see what any has written below one of the run's folders."""
        if self.mirror:
            pattern = f"{glob.escape(folder.relative_to(self.folder).as_posix())}/*"
            ranks.gather(None)  # every rank of this node has finished writing
            self.publish(pattern)
            ranks.gather(None)
            self.fetch(pattern)

    def _refresh(self, patterns: Sequence[str]) -> None:
        """Get files that only training writes. Where that is going on, the copy is ahead of the store already."""
        if self.mirror and not self._is_trained_here():
            self.mirror.pull(patterns)

    def _is_trained_here(self) -> bool:
        from filelock import FileLock

        with FileLock(self.folder.with_name(".probe")):  # or one rank would take another's probe for a job
            return self.is_locked(seconds=0)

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
        names = storage.names_in(f"{self.location}/loras")
        found = (
            pattern.fullmatch(name.removesuffix(".safetensors")) for name in names if name.endswith(".safetensors")
        )
        return sorted({int(match[1]) for match in found if match})

    def lora_files(self, step: int) -> list[Path]:
        """What `lora.export` has written of a step: one file, or one for each expert."""
        name = glob.escape(self.export_name(step))
        patterns = [f"loras/{name}{end}.safetensors" for end in ("", "-*")]
        self.fetch(*patterns)
        return sorted(file for pattern in patterns for file in self.folder.glob(pattern))

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def inherited(self) -> Path:
        """Weights taken from earlier runs, kept here so that those may be deleted. A store's are fetched now."""
        self._refresh(_INHERITED)
        return self.folder / "inherited"

    @property
    def metrics(self) -> Log:
        return Log(self.folder / "metrics.jsonl")

    @property
    def held_out(self) -> Log:
        return Log(self.folder / "held_out.jsonl")

    @property
    def damage(self) -> Log:
        """The draws that were replaced because their clips turned out damaged."""
        return Log(self.folder / "damage.jsonl")

    def index(self, source: int) -> Path:
        """A source's index as it was when training last began."""
        return self.folder / "data" / f"{source}.arrow"

    def indexes(self) -> list[Path]:
        return list(takewhile(Path.exists, map(self.index, count())))

    @property
    def stages(self) -> Path:
        """The record of its stages. The indexes of earlier ones lie beside it."""
        return self.folder / "history" / "stages.json"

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
        named = parent and path and PureWindowsPath(parent["path"]).name == Path(path).name
        return parent if named and path and not (Run.holding(path) if is_url(path) else Path(path).exists()) else None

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
        return any(resolved(home) != resolved(self.location) for home in self.homes[-1:])

    def relocated(self, location: str) -> str:
        """Where a location that the run stored is now, as its folder may have been moved or copied."""
        for home in reversed(self.homes):
            if (self.mirror or is_url(home)) and f"{location}/".startswith(f"{home}/"):
                return self.location + location.removeprefix(home)
        return relocated(location, [home for home in self.homes if not is_url(home)], self.folder)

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
        location, run = location or self._own_checkpoints, self.record.get("id")
        if self.encloses(location) or (self.mirror and location == self._own_checkpoints):
            return CheckpointStore(location, Owner(run))
        saves, last_step = self.saves, None
        if self.has_moved:
            last_step = max(saves.step if saves else 0, self.metrics.last_step())
        return CheckpointStore(location, Owner(run, frozenset(saves.writers) if saves else None, last_step))

    @property
    def _own_checkpoints(self) -> str:
        return f"{self.mirror.url}/checkpoints" if self.mirror else str(self.folder / "checkpoints")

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
            newest = f"its newest intact checkpoint is of step {found.step}"
            warn(f"{self.location} has saved step {saves.step}, but {newest}.")
        if found or not ranks.on_rank0(self.has_saved):
            return found
        if self.checkpoints != checkpoints:
            raise InputError(
                f"{self.location} keeps its checkpoints in {redact(self.checkpoints.location)}, and {where} has none; "
                "set train.checkpoints as before, or copy them there first."
            )
        raise InputError(
            f"{self.location} has saved checkpoints, but {where} holds none of them. Mount its disk, put them back, or "
            "set train.checkpoints to where they are now. To train from the start, delete the run folder or set "
            "another output."
        )

    def _saved_recipe(self) -> dict[str, Any]:
        return read_toml(self.recipe) if self.recipe.is_file() else {}

    def checkpoint(self, step: int | None, ranks: Ranks) -> Checkpoint:
        """The checkpoint of a step, or else the newest intact one. Its checksums are verified."""
        found = self.newest_in(self.checkpoints, ranks) if step is None else self.checkpoints.at(step)
        if found is None:
            raise InputError(f"The run {self.location} has no checkpoint yet; train it further.")
        if step is not None and (faults := found.faults(ranks)):
            raise InputError(f"The checkpoint of step {step} in {self.location} is damaged ({faults[0]}); use another.")
        return found

    def is_locked(self, seconds: float = _LOCK_SECONDS) -> bool:
        """Whether a process is training the run. For a run on a store, that is a process on this node."""
        try:
            with self.lock(seconds):
                return False
        except InputError:
            return True

    @contextmanager
    def lock(self, seconds: float = _LOCK_SECONDS) -> Iterator[None]:
        """Keep other processes out. The lock ends with this process, however it ends."""
        from filelock import FileLock, Timeout  # slow to import

        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock").acquire(timeout=seconds)
        except Timeout:
            raise InputError(
                f"Another process is training {self.location}; let it finish, stop it, or set another output."
            ) from None
        with held:
            yield


def _is_run(url: str) -> bool:
    """Whether a URL on a store holds a run's record. An HTTP server lists nothing, and so cannot serve a run."""
    if url.lower().startswith("http"):
        return False
    try:
        storage.version(f"{url}/run.json")
    except storage.MissingError:
        return False
    return True
