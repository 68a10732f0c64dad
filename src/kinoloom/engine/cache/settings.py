"""The `[cache]` table."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from kinoloom.core.settings import FolderOrBucket, Settings, is_url
from kinoloom.core.settings.marks import ChangesStep, KeepsStep
from kinoloom.core.workers import cores
from kinoloom.engine.cache.bucket import BucketStore
from kinoloom.engine.cache.store import Store
from kinoloom.io.storage import local_folder

Mode = Literal["auto", "ahead", "lazy", "off"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


class CacheSettings(Settings):
    """Where indexes and encoded clips are kept. Only the precisions, `latents` and `imported` change a step."""

    path: FolderOrBucket = Field(".kinoloom", validate_default=True)
    """The folder, or an object-store URL. Any number of recipes and runs may share one."""
    disk_gb: KeepsStep[PositiveFloat] = 100.0
    """Where `path` is a URL, the most gigabytes of its entries that each node keeps on its own disk."""
    mode: KeepsStep[Mode] = "auto"
    """Fill the cache `ahead` of training, as training goes (`lazy`), or not at all (`off`). `auto` goes by size."""
    dtype: ChangesStep[Dtype] = "auto"
    """What encoders compute in. By default it is chosen when a run begins: bfloat16 on a GPU, and float32 on a CPU."""
    vae_dtype: ChangesStep[Dtype] = "auto"
    """What the VAE computes in. By default `dtype` if that is set, and else on a GPU what the model's owner uses."""
    latents: ChangesStep[Literal["sample", "mean"]] = "sample"
    """A target's latents: a new `sample` of the VAE's posterior at each draw, or its `mean`. One cache serves both."""
    imported: ChangesStep[bool] = False
    """Use the entries that `kinoloom cache import` has read, though nothing proves what encoded them."""
    stream_encoders: KeepsStep[bool | None] = None
    """Stream the prompt encoders' layers from their files. By default, where they would crowd the GPU."""
    workers: KeepsStep[NonNegativeInt | None] = None
    """Processes on each rank that decode clips and read the cache. By default half the cores, up to 8."""

    @property
    def folder(self) -> Path:
        """The folder for what each node keeps for itself, such as indexes and hashes."""
        return local_folder(self.path) if is_url(self.path) else Path(self.path)

    def place(self, *names: str) -> str:
        """The path or URL of something in the cache that all its users share."""
        return "/".join((self.path, *names)) if is_url(self.path) else str(Path(self.path, *names))

    def store(self) -> Store:
        if is_url(self.path):
            return BucketStore(self.folder / "cache", self.place("cache"), self.disk_gb)
        return Store.under(self.path)

    @property
    def worker_count(self) -> int:
        return min(max(cores() // 2, 1), 8) if self.workers is None else self.workers
