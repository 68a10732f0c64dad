"""Running a family's encoders, and putting their results together. Training and sampling share this."""

import gc
from collections.abc import Callable

import torch

from kinoloom.data.decode import decode
from kinoloom.data.scene import Pixels, Scene
from kinoloom.families.base import Encoder, Family, Job, Tensors
from kinoloom.families.batch import Condition, Context


class Encoders:
    """A family's encoders, each loaded when first needed."""

    def __init__(self, family: Family, device: torch.device, dtype: torch.dtype) -> None:
        self.family, self.device, self.dtype = family, device, dtype
        self.loaded: dict[str, Encoder] = {}

    def __getitem__(self, name: str) -> Encoder:
        if name not in self.loaded:
            self.loaded[name] = self.family.encoder(name).load(self.device, self.dtype)
        return self.loaded[name]

    @torch.no_grad()
    def encode(self, job: Job, pixels: list[Pixels] | None = None) -> Tensors:
        """The job's result, on the CPU. Items are encoded one at a time, so none depends on its neighbours."""
        result = self[job.encoder](job, decode(job.cuts) if pixels is None else pixels)
        return {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in result.items()}

    def release(self) -> None:
        if self.loaded:
            self.loaded.clear()
            gc.collect()
            torch.cuda.empty_cache()


def assemble(family: Family, scene: Scene, result: Callable[[Job], Tensors]) -> Context:
    """A scene's context, given a way to get the result of each of its jobs."""
    states = tuple(
        {name: state for job in family.prompt_jobs(scene, view) for name, state in result(job).items()}
        for view in range(len(scene.captions))
    )
    conditions = tuple(
        Condition(given.kind, given.name, torch.stack([result(job)["mean"] for job in jobs]), given.at, given.weight)
        for given, jobs in family.condition_jobs(scene)
    )
    return Context(scene.task, states, conditions, scene.view_ids, float(scene.fps))
