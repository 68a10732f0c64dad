"""A run folder's own record of its checkpoints, which holds even when their store cannot be seen."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from kinoloom.core.errors import InputError
from kinoloom.core.files import check_format, write_text

FORMAT = 1
_FILE = "saves.json"


@dataclass(frozen=True)
class Saves:
    """The content of a run's `saves.json`."""

    step: int
    """That of its newest checkpoint, or 0."""
    folders: list[str]
    """Where the run folder was when it last saved, and where it has trained since."""
    writers: list[str]
    """A random id for each time that training began. A checkpoint's manifest names its `writer`."""
    spared: list[int]
    """Steps that are never pruned: those that a store outside the folder held when the folder was moved or copied."""

    @classmethod
    def read(cls, folder: Path) -> "Saves | None":
        path = folder / _FILE
        try:
            stored = json.loads(path.read_bytes())
            check_format(path, stored["format"], FORMAT)
            return cls(int(stored["step"]), list(stored["folders"]), list(stored["writers"]), stored["spared"])
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged; restore it, or delete it if the run has never been copied.") from None

    def write(self, folder: Path) -> None:
        write_text(folder / _FILE, json.dumps({"format": FORMAT, **asdict(self)}, indent=1))
