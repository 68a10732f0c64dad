"""Videos of fixed prompts and seeds, written while a run trains."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.files import write_text
from kinoloom.data.specs import VideoSpec
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SampleRequest, SamplingSettings, ValidationSettings
from kinoloom.engine.sampling.videos import Generation, SamplingError, encode_ahead, write_inputs, write_videos
from kinoloom.engine.training.callbacks import ValidationVideos
from kinoloom.engine.training.trainer import Trainer
from kinoloom.io.console import warn

Preview = tuple[SampleRequest, VideoSpec]
"""What the recipe asks for, and the video that this comes to."""


@dataclass(frozen=True)
class Validation:
    """Writes `step-N/0000.mp4`… and beside them `samples.json`, which lists each file's prompt, task and inputs."""

    cache: Cache
    previews: Sequence[Preview]
    settings: ValidationSettings
    sampling: SamplingSettings
    folder: Path
    world: World

    def encode(self) -> None:
        """Encode the prompts into the cache, or read them from it. Call this before the network is loaded."""
        with self._nonfatal("before the first step"):
            settings = self.settings.over(self.sampling)
            encode_ahead(self.cache.encoders, self._generations(0), settings, self.world, self.cache.result)

    def __call__(self, trainer: Trainer, step: int, on_written: Callable[[ValidationVideos], None]) -> None:
        generations = self._generations(step)
        with self._nonfatal(f"at step {step}"):
            with trainer.evaluating(ema=self.settings.ema) as network:
                settings = self.settings.over(self.sampling)
                sampler = Sampler(self.cache.family, network, self.cache.encoders, settings, trainer.dtype)
                write_videos(sampler, generations, self.world)
            if self.world.rank == 0:
                write_text(listing(self.folder, step), json.dumps(list(map(_describe, generations)), indent=1))
            files, prompts = [str(each.path) for each in generations], [x.spec.captions[0] for x in generations]
            on_written({"step": step, "files": files, "prompts": prompts})

    def _generations(self, step: int) -> list[Generation]:
        folder = listing(self.folder, step).parent
        return [
            Generation(
                spec, request.seed_or(self.settings.seed + n), folder / f"{n:04d}.mp4", sampling=request.sampling
            )
            for n, (request, spec) in enumerate(self.previews)
        ]

    @contextmanager
    def _nonfatal(self, when: str) -> Iterator[None]:
        """Report a failure in the block without ending the run."""
        try:
            with naming_exhaustion("validation"):
                yield
        except Exception as error:
            if self.world.size > 1 and not isinstance(error, SamplingError | OSError):
                raise  # it struck in the middle of a collective, which the other ranks cannot leave
            warn(f"Validation failed {when}, and training goes on: {error}")
            self.cache.encoders.release()


def listing(folder: Path, step: int) -> Path:
    """The file that describes a step's videos. It is written last."""
    return folder / f"step-{step:08d}" / "samples.json"


def _describe(generation: Generation) -> dict[str, object]:
    spec = generation.spec
    inputs = write_inputs(spec, generation.path.parent, generation.path.stem)
    return {
        "file": generation.path.name,
        "prompt": spec.captions[0],
        "task": spec.task,
        "seed": generation.seed,
        "inputs": inputs,
    }
