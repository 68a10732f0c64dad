"""Sampling unseen cases, and judging the video files that come out."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.requests import spec_of
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SampleRequest
from kinoloom.engine.sampling.shape import Shape
from kinoloom.engine.sampling.videos import Generation, write_inputs, write_videos
from kinoloom.io.media import read_video
from kinoloom.tools.demo.shapes import DIRECTIONS, Sighting
from kinoloom.tools.demo.trials import TRIALS, Case, views_agree

Verdict = dict[str, Any]


@dataclass(frozen=True)
class Exam:
    sampler: Sampler
    world: World
    shape: Shape
    cases: list[Case]
    folder: Path
    step: int

    def of_every_task(self) -> Iterator[Verdict]:
        yield from self.of_task("t2v")
        for task in list(TRIALS)[1:]:
            yield from self.of_task(task)
            yield from self.of_task(task, shuffled=True)
        yield from self._of_views()

    def of_task(self, task: str, *, shuffled: bool = False) -> Iterator[Verdict]:
        """When `shuffled`, each case is given the next one's inputs, and is still judged against its own."""
        trial = TRIALS[task]
        pairs = zip(self.cases, self.cases[1:] + self.cases[:1] if shuffled else self.cases, strict=True)
        orders = self._generate(f"{task}-shuffled" if shuffled else task, [trial.request(*pair) for pair in pairs])
        for order, case in zip(orders, self.cases, strict=True):
            yield self._cell(order, task, shuffled, trial.passes(Sighting.of(read_video(order.path)), case.motion))

    def _of_views(self) -> Iterator[Verdict]:
        """Do a sample's two views agree? And, for chance, views from two samples of the same prompt?"""
        requests = [SampleRequest(prompt=f"it moves {way}") for way in islice(cycle(DIRECTIONS), len(self.cases))]
        orders = self._generate("views", requests, view_ids=(0, 1))
        seen = [list(map(Sighting.of, np.split(read_video(order.path), 2, axis=2))) for order in orders]
        for shuffled, apart in ((False, 0), (True, len(DIRECTIONS))):
            for place, order in enumerate(orders):
                other = seen[(place + apart) % len(seen)]
                yield self._cell(order, "views", shuffled, views_agree(seen[place][0], other[1]))

    def _generate(self, name: str, requests: list[SampleRequest], view_ids: tuple[int, ...] = (0,)) -> list[Generation]:
        shape = self.shape.but(view_ids=view_ids)
        orders = [
            Generation(
                spec_of(request, shape, self.sampler.family), seed, self.folder / f"{name}-{self.step}-{seed:02d}.mp4"
            )
            for seed, request in enumerate(requests)
        ]
        write_videos(self.sampler, orders, self.world)
        return orders

    def _cell(self, order: Generation, test: str, shuffled: bool, passed: bool) -> Verdict:
        return {
            "name": order.path.stem,
            "file": order.path.name,
            "item": f"{test}-{order.seed:02d}",
            "prompt": order.spec.captions[0],
            "task": order.spec.task,
            "inputs": write_inputs(order.spec, self.folder, order.path.stem),
            "settings": {"test": test, "step": self.step, "conditions": "shuffled" if shuffled else "its own"},
            "scores": {"follows": float(passed)},
        }
