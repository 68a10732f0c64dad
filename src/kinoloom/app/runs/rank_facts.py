"""What the ranks of a command compare before they work together."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom.app.recipe import Recipe
from kinoloom.app.runs.changes import flatten
from kinoloom.core.files import digest_file
from kinoloom.core.settings import is_url
from kinoloom.core.settings.marks import Mark
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.engine.parallel.agreement import Facts
from kinoloom.io.storage import redact

_LARGEST_HASHED = 1 << 26
_CLIPS_COMPARED = 64


def recipe_facts(recipe: Recipe, *, sources: bool = True) -> Facts:
    """Every key, and what the `sources` hold. A node may keep weights, caches and credentials where it likes."""
    values: dict[str, Any] = recipe.to_dict() | {"model": recipe.model.marked(Mark.STEP, Mark.NEUTRAL)}
    values["cache"] = recipe.cache.replace(workers=None).marked(Mark.STEP, Mark.NEUTRAL)
    del values["data"]
    for place, table in enumerate(recipe.data if sources else ()):
        located = {"source": redact(table.source), "shards": list(map(redact, table.shards))}
        values[f"data[{place}]"] = table.marked(Mark.STEP, Mark.NEUTRAL) | located
        values[f"the content of data[{place}].source"] = _content(table.source, hashed=True)
    return flatten(values)


def corpus_facts(corpus: Corpus) -> Facts:
    """Each source's clips, and the sizes of a few of their files here. Any other is checked when it is read."""
    facts: dict[str, Any] = {}
    for place, source in enumerate(corpus.sources):
        facts[f"the clips of data[{place}]"] = source.index.fingerprint(source.used)
        rows = np.flatnonzero(source.used)
        for row in rows[:: len(rows) // _CLIPS_COMPARED + 1].tolist():
            facts |= {each.location: _content(each.location) for each in source.index[row].streams}
    return facts


def _content(location: str, *, hashed: bool = False) -> str:
    """What this node has at a location. All reach the same object by a URL."""
    if is_url(location):
        return "a URL"
    if not os.path.isfile(location):  # noqa: PTH113 (it never raises)
        return "a folder" if os.path.isdir(location) else "missing"  # noqa: PTH112 (likewise)
    size = Path(location).stat().st_size
    readable = hashed and size <= _LARGEST_HASHED and os.access(location, os.R_OK)
    return f"{size:,} bytes" + (f" with the hash {digest_file(location)[:8]}" if readable else "")
