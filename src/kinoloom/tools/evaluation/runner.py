"""Generating and scoring the videos of a sweep, with the work shared among ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from kinoloom.core.errors import UnusableError
from kinoloom.core.geometry import Geometry
from kinoloom.data.specs import ConditionInput, Example
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.engine.sampling.videos import Generation, encode_ahead, write_inputs, write_videos
from kinoloom.io.console import count, progress, say
from kinoloom.tools.evaluation.loss import FixedLoss
from kinoloom.tools.evaluation.results import interval
from kinoloom.tools.evaluation.scoring import Agreement, score_video
from kinoloom.tools.evaluation.sweep import SweepCell


class SweepRunner:
    """One evaluation's videos, in `folder`. Those that exist already are kept.

    Every rank makes one and calls its methods in the same order.
    """

    def __init__(self, folder: Path, cells: Sequence[SweepCell], world: World) -> None:
        """Write each item's inputs. That reads them all through, so a damaged one is found before any model loads."""
        self.folder, self.world = folder, world
        examples = {cell.inputs: cell.example for cell in cells}
        written = world.collect([self._write_inputs(examples[stem], stem) for stem in world.share(list(examples))])
        found = dict(zip(examples, written, strict=True))
        self.inputs = {stem: files for stem, files in found.items() if not isinstance(files, str)}
        self.cells = [cell for cell in cells if cell.inputs in self.inputs]
        self.left_out = {cell.item: fault for cell in cells if isinstance(fault := found[cell.inputs], str)}
        self.missing = world.on_rank0(lambda: {cell.file for cell in self.cells if not (folder / cell.file).exists()})
        if done := len(self.cells) - len(self.missing):
            say(f"{done:,} of {count(len(self.cells), 'video')} already made")

    def encode_ahead(self, weights: Mapping[str, Any], encoders: Encoders, settings: SamplingSettings) -> None:
        """Encode the prompts that `run` will need, while no network is loaded."""
        for guidance, generations in self._pending(weights):
            encode_ahead(encoders, generations, settings.replace(guidance=guidance), self.world)

    def run(
        self, weights: Mapping[str, Any], load: Callable[[], Sampler], loss: FixedLoss | None, micro_batch: int
    ) -> dict[str, Any] | None:
        """Generate the missing videos of one set of `weights`, a step and a LoRA strength, and return its loss.

        `load` is called only if there is something to do.
        """
        pending = self._pending(weights)
        if not pending and not loss:
            return None
        sampler = load()
        for guidance, generations in pending:
            guided = replace(sampler, settings=sampler.settings.replace(guidance=guidance))
            write_videos(guided, generations, self.world)
        if not loss:
            return None
        losses = loss.measure(sampler.network, sampler.dtype, micro_batch)
        by_clip = loss.by_clip(losses)
        summary, spread = loss.summary(losses), interval(list(by_clip.values()))
        # A clip's windows are not independent, so the interval's width comes from the clips.
        bounds = {end: spread[end] and spread[end] - spread["mean"] + summary["loss"] for end in ("low", "high")}
        return {**weights, **summary, **bounds, "clips": len(by_clip)}

    def score(self, geometry: Geometry, agreement: Agreement | None) -> list[dict[str, Any]]:
        """Score every video. Returns the `cells` of `results.json`."""
        self.world.gather(None)  # another rank may still be writing a long video
        own, scores = self.world.share(self.cells), []
        with progress("Scoring", len(own)) as advance:
            for cell in own:
                scores.append(score_video(self.folder / cell.file, cell.example, geometry, agreement))
                advance()
        return [
            self._describe(cell) | {"scores": each}
            for cell, each in zip(self.cells, self.world.collect(scores), strict=True)
        ]

    def _pending(self, weights: Mapping[str, Any]) -> list[tuple[Any, list[Generation]]]:
        """The missing videos whose settings include `weights`, by guidance."""
        cells = (cell for cell in self.cells if cell.file in self.missing and weights.items() <= cell.settings.items())
        groups = groupby(cells, key=lambda cell: cell.settings["guidance"])
        return [(guidance, list(map(self._generation, group))) for guidance, group in groups]

    def _write_inputs(self, example: Example, stem: str) -> list[dict[str, str]] | str:
        target = [ConditionInput("aligned", "target", example.targets)] if example.targets else []
        try:
            return write_inputs(
                replace(example.spec, conditions=(*example.spec.conditions, *target)), self.folder, stem
            )
        except UnusableError as error:
            return str(error)

    def _generation(self, cell: SweepCell) -> Generation:
        path = self.folder / cell.file
        seed, sigma_max = cell.settings["seed"] + cell.request.seed_or(cell.number), cell.settings["sigma_max"]
        return Generation(
            cell.example.spec,
            seed,
            path,
            sigma_max=sigma_max,
            start=cell.start,
            chunks=cell.chunks,
            sampling=cell.request.sampling,
        )

    def _describe(self, cell: SweepCell) -> dict[str, Any]:
        spec = cell.example.spec
        return {
            "name": cell.name,
            "file": cell.file,
            "item": cell.item,
            "prompt": max(spec.captions, key=len),
            "task": spec.task,
            "inputs": self.inputs[cell.inputs],
            "settings": cell.settings,
        }
