"""Choosing a first recipe's values from its data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from kinoloom.app.recipe.draft import Draft
from kinoloom.core.geometry import Geometry
from kinoloom.core.rng import Ints
from kinoloom.core.tasks import TASKS
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.formats.registry import format_of, implied_keys
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.settings import DataSettings

_TRIAL_TOKENS = 640_000
"""The tokens that a small model trains on in about three minutes on two cores."""
_PROMPTS = 3


def fit_data(draft: Draft, geometry: Geometry, tasks: tuple[str, ...]) -> Corpus:
    """Fill in the draft's `[[data]]` table from its clips, and return the corpus that the table gives."""

    def scan() -> Corpus:
        recipe = draft.recipe()
        return Corpus.scan(recipe.data, geometry, Scanner(recipe.cache.folder / "index"))

    for key, value in implied_keys(draft.recipe().data[0].source).items():
        draft.set(f"data.{key}", value, "from the source's layout")
    corpus = scan()
    usable = [source.index.column("usable") for source in corpus.sources]
    if not any(each.any() for each in usable):
        corpus.pools()  # raises, with the reasons

    def column(name: str) -> Any:
        return np.concatenate(
            [each.index.column(name)[rows] for each, rows in zip(corpus.sources, usable, strict=True)]
        )

    if not format_of(draft.recipe().data[0]).sets_shapes:
        _fit_size(draft, geometry, np.stack([column("width"), column("height")], axis=1))
        if (videos := column("frames") > 1).any():
            rate = float(np.quantile((column("fps.n") / column("fps.d"))[videos], 0.5, method="higher"))
            if rate < geometry.fps:
                rate = round(rate, 3) if round(rate, 3) % 1 else round(rate)
                draft.set("data.fps", rate, f"the footage's own; the model's {geometry.fps} would repeat frames")
            first = corpus.sources[0]
            frames = Source(draft.recipe().data[0], first.index, geometry).checks.available()[usable[0]][videos]
            draft.set("data.frames", _lengths(frames, geometry), "window lengths; a long clip gives several windows")
    if not column("captioned").any():
        in_folder = format_of(draft.recipe().data[0]).name == "folder"
        remedy = "write each in a .txt file of its name" if in_folder else "`kinoloom curate` can write them"
        draft.set("data.default_caption", "a video", f"no clip has a caption: {remedy}")

    def refitted() -> Corpus:
        table: DataSettings = draft.recipe().data[0]
        own = {name: getattr(table, name) for name in table.model_fields_set - {"source"}}
        return Corpus([[Source(each.settings.replace(**own), each.index, geometry) for each in corpus.sources]])

    if (shares := _tasks(refitted(), tasks)) != {"t2v": 1}:
        draft.suggest("data.tasks", shares, "each task's share of the steps")
    corpus = refitted()
    corpus.pools()
    return corpus


def _fit_size(draft: Draft, geometry: Geometry, sizes: Ints) -> None:
    """Set `resolution` to the median clip's size, or to the model's if that is smaller."""
    areas = sizes.prod(axis=1)
    middle = sizes[np.argsort(areas, kind="stable")[(len(areas) - 1) // 2]].tolist()
    own = [max(side // geometry.multiple, 1) * geometry.multiple for side in middle]
    width, height = min(list(geometry.resolution), own, key=lambda size: size[0] * size[1])
    draft.set("data.resolution", [width, height], "a pixel area: each clip keeps its shape")
    if areas.min() < width * height:
        draft.set("data.upscale", False, "smaller clips keep their size")


def _lengths(frames: Ints, geometry: Geometry) -> list[int]:
    """Window lengths for clips of these frame counts: the median, up to the model's, and a shorter one for the rest.

    Every clip gives windows of both, so a length far below the other would swamp it, and is not added. For a model of
    81 frames, clips of [10, 45, 100, 100, 100] give [45, 81], and the clip of 10 is left out.
    """
    longest = geometry.round_frames(min(int(np.quantile(frames, 0.5, method="lower")), geometry.frames))
    within_reach = frames[frames >= min(max(longest // 3, 1 + geometry.temporal), longest)]
    shortest = geometry.round_frames(min(int(within_reach.min()), longest))
    return [shortest] if 4 * shortest >= 3 * longest else [shortest, longest]


def with_shorter_windows(draft: Draft, geometry: Geometry) -> Iterator[Draft]:
    """The draft, and then copies in which the longest window is halved, and halved again."""
    yield draft
    lengths = draft.values.get("data.frames", [1])
    for longest in (geometry.round_frames(max(lengths) // share + 1) for share in (2, 4)):
        if longest > 1:
            shorter = sorted({min(length, longest) for length in lengths})
            yield replace(draft, values=draft.values | {"data.frames": shorter})


def _tasks(corpus: Corpus, tasks: tuple[str, ...]) -> dict[str, float]:
    """Each task's share of the steps. A clip votes for the task that it can serve with most of its inputs."""
    votes: Counter[str] = Counter()
    tasks = tuple(task for task in tasks if not TASKS[task].given)  # no input of a clip's asks for these
    for source in corpus.sources:
        serves = Source(source.settings.replace(tasks=dict.fromkeys(tasks, 1.0)), source.index, source.geometry).serves
        left = np.ones(len(source.index), bool)
        for task in sorted(tasks, key=lambda task: -len(TASKS[task].conditions)):
            rows = left & serves[task]
            for condition in TASKS[task].conditions:
                rows &= source.index.count(source.index.streams(condition.role)[0]) > 0
            votes[task] += int(rows.sum())
            left &= ~rows
    shares = {task: max(round(n / votes.total(), 2), 0.01) for task, n in votes.items() if n}
    return shares if len(shares) > 1 else dict.fromkeys(shares or tasks[:1], 1)


def fit_adapter(draft: Draft, corpus: Corpus) -> None:
    """Set the steps, batch and rank for a LoRA: about 20 steps for each window, from 500 to 4,000."""
    windows = sum(len(pool.windows) for pool in corpus.pools())
    draft.set("train.steps", min(max(round(20 * windows, -2), 500), 4000), "raise it later to carry on")
    draft.set("train.batch", 1, "samples in a step, over all ranks")
    draft.set("lora.rank", 32, "remove this table to train all the weights")


def fit_trial(draft: Draft, corpus: Corpus) -> None:
    """Set the steps and batch for a trial: as many steps as a few minutes on a laptop allow."""
    geometry, batch = corpus.sources[0].geometry, 8
    tokens = max(geometry.tokens(*shape) for pool in corpus.pools() for shape in pool.windows.shapes)
    steps = min(max(_TRIAL_TOKENS // (batch * tokens) // 50 * 50, 50), 800)
    draft.set("train.steps", steps, "raise it later to carry on")
    draft.set("train.batch", batch, "samples in a step, over all ranks")


def prompts_from(corpus: Corpus) -> list[str]:
    """A few captions from across the data, if the model is to learn from prompts alone."""

    def captions() -> Iterator[str]:
        for source in (
            source for source in corpus.sources if "t2v" in source.serves and not source.settings.regularisation
        ):
            rows = np.flatnonzero(source.serves["t2v"])
            for row in (*rows[:: max(len(rows) // _PROMPTS, 1)], *rows[:100]):
                texts = [caption.text for caption in source.index[int(row)].captions if caption.text]
                yield " ".join(min(texts, key=len, default=source.settings.default_caption).split())

    return list(islice(dict.fromkeys(captions()), _PROMPTS))
