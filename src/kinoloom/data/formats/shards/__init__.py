"""Tar shards, indexed once and then read by byte range."""

from kinoloom.core.geometry import Geometry
from kinoloom.data.formats.base import Format, Part
from kinoloom.data.formats.cosmos.members import MEMBER_KEYS
from kinoloom.data.formats.shards.index import CHOICE_KEYS, index_shards
from kinoloom.data.formats.shards.listing import is_shards
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.settings import DataSettings


class ShardsFormat(Format):
    """WebDataset tars, Cosmos's wdinfo sets and catalogues, and what `kinoloom pack` writes."""

    name = "shards"
    keys = ("shard_base", "shards", *CHOICE_KEYS, *MEMBER_KEYS)
    order = 30

    def recognises(self, settings: DataSettings) -> bool:
        return is_shards(settings)

    def index(self, settings: DataSettings, scanner: Scanner, geometry: Geometry) -> list[Part]:
        return [(settings, index_shards(settings, scanner))]
