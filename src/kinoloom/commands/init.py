"""`kinoloom init`"""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import tomli_w
from cyclopts import Parameter

from kinoloom.commands.common import base_model, is_recipe
from kinoloom.console import say
from kinoloom.data import datasets
from kinoloom.data.accounts import summary
from kinoloom.data.corpus import Corpus
from kinoloom.data.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.data.source import Source
from kinoloom.data.sources.formats import is_musubi
from kinoloom.errors import InputError
from kinoloom.families import family_names, family_type, open_family
from kinoloom.families.base import Family
from kinoloom.families.common.hub import HubError, is_hub_id
from kinoloom.files import write_text
from kinoloom.geometry import Geometry
from kinoloom.moving.omniweaving_flags import Translation, translate
from kinoloom.recipe import Recipe, parse_recipe
from kinoloom.rng import Ints
from kinoloom.settings import is_url, locate
from kinoloom.tasks import TASKS

_TRIAL_TOKENS = 640_000
"""What a small model gets through in about three minutes on two cores."""
_PROMPTS = 3


def init(
    source: str | Path,
    *flags: str,
    model: str | None = None,
    path: str | Path | None = None,
    out: str | Path = "recipe.toml",
    force: bool = False,
    moving_from: Annotated[Literal["omniweaving"] | None, Parameter(name="--from")] = None,
    ranks: int | None = None,
) -> Path:
    """Write a short recipe that fits the data. Returns its path.

    Args:
        source: A folder of clips, a manifest, a musubi-tuner config, tar shards, or a torch Dataset as module:object.
        flags: After --, the flags of the program that --from names.
        model: The family of the model to train. By default nano, or that of the program.
        path: Its weights: a folder, a Hub id, an earlier run or a transformer's file. By default its usual Hub id.
        out: The recipe to write.
        force: Replace the recipe if it exists.
        moving_from: The program whose command line to translate.
        ranks: How many processes that program ran on, which its batch size depends on.
    """
    out, model = Path(out), model or moving_from or "nano"
    if (flags or ranks is not None) and not moving_from:
        stray = flags[0] if flags else "--ranks"
        raise InputError(f"{stray} is for translating another program's flags; add --from omniweaving, or drop it.")
    if model not in family_names():
        raise InputError(f"--model {model} is not a family; use one of {', '.join(family_names())}.")
    if out.suffix.lower() != ".toml" or out.is_dir() or locate(str(out)) == locate(str(source)):
        raise InputError(f"--out {out} cannot be the recipe; name a new .toml file.")
    if out.exists() and not force:
        raise InputError(f"{out} exists; name another file with --out, or replace it with --force.")
    if is_recipe(source):
        raise InputError(f"{source} is neither a musubi-tuner config nor any other source of clips; name the data.")

    draft = _Draft(Path(locate(str(out))).parent)
    moved = translate(flags, ranks) if moving_from else Translation()
    usual = family_type(model).usual_weights
    draft.set("model.family", model)
    if weights := path or moved.values.get("model.path") or usual:
        location = weights if is_hub_id(str(weights)) else draft.relative(weights)
        if usual and Path(weights).is_file():
            draft.set("model.transformer", location, "other parts are downloaded, unless their keys name files too")
        else:
            draft.set("model.path", location, "a folder, a Hub id or an earlier run")
    draft.set("data.source", draft.relative(source))

    corpus = _fit_data(draft, *_abilities(draft.recipe(), ask=bool(path) and not moving_from))
    if moving_from:
        _take(draft, moved, corpus)
    else:
        (_fit_adapter if usual else _fit_trial)(draft, corpus)
    if prompts := _prompts(corpus):
        draft.suggest("validation.prompts", prompts, "videos written as it trains")

    draft.recipe()
    write_text(out, draft.text())
    for each in corpus.sources:
        say(summary(each))
    for note in moved.notes:
        say(note)
    quoted, launch = shlex.quote(str(out)), f"torchrun --nproc-per-node {moved.ranks} -m " * (moved.ranks > 1)
    say(f"Next:\n  kinoloom scan {quoted} --report scan.html   # see what will be trained")
    say(f"  {launch}kinoloom train {quoted}")
    return out


