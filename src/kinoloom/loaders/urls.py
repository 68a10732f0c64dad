"""A sample's `__url__`."""

import posixpath
from dataclasses import dataclass

from kinoloom.data.formats.registry import format_of
from kinoloom.data.formats.shards import ShardsFormat
from kinoloom.data.formats.shards.listing import list_shards
from kinoloom.data.settings import DataSettings


@dataclass(frozen=True)
class Urls:
    """Names a wdinfo set's shards as Cosmos does: by the set's root and the shard's entry, with no key between them."""

    roots: dict[str, str]
    """The root of the set that each folder of tars belongs to."""

    @classmethod
    def of(cls, settings: DataSettings) -> "Urls":
        roots: dict[str, str] = {}
        shards = list_shards(settings)[0] if isinstance(format_of(settings), ShardsFormat) else []
        for shard in shards:
            if shard.listed_as:
                root, entry = shard.listed_as
                roots |= {tar.removesuffix(f"/{entry}"): root for tar in shard.tars.values()}
        return cls(roots)

    def __call__(self, location: str) -> str:
        """The `__url__` of a sample that is stored at `location`. Outside a wdinfo set it is that location."""
        folder = location
        while folder := folder.rpartition("/")[0]:
            if folder in self.roots:
                return posixpath.join(self.roots[folder], location[len(folder) + 1 :])
        return location
