"""The training loss on fixed windows, noise and noise levels."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from kinoloom.core import rng
from kinoloom.core.errors import KinoloomError, UnusableError
from kinoloom.core.files import digest
from kinoloom.data.plan.draws import Draw
from kinoloom.data.specs import Example
from kinoloom.engine.cache.cache import Cache, Sample, collate, micro_batches
from kinoloom.engine.cache.fetch import fetch
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.objectives.base import Objective
from kinoloom.families.network import Network
from kinoloom.io.console import say, warn
from kinoloom.tools.evaluation.examples import identity
from kinoloom.tools.evaluation.settings import EvalSettings

Losses = dict[int, list[dict[str, float]]]
"""By example and noise level, each of the objective's named losses."""


def trained_sigmas(sigmas: Sequence[float], experts: Sequence[tuple[float, float]]) -> list[float]:
    """The noise levels to measure at, all within the ranges of the `experts` that learn.

    If any lies outside, it would measure a frozen expert, so all are taken as fractions of the range that is trained.
    With the range 0.875 to 1, (0.1, 0.9) gives [0.8875, 0.9875].
    """
    bottom, top = min(low for low, _ in experts), max(high for _, high in experts)
    levels = sorted(set(sigmas))
    if not all(bottom <= sigma < top for sigma in levels):
        levels = [round(bottom + (top - bottom) * sigma, 6) for sigma in levels]
        say(f"Only noise levels from {bottom:g} to {top:g} are trained, so eval.sigmas are spread over that range")
    for low, high in experts:
        if not any(low <= sigma < high for sigma in levels):
            warn(f"The held-out loss misses the expert for noise levels {low:g} to {high:g}; add one to eval.sigmas.")
    return levels


class FixedLoss:
    """The loss on fixed examples. It encodes them once, each rank its share, and can then measure any network."""

    def __init__(
        self, examples: Sequence[Example], objective: Objective, settings: EvalSettings, cache: Cache, world: World
    ) -> None:
        """If encoding fails on one rank, all raise `KinoloomError`. A damaged clip is only reported and left out."""
        self.objective, self.world, self.sigmas = (
            objective,
            world,
            trained_sigmas(settings.sigmas, cache.family.experts),
        )
        indices = range(len(examples))[world.data_rank :: world.data_size] if world.sequence.rank == 0 else ()
        samples, damage, fault, idle = {}, [], "", not cache.encoders.loaded
        for index in indices:
            draw = Draw(examples[index], 0.0, rng.key(settings.seed, "eval", index))
            try:
                samples[index] = cache.sample(draw, fetch(draw, cache.keys, cache.store))
            except UnusableError as error:
                damage.append(f"The loss leaves out {draw.example.clip}: {error}")
            except KinoloomError as error:
                fault = str(error)
                break
        if idle:
            cache.encoders.release()
        faults, damages, kept = zip(*world.gather((fault, damage, list(samples))), strict=True)
        for message in sorted({message for each in damages for message in each}):
            warn(message)
        if any(faults) or not any(kept):
            raise KinoloomError(max(faults) or "No clip to measure the loss on can be read; put the files back.")

        self.examples = {index: examples[index] for index in sorted(index for each in kept for index in each)}
        self.samples: dict[int, Sample] = world.gather_in_sequence(samples)[0]
        self.fingerprint = digest(settings.seed, self.sigmas, [*map(identity, self.examples.values())])[:12]
        """A digest of the examples, seed and noise levels. Losses are comparable only where it is the same."""
        own = list(self.samples.values())[:1]
        self._filler = (own if all(world.gather(bool(own))) else max(world.gather(own), key=len))[0]

    @torch.no_grad()
    def measure(self, network: Network, dtype: torch.dtype, micro_batch: int) -> Losses:
        """Each example's losses at each noise level, on every rank."""
        index_of = {id(sample): index for index, sample in self.samples.items()}
        groups = list(micro_batches(list(self.samples.values()), micro_batch))
        # FSDP needs every rank in every forward pass, and at one sigma so that all run the same expert.
        passes = max(self.world.gather(len(groups)))
        own: Losses = {index: [] for index in self.samples}
        for number in range(passes):
            group = groups[number] if number < len(groups) else []
            batch = collate(group or [self._filler]).to(self.world.device)
            for sigma in self.sigmas:
                named = self.objective(network, batch.at_sigma(sigma), dtype)
                for sample, row in zip(group, torch.stack([*named.values()], dim=1).tolist(), strict=False):
                    own[index_of[id(sample)]].append(dict(zip(named, row, strict=True)))
        return dict(sorted({index: row for each in self.world.gather(own) for index, row in each.items()}.items()))

    def by_clip(self, losses: Losses) -> dict[str, float]:
        """Each clip's mean loss over its windows and noise levels."""
        found: dict[str, list[float]] = {}
        for index, row in _totals(losses).items():
            found.setdefault(self.examples[index].clip, []).extend(row)
        return {clip: fmean(values) for clip, values in found.items()}

    def summary(self, named: Losses) -> dict[str, Any]:
        """The mean loss overall, by task, by noise level and by name, as an entry of `held_out.jsonl`."""
        losses, parts = _totals(named), defaultdict[str, list[float]](list)
        for name, loss in (item for row in named.values() for each in row for item in each.items()):
            if loss:  # a stream that is given or absent has none
                parts[name].append(loss)
        tasks: dict[str, list[float]] = {}
        for index, row in losses.items():
            tasks.setdefault(self.examples[index].spec.task, []).extend(row)
        columns = zip(*losses.values(), strict=True)
        return {
            "loss": fmean(map(fmean, losses.values())),
            "windows": len(losses),
            "tasks": {task: fmean(values) for task, values in tasks.items()},
            "sigmas": {f"{sigma:g}": fmean(column) for sigma, column in zip(self.sigmas, columns, strict=True)},
            "fingerprint": self.fingerprint,
        } | ({"losses": {name: fmean(each) for name, each in parts.items()}} if len(parts) > 1 else {})


def _totals(losses: Losses) -> dict[int, list[float]]:
    return {index: [sum(each.values()) for each in row] for index, row in losses.items()}
