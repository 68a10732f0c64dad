"""The results that `curate` has already computed, kept in its output folder so that none is computed twice."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.core.files import atomic, patiently


@dataclass(frozen=True)
class Store:
    """One JSON file for each result. Writes are atomic, so jobs need no lock and a kill loses nothing."""

    folder: Path

    def path(self, kind: str, key: str, suffix: str = ".json") -> Path:
        return self.folder / kind / key[:2] / f"{key}{suffix}"

    def get(self, kind: str, key: str) -> Any:
        """A stored result, or None if it is missing or damaged."""
        try:
            return json.loads(patiently(self.path(kind, key).read_bytes))
        except (FileNotFoundError, ValueError):
            return None

    def put(self, kind: str, key: str, result: Any) -> None:
        with atomic(self.path(kind, key), durable=False) as partial:
            partial.write_text(json.dumps(result), encoding="utf-8")
