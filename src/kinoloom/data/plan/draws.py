"""All that is random in a step, as a function of the seed, the step and the slot."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from kinoloom.core import rng
from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.core.settings import Probability, Settings
from kinoloom.core.settings.marks import ChangesStep, Mark
from kinoloom.core.tasks import Kind
from kinoloom.data.choices import Choices, every_outcome
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.captions import without_trigger
from kinoloom.data.plan.epochs import Epochs
from kinoloom.data.plan.examples import draw_example
from kinoloom.data.plan.order import Plan, PoolKey, Progress
from kinoloom.data.plan.sigmas import SigmaSettings, expert_name
from kinoloom.data.settings import DataSettings
from kinoloom.data.specs import ConditionInput, Example, VideoSpec
from kinoloom.data.windows.numbering import Window

MOST_ATTEMPTS = 64


class Exclusion(Settings):
    clip: Annotated[str, Mark.LOCATION_OR_NAME]
    """The clip's id, as `scan` and `metrics.jsonl` give it."""
    from_step: ChangesStep[PositiveInt] = 1
    """The first step without it."""
    source: ChangesStep[NonNegativeInt | None] = None
    """The `[[data]]` table that it is in, counted from 0. By default a clip of that id is left out of every table."""

    def covers(self, table: int) -> bool:
        return self.source in (None, table)


class DrawSettings(SigmaSettings):
    """The keys of `[train]` that decide what a step sees."""

    batch: ChangesStep[PositiveInt] = 1
    """Samples in a step, over all ranks."""
    caption_dropout: ChangesStep[Probability] = 0.1
    """How often the caption is left out, which guidance needs. A source may set its own."""
    condition_dropout: ChangesStep[dict[Kind, Probability]] = Field(default_factory=dict)
    """How often each kind of condition (`frames`, `reference`, `aligned`) is left out."""
    clean_frames: ChangesStep[Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)]] = (1.0,)
    """The weights of opening a `control` sample with 0, 1, 2… clean latent frames, which teaches it to continue."""
    all_clean: ChangesStep[bool] = False
    """Let `clean_frames` cover the whole of a short clip, which then has no loss. Otherwise one frame is left."""
    output_preservation: ChangesStep[NonNegativeFloat] = 0.0
    """The weight of a loss that holds a LoRA's prediction without the trigger to the base model's. Try 1."""
    preservation_class: ChangesStep[str] = ""
    """What takes the trigger's place in that prediction's prompt, such as "a woman". By default nothing does."""
    exclude: ChangesStep[tuple[Exclusion, ...]] = ()
    """Clips to replace from a given step on, as `{ clip = "a.mp4", from_step = 501 }`. No other draw changes."""

    def dropout(self, source: DataSettings) -> dict[str, float]:
        """How often a source's caption and each kind of its conditions are left out, if they ever are."""
        caption = self.caption_dropout if source.caption_dropout is None else source.caption_dropout
        return {part: rate for part, rate in [("caption", caption), *self.condition_dropout.items()] if rate > 0}

    def untriggered(self, spec: VideoSpec, dropped: Sequence[str], source: DataSettings) -> VideoSpec | None:
        """The spec on which output preservation compares with the base model, if it does. It keeps its caption."""
        if not (self.output_preservation and source.trigger):
            return None
        captions = tuple(without_trigger(each, source.trigger, self.preservation_class) for each in spec.captions)
        return replace(_without(spec, dropped, source), captions=captions)

    @property
    def opens_controls(self) -> bool:
        """Whether a `control` sample may begin with clean frames."""
        return any(self.clean_frames[1:])

    def opened(self, example: Example, geometry: Geometry, choices: Choices) -> VideoSpec:
        """An example's video spec with a drawn number of clean frames. A still gets none."""
        spec = example.spec
        if spec.task != "control" or not self.opens_controls:
            return spec
        drawn = choices.pick("clean frames", range(len(self.clean_frames)), self.clean_frames)
        most = geometry.latent_frames(spec.frames) - (0 if self.all_clean and spec.frames > 1 else 1)
        if not (count := min(drawn, most)):
            return spec
        slices = tuple(target.pick(*range(1 + (count - 1) * geometry.temporal)) for target in example.targets)
        return replace(spec, conditions=(*spec.conditions, ConditionInput("frames", "opening", slices)))

    def variants(self, example: Example, source: Source) -> Iterator[VideoSpec]:
        """Every video spec that clean frames, dropout and preservation make of an example. The first is whole."""
        for spec in every_outcome(partial(self.opened, example, source.geometry)):
            present = {"caption", *(condition.kind for condition in spec.conditions)}
            for choice in product(*([(), (part,)] for part in self.dropout(source.settings) if part in present)):
                dropped = [part for chosen in choice for part in chosen]
                yield _without(spec, dropped, source.settings)
                if untriggered := self.untriggered(spec, dropped, source.settings):
                    yield untriggered


