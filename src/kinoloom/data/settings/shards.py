"""The keys of a `[[data]]` table for shards and object stores."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from kinoloom.core.settings import Location, Settings
from kinoloom.core.settings.marks import ChangesStep, KeepsStep, OnlyLocation
from kinoloom.io.storage import Access

Name = Annotated[str, Field(min_length=1)]
KeyNames = Annotated[tuple[Name, ...], Field(min_length=1)] | dict[Name, Name]


class ShardSettings(Settings):
    shards: OnlyLocation[tuple[Name, ...]] = ()
    """Tars or `wdinfo.json` files to read, in order: names or patterns below the `source` folder, or full locations."""
    catalogue_entry: ChangesStep[Name | None] = None
    """The data set to read, where `source` is a catalogue of wdinfo sets."""
    resolution_filter: ChangesStep[Literal["all", "gt720p", "gt1080p"]] = "all"
    """Leave out the wdinfo sets whose paths give a resolution below 720 or 1080."""
    shard_keys: ChangesStep[KeyNames | None] = None
    """The tars to read in a wdinfo set: a list, or other names for the usual ones, such as `{ video = "h264" }`."""
    shard_base: Location | None = None
    """The bucket or folder that a wdinfo's `root` is below. By default it is found from the wdinfo's own location."""

    credentials: Location | None = None
    """Cosmos's credential file for S3, or a service account's for GCS. By default the store's usual chain applies."""
    endpoint: OnlyLocation[Annotated[str, Field(pattern=r"^https?://[^@?]+$")] | None] = None
    """The URL of an S3-compatible or GCS-compatible store."""
    anonymous: KeepsStep[bool] = False
    """Read a public bucket without credentials."""
    timeout_seconds: KeepsStep[PositiveFloat] = Access.timeout_seconds
    """How long a store may stay silent before a read is tried again."""
    retries: KeepsStep[NonNegativeInt] = Access.retries
    """How often a read is tried again before the store counts as down."""
    disk_cache: Location | None = None
    """A local folder that keeps what is read from a store."""
    disk_cache_gb: KeepsStep[PositiveFloat] = 50.0
    """The most that `disk_cache` holds, in gigabytes."""

    @property
    def access(self) -> Access:
        return Access(
            credentials=self.credentials,
            endpoint=self.endpoint,
            anonymous=self.anonymous,
            timeout_seconds=self.timeout_seconds,
            retries=self.retries,
            disk_cache=self.disk_cache,
            disk_cache_gb=self.disk_cache_gb,
        )
