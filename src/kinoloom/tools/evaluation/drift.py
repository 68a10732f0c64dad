"""Drift: how far a LoRA moves the model's prediction on prompts that lack its trigger."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.index.captions import without_trigger
from kinoloom.data.specs import Example
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.prompts import triggers_of
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.engine.sampling.videos import Generation, encode_ahead
from kinoloom.tools.evaluation.examples import fixed_examples
from kinoloom.tools.evaluation.settings import EvalSettings


def drift_examples(corpus: Corpus, settings: EvalSettings, class_word: str) -> list[Example]:
    """The first of the held-out windows, with `class_word` or nothing in place of the trigger. None without one."""
    triggers = triggers_of([source.settings for source in corpus.sources])
    if not triggers or not settings.drift_windows:
        return []

    def untriggered(example: Example) -> Example:
        captions = tuple(
            reduce(lambda text, trigger: without_trigger(text, trigger, class_word), triggers, caption)
            for caption in example.spec.captions
        )
        return replace(example, spec=replace(example.spec, captions=captions))

    windows = min(settings.drift_windows, settings.window_count)
    return list(map(untriggered, fixed_examples(corpus, corpus.held_out(), windows, settings.seed)[:windows]))


def encode_prompts(examples: Sequence[Example], cache: Cache, world: World) -> None:
    """Encode the examples' prompts before the network loads, as filling the cache does not."""
    generations = [Generation(example.spec, 0, Path()) for example in examples]
    encode_ahead(cache.encoders, generations, SamplingSettings(guidance=1), world, cache.result)