@dataclass(frozen=True)
class Draw:
    """One slot of a step: an example and its noise level."""

    example: Example
    sigma: float
    key: int
    """The seed of the latent sample and of the noise."""
    attempt: int = 0
    """The number of the substitute, or 0 for the window that was planned."""
    loss_weight: float = 1.0
    untriggered: VideoSpec | None = None
    """The example's spec without its trigger, under output preservation."""
    audio_sigma: float | None = None
    """The noise level of its sound, if that has one of its own."""


@dataclass(frozen=True)
class Opening:
    """What a stage takes over from those before it."""

    epochs: Epochs
    progress: Mapping[PoolKey, Progress]


class Draws:
    """Every draw of a run, or of the stage of one that has this `opening`.

    `experts` are the ranges of sigma that its networks serve, and a step keeps to one.
    """

    def __init__(
        self,
        corpus: Corpus,
        settings: DrawSettings,
        seed: int,
        experts: Sequence[tuple[float, float]] = ((0, 1),),
        opening: Opening | None = None,
    ) -> None:
        self.corpus, self.settings, self.seed, self.experts = corpus, settings, seed, experts
        self.sources = corpus.sources
        self._tables = [table for table, parts in enumerate(corpus.parts) for _ in parts]
        self._opening, self.first_step = opening, opening.epochs.first_step if opening else 1
        self.plan = Plan(corpus.pools(), settings.batch, seed, self.first_step, opening.progress if opening else None)
        self._step = lru_cache(1)(self.plan.at)

    def __reduce__(self) -> tuple[object, ...]:
        return Draws, (self.corpus, self.settings, self.seed, self.experts, self._opening)

    def over(self, corpus: Corpus) -> "Draws":
        """The same draws from the same clips, which `corpus` finds elsewhere."""
        return Draws(corpus, self.settings, self.seed, self.experts, self._opening)

    @property
    def epochs(self) -> Epochs:
        return self._opening.epochs if self._opening else Epochs(self.corpus.window_count, self.settings.batch)

    @property
    def epoch_steps(self) -> int:
        return self.corpus.epoch_steps(self.settings.batch)

    @property
    def preserves(self) -> bool:
        """Whether any step has a second pass, for output preservation."""
        return bool(self.settings.output_preservation) and any(source.settings.trigger for source in self.sources)

    def expert_at(self, sigma: float) -> str:
        """The name of the expert that a drawn noise level trains, or "" in a model that has none."""
        return expert_name(next(expert for expert in self.experts if self.settings.serves(expert, sigma)))

    def at(self, step: int, slot: int, attempt: int = 0) -> Draw:
        """The draw in one slot of a step. Each later `attempt` gives another substitute. Excluded clips are skipped."""
        settings, chance = self.settings, partial(rng.generator, self.seed, step, slot)
        pool, windows = self._step(step)
        table, source = self._tables[pool.source], self.sources[pool.source]
        geometry, dropout = source.geometry, settings.dropout(source.settings)
        excluded = {each.clip for each in settings.exclude if step >= each.from_step and each.covers(table)}
        for number in range(attempt, MOST_ATTEMPTS):
            window = self.plan.substitute(step, slot, number) if number else windows[slot]
            example = draw_example(source, window, pool.task, chance, augment=True)
            if example.clip not in excluded:
                dropped = [part for part, rate in dropout.items() if chance("drop", part).random() < rate]
                tokens = geometry.tokens(window.size, example.spec.frames) * len(example.targets)
                expert = self._expert(step, geometry, windows[0])
                size, quantile = geometry.latent_size(window.size), self._quantile(step, slot)
                sigma = settings.draw_sigma(chance("sigma"), size, expert, quantile, tokens)
                spec = settings.opened(example, geometry, Choices(chance))
                example = replace(example, spec=_without(spec, dropped, source.settings))
                key, untriggered = rng.key(self.seed, step, slot), settings.untriggered(spec, dropped, source.settings)
                audio_sigma = self._audio_sigma(step, slot, example, geometry)
                return Draw(example, sigma, key, number, source.settings.loss_weight, untriggered, audio_sigma)
        raise InputError(
            f"Step {step} finds no clip in {source.settings.source} that is neither excluded "
            "nor damaged; shorten train.exclude, or put the files back."
        )

    def exclusion_notes(self) -> Iterator[str]:
        """A warning for each exclusion that names no clip, or one in each of several `[[data]]` tables."""
        names = {each.clip for each in self.settings.exclude}
        if not names:
            return
        holding = defaultdict[str, set[int]](set)
        for table, source in zip(self._tables, self.sources, strict=True):
            for name in names.intersection(source.index.column("id")[source.listed]):
                holding[name].add(table)
        for each in self.settings.exclude:
            tables = sorted(filter(each.covers, holding[each.clip]))
            if not tables:
                clips = "no clip" if each.source is None else f"no clip of data[{each.source}]"
                yield f"train.exclude names {each.clip}, but {clips} has that id; `kinoloom scan --json` lists them."
            elif len(tables) > 1:
                where = " and ".join(f"data[{table}]" for table in tables)
                yield f"train.exclude leaves {each.clip} out of {where}; to mean one, add `source` with its number."

    def _audio_sigma(self, step: int, slot: int, example: Example, geometry: Geometry) -> float | None:
        """The noise level of an example's sound, which is drawn apart from the picture's and from its own tokens."""
        if not (example.sound and geometry.audio):
            return None
        spec, generator = example.spec, rng.generator(self.seed, step, slot, "audio sigma")
        quantile, tokens = self._quantile(step, slot, "audio"), geometry.audio.tokens(spec.frames, spec.fps)
        return self.settings.draw_sigma(generator, geometry.latent_size(spec.size), quantile=quantile, tokens=tokens)

    def _expert(self, step: int, geometry: Geometry, window: Window) -> tuple[float, float]:
        """The sigma range of a step's expert. By default a drawn sigma picks it, which keeps sigma's distribution."""
        if len(self.experts) == 1:
            return self.experts[0]
        generator = rng.generator(self.seed, step, "expert")
        if self.settings.high_noise_share is not None:
            return max(self.experts) if generator.random() < self.settings.high_noise_share else min(self.experts)
        size, tokens = geometry.latent_size(window.size), geometry.tokens(window.size, window.frames)
        sigma = self.settings.draw_sigma(generator, size, tokens=tokens)
        return next(expert for expert in self.experts if self.settings.serves(expert, sigma))

    def _quantile(self, step: int, slot: int, *stream: str) -> float | None:
        """Where in its distribution a slot's sigma falls, if stratified. Each cycle of samples shuffles the buckets."""
        buckets = self.settings.timestep_buckets
        if buckets == 1:
            return None
        cycle, place = divmod((step - 1) * self.settings.batch + slot, buckets)
        bucket = rng.generator(self.seed, cycle, "timestep buckets", *stream).permutation(buckets)[place]
        return (int(bucket) + rng.generator(self.seed, step, slot, "quantile", *stream).random()) / buckets


def replaced_attempts(damage: Sequence[Mapping[str, Any]]) -> dict[tuple[int, int], int]:
    """For each step and slot that a run's damage log names, the attempt that took the damaged one's place."""
    return {(entry["step"], entry["slot"]): entry["attempt"] + 1 for entry in damage}


def _without(spec: VideoSpec, parts: Sequence[str], source: DataSettings) -> VideoSpec:
    left = source.trigger if source.dropout_keeps_trigger else ""
    captions = (left,) * len(spec.captions) if "caption" in parts else spec.captions
    return replace(
        spec,
        captions=captions,
        conditions=tuple(condition for condition in spec.conditions if condition.kind not in parts),
        dropped=tuple(dict.fromkeys(condition.kind for condition in spec.conditions if condition.kind in parts)),
    )
