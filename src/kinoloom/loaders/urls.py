"""A sample's `__url__`."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass

from kinoloom.data.corpus.source import Source


@dataclass(frozen=True)
class Urls:
    """Names a wdinfo set's shards as Cosmos does: by the set's root and the shard's entry, with no key between them."""

    roots: dict[str, str]
    """The root of the set that each folder of tars belongs to."""

    @classmethod
    def of(cls, sources: Iterable[Source]) -> "Urls":
        return cls({folder: root for source in sources for folder, root in source.index.roots.items()})

    def __call__(self, location: str) -> str:
        """The `__url__` of a sample that is stored at `location`. Outside a wdinfo set it is that location."""
        folder = location
        while folder := folder.rpartition("/")[0]:
            if folder in self.roots:
                return posixpath.join(self.roots[folder], location[len(folder) + 1 :])
        return location
