"""The part of a recipe that a forecast reads. The recipe itself belongs to the floor above."""

from typing import Any, Protocol, Self

from kinoloom.data.settings import DataSettings
from kinoloom.engine.cache.settings import CacheSettings
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.sampling.settings import SamplingSettings, ValidationSettings
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.base import ModelSettings


class JobSettings(Protocol):
    """The tables that decide a job's memory."""

    @property
    def model(self) -> ModelSettings: ...
    @property
    def data(self) -> tuple[DataSettings, ...]: ...
    @property
    def train(self) -> TrainSettings: ...
    @property
    def lora(self) -> LoraSettings | None: ...
    @property
    def parallel(self) -> ParallelSettings: ...
    @property
    def cache(self) -> CacheSettings: ...
    @property
    def sampling(self) -> SamplingSettings: ...
    @property
    def validation(self) -> ValidationSettings: ...
    def replace(self, **changes: Any) -> Self: ...
