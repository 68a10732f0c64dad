"""Sampling unseen cases, and scoring the videos from their pixels."""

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
from kinoloom.io.media import read_audio, read_video
from kinoloom.tools.demo.shapes import DIRECTIONS, ObservedMotion
from kinoloom.tools.demo.sound import RATE, Event, ObservedEvent, write_event
from kinoloom.tools.demo.tasks import TASK_TESTS, Case, views_agree

Cell = dict[str, Any]
"""One of the `cells` of `results.json`."""


@dataclass(frozen=True)
class DemoEvaluation:
    """Generates and scores the videos of one checkpoint."""

    sampler: Sampler
    world: World
    shape: Shape
    cases: list[Case]
    folder: Path
    step: int

    def of_every_task(self) -> Iterator[Cell]:
        yield from self.of_task("t2v")
        for task in list(TASK_TESTS)[1:]:
            yield from self.of_task(task)
            yield from self.of_task(task, shuffled=True)
        yield from self._of_views()

    def of_task(self, task: str, *, shuffled: bool = False) -> Iterator[Cell]:
        """A cell for each case. When `shuffled`, each gets the next one's inputs, as a baseline that should fail."""
        test = TASK_TESTS[task]
        pairs = zip(self.cases, self.cases[1:] + self.cases[:1] if shuffled else self.cases, strict=True)
        videos = self._generate(f"{task}-shuffled" if shuffled else task, [test.request(*pair) for pair in pairs])
        for video, case in zip(videos, self.cases, strict=True):
            yield self._cell(video, task, shuffled, test.passes(ObservedMotion.of(read_video(video.path)), case.motion))

    def of_sound(self, *, given: bool) -> Iterator[Cell]:
        """Cells for the picture, pitch and timing of unseen prompts, and if `given`, for each stream from the other."""
        events = Event.draw(len(self.cases), unseen=True)
        prompts = [SampleRequest(prompt=event.motion.caption) for event in events]
        for video, event in zip(self._generate("sound", prompts), events, strict=True):
            seen = _observed(video.path)
            passes = {
                "colour": seen.motion.colour == event.motion.colour,
                "direction": seen.motion.direction == event.motion.direction,
                "pitch": seen.in_tune,
                "timing": seen.in_time,
            }
            for test, passed in passes.items():
                yield self._cell(video, test, False, passed)
        if not given:
            return
        files = [case.stem.with_name(f"{case.stem.name}-sound.mp4") for case in self.cases]
        for file, event in zip(files, events, strict=True):
            write_event(file, event, event)
        for task, key in {"v2a": "sound_for", "a2v": "audio"}.items():
            requests = [prompt.replace(**{key: str(file)}) for prompt, file in zip(prompts, files, strict=True)]
            for video in self._generate(task, requests):
                seen = _observed(video.path)
                yield self._cell(video, task, False, seen.in_tune and seen.in_time)

    def _of_views(self) -> Iterator[Cell]:
        """Cells for whether a sample's two views agree, and as a baseline, views from two samples of one prompt."""
        requests = [SampleRequest(prompt=f"it moves {way}") for way in islice(cycle(DIRECTIONS), len(self.cases))]
        videos = self._generate("views", requests, view_ids=(0, 1))
        observed = [list(map(ObservedMotion.of, np.split(read_video(video.path), 2, axis=2))) for video in videos]
        for shuffled, apart in ((False, 0), (True, len(DIRECTIONS))):
            for index, video in enumerate(videos):
                other = observed[(index + apart) % len(observed)]
                yield self._cell(video, "views", shuffled, views_agree(observed[index][0], other[1]))

    def _generate(self, name: str, requests: list[SampleRequest], view_ids: tuple[int, ...] = (0,)) -> list[Generation]:
        shape = self.shape.but(view_ids=view_ids)
        videos = [
            Generation(
                spec_of(request, shape, self.sampler.family), seed, self.folder / f"{name}-{self.step}-{seed:02d}.mp4"
            )
            for seed, request in enumerate(requests)
        ]
        write_videos(self.sampler, videos, self.world)
        return videos

    def _cell(self, video: Generation, test: str, shuffled: bool, passed: bool) -> Cell:
        return {
            "name": video.path.stem,
            "file": video.path.name,
            "item": f"{test}-{video.seed:02d}",
            "prompt": video.spec.captions[0],
            "task": video.spec.task,
            "inputs": write_inputs(video.spec, self.folder, video.path.stem),
            "settings": {"test": test, "step": self.step, "conditions": "shuffled" if shuffled else "its own"},
            "scores": {"follows": float(passed)},
        }


def _observed(path: Path) -> ObservedEvent:
    return ObservedEvent.of(read_video(path), read_audio(path, rate=RATE, channels=1))