@dataclass
class _Draft:
    """A recipe's values by dotted key, each with its remark."""

    folder: Path
    values: dict[str, Any] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)

    def set(self, key: str, value: Any, remark: str = "") -> None:
        self.values[key], self.remarks[key] = value, remark

    def suggest(self, key: str, value: Any, remark: str = "") -> None:
        if key not in self.values:
            self.set(key, value, remark)

    def relative(self, location: str | Path) -> str:
        """So that a recipe can move with its data. One far from it keeps the whole path."""
        whole = locate(str(location))
        if is_url(whole) or Path(whole).parts[:2] != self.folder.parts[:2]:
            return whole
        return Path(os.path.relpath(whole, self.folder)).as_posix()

    def recipe(self) -> Recipe:
        tables: dict[str, Any] = {"output": "runs"}
        for key, value in self.values.items():
            table, _, name = key.rpartition(".")
            (tables.setdefault(table, {}) if table else tables)[name] = value
        return parse_recipe(tables | {"data": [tables["data"]]}, self.folder, "The recipe to be written")

    def text(self) -> str:
        blocks = []
        for table in ("", *Recipe.model_fields):
            keys = [key for key in self.values if key.rpartition(".")[0] == table]
            lines = [
                f"{key.rpartition('.')[2]} = {_toml(self.values[key])}  # {self.remarks[key]}".removesuffix("  # ")
                for key in keys
            ]
            if lines:
                blocks.append("\n".join([{"": "", "data": "[[data]]"}.get(table, f"[{table}]"), *lines]).strip())
        return "\n\n".join(blocks) + "\n"


def _toml(value: Any) -> str:
    """A value on one line, as a person would write it. Only a long list takes a line for each item."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {_toml(each)}" for name, each in value.items()) + " }"
    if isinstance(value, list):
        items = list(map(_toml, value))
        return f"[{', '.join(items)}]" if len("".join(items)) < 70 else "[\n    " + ",\n    ".join(items) + ",\n]"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").strip()


def _abilities(recipe: Recipe, *, ask: bool) -> tuple[Geometry, tuple[str, ...]]:
    """A model's geometry and tasks: those that its configs give if they are asked, or else the family's usual ones."""
    model = base_model(recipe)
    family: Family | type[Family] = family_type(model.family)
    try:
        family = open_family(model) if ask else family
    except HubError as error:  # a recipe may be written on one machine for another
        say(f"{error}\nThe recipe assumes the usual {model.family} model, so check its tasks, size and frame rate.")
    return family.geometry, family.tasks


def _fit_data(draft: _Draft, geometry: Geometry, tasks: tuple[str, ...]) -> Corpus:
    """Fill in the `[[data]]` table, and return what it then gives."""

    def scan() -> Corpus:
        recipe = draft.recipe()
        return Corpus.scan(recipe.data, geometry, Scanner(Path(recipe.cache.path, "index")))

    corpus = scan()
    usable = [source.index.column("usable") for source in corpus.sources]
    if not any(each.any() for each in usable):
        corpus.pools()  # it says why

    def column(name: str) -> Any:
        return np.concatenate(
            [each.index.column(name)[rows] for each, rows in zip(corpus.sources, usable, strict=True)]
        )

    location = draft.recipe().data[0].source
    if not is_musubi(location) and not datasets.recognises(location):  # those bring their own sizes and lengths
        _fit_size(draft, geometry, np.stack([column("width"), column("height")], axis=1))
        if (moving := column("frames") > 1).any():
            rate = float(np.quantile((column("fps.n") / column("fps.d"))[moving], 0.5, method="higher"))
            if rate < geometry.fps:
                rate = round(rate, 3) if round(rate, 3) % 1 else round(rate)
                draft.set("data.fps", rate, f"the footage's own; the model's {geometry.fps} would repeat frames")
            first = corpus.sources[0]
            frames = Source(draft.recipe().data[0], first.index, geometry).checks.available()[usable[0]][moving]
            draft.set("data.frames", _lengths(frames, geometry), "window lengths; a long clip gives several windows")
    if not column("captioned").any():
        draft.set("data.default_caption", "a video", "no clip has a caption: write each in a .txt file of its name")

    def refitted() -> Corpus:
        table: DataSettings = draft.recipe().data[0]
        own = {name: getattr(table, name) for name in table.model_fields_set - {"source"}}
        return Corpus([[Source(each.settings.replace(**own), each.index, geometry) for each in corpus.sources]])

    if (shares := _tasks(refitted(), tasks)) != {"t2v": 1}:
        draft.suggest("data.tasks", shares, "each task's share of the steps")
    corpus = refitted()
    corpus.pools()
    return corpus


def _fit_size(draft: _Draft, geometry: Geometry, sizes: Ints) -> None:
    areas = sizes.prod(axis=1)
    middle = sizes[np.argsort(areas, kind="stable")[(len(areas) - 1) // 2]].tolist()
    own = [max(side // geometry.multiple, 1) * geometry.multiple for side in middle]
    width, height = min(list(geometry.resolution), own, key=lambda size: size[0] * size[1])
    draft.set("data.resolution", [width, height], "a pixel area: each clip keeps its shape")
    if areas.min() < width * height:
        draft.set("data.upscale", False, "smaller clips keep their size")


def _lengths(frames: Ints, geometry: Geometry) -> list[int]:
    """The model's usual length if most clips have it, and a shorter one that takes in the rest.

    Every clip gives windows of both, so a length far below the other would swamp it, and is not added.
    """
    longest = geometry.round_frames(min(int(np.quantile(frames, 0.5, method="lower")), geometry.frames))
    within_reach = frames[frames >= min(max(longest // 3, 1 + geometry.temporal), longest)]
    shortest = geometry.round_frames(min(int(within_reach.min()), longest))
    return [shortest] if 4 * shortest >= 3 * longest else [shortest, longest]


def _tasks(corpus: Corpus, tasks: tuple[str, ...]) -> dict[str, float]:
    """Each row votes for the task that uses most of what the row holds, of those that it can serve."""
    votes: Counter[str] = Counter()
    for source in corpus.sources:
        served = Source(source.settings.replace(tasks=dict.fromkeys(tasks, 1.0)), source.index, source.geometry).serves
        left = np.ones(len(source.index), bool)
        for task in sorted(tasks, key=lambda task: -len(TASKS[task].conditions)):
            rows = left & served[task]
            for condition in TASKS[task].conditions:
                rows &= source.index.count(source.index.streams(condition.role)[0]) > 0
            votes[task] += int(rows.sum())
            left &= ~rows
    shares = {task: max(round(n / votes.total(), 2), 0.01) for task, n in votes.items() if n}
    return shares if len(shares) > 1 else dict.fromkeys(shares or tasks[:1], 1)


def _take(draft: _Draft, moved: Translation, corpus: Corpus) -> None:
    """Add another program's settings. Its tasks may each have had a data set, so one that none serves is a note."""
    own = family_type(draft.values["model.family"]).settings_type.model_fields
    for key, value in moved.values.items():
        if key.startswith("model.") and key.removeprefix("model.") not in own:
            moved.notes.append(f"{key} is left out, as {draft.values['model.family']} has no such key.")
        elif key != "model.path":
            draft.set(key, draft.relative(value) if isinstance(value, Path) else value)
    for task in moved.values.get("data.tasks", ()):
        asked = (Source(each.settings.replace(tasks={task: 1}), each.index, each.geometry) for each in corpus.sources)
        if not any(each.used.any() for each in asked):
            moved.notes.append(f"No clip of this source serves {task}; move that task to a [[data]] table of its own.")


