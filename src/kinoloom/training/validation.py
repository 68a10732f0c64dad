"""Videos of fixed prompts and seeds, written while a run trains."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kinoloom.cache.encoding import Encoders
from kinoloom.console import say
from kinoloom.data.scene import Scene
from kinoloom.files import write_text
from kinoloom.sampling.sampler import Sampler
from kinoloom.sampling.settings import SamplingSettings, ValidationSettings
from kinoloom.sampling.videos import Order, SamplingError, write_inputs, write_videos
from kinoloom.training.trainer import Trainer


@dataclass(frozen=True)
class Validation:
    """Writes `step-N/0000.mp4`… and beside them `samples.json`, which lists each file's prompt, task and inputs."""

    trainer: Trainer
    encoders: Encoders
    scenes: Sequence[Scene]
    settings: ValidationSettings
    sampling: SamplingSettings
    folder: Path

    def __call__(self, step: int) -> None:
        trainer, folder = self.trainer, listing(self.folder, step).parent
        orders = [
            Order(scene, self.settings.seed + place, folder / f"{place:04d}.mp4")
            for place, scene in enumerate(self.scenes)
        ]
        try:
            with trainer.evaluating(ema=self.settings.ema) as network:
                settings = self.settings.over(self.sampling)
                sampler = Sampler(self.encoders.family, network, self.encoders, settings, trainer.dtype)
                write_videos(sampler, orders, trainer.world)
            if trainer.world.rank == 0:
                write_text(listing(self.folder, step), json.dumps(list(map(_describe, orders)), indent=1))
        except Exception as error:
            if trainer.world.size > 1 and not isinstance(error, SamplingError | OSError):
                raise  # it struck in the middle of a collective, which the other ranks cannot leave
            say(f"Validation failed at step {step}, and training goes on: {error}")
            self.encoders.release()


def listing(folder: Path, step: int) -> Path:
    """The file that describes a step's videos. It is written last."""
    return folder / f"step-{step:08d}" / "samples.json"


def _describe(order: Order) -> dict[str, object]:
    scene = order.scene
    inputs = write_inputs(scene, order.path.parent, order.path.stem)
    return {
        "file": order.path.name,
        "prompt": scene.captions[0],
        "task": scene.task,
        "seed": order.seed,
        "inputs": inputs,
    }