def _fit_adapter(draft: _Draft, corpus: Corpus) -> None:
    windows = sum(len(pool.windows) for pool in corpus.pools())
    draft.set("train.steps", min(max(round(20 * windows, -2), 500), 4000), "raise it later to carry on")
    draft.set("train.batch", 1, "samples in a step, over all ranks")
    draft.set("lora.rank", 32, "remove this table to train all the weights")


def _fit_trial(draft: _Draft, corpus: Corpus) -> None:
    """As many steps as a few minutes on a laptop allow."""
    geometry, batch = corpus.sources[0].geometry, 8
    tokens = max(geometry.tokens(*shape) for pool in corpus.pools() for shape in pool.windows.shapes)
    steps = min(max(_TRIAL_TOKENS // (batch * tokens) // 50 * 50, 50), 800)
    draft.set("train.steps", steps, "raise it later to carry on")
    draft.set("train.batch", batch, "samples in a step, over all ranks")


def _prompts(corpus: Corpus) -> list[str]:
    """A few captions from across the data, if the model is to learn from prompts alone."""

    def captions() -> Iterator[str]:
        for source in (source for source in corpus.sources if "t2v" in source.serves):
            rows = np.flatnonzero(source.serves["t2v"])
            for row in (*rows[:: max(len(rows) // _PROMPTS, 1)], *rows[:100]):
                texts = [caption.text for caption in source.index[int(row)].captions if caption.text]
                yield " ".join(min(texts, key=len, default=source.settings.default_caption).split())

    return list(islice(dict.fromkeys(captions()), _PROMPTS))
