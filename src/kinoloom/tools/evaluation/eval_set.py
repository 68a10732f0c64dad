"""Choosing what a run is evaluated on. Every item is checked here, before any model loads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from kinoloom.core.errors import InputError
from kinoloom.core.settings import Location, Settings
from kinoloom.core.tasks import TaskName
from kinoloom.data.corpus.corpus import Corpus, Pool
from kinoloom.data.formats.cosmos.item_sets import index_range
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.data.specs import Example
from kinoloom.data.windows.mode import window_mode
from kinoloom.engine.sampling.chunks import Chunks, lengthen
from kinoloom.engine.sampling.prompts import note_triggers, triggers_of, with_trigger
from kinoloom.engine.sampling.requests import example_of
from kinoloom.engine.sampling.settings import SampleRequest
from kinoloom.engine.sampling.shape import Shape
from kinoloom.families.base import Family
from kinoloom.io import storage
from kinoloom.io.console import count, warn
from kinoloom.tools.evaluation.examples import fixed_examples, held_out_lots
from kinoloom.tools.evaluation.item_sets import Item, clip_items, item_of, listed_items, request_items
from kinoloom.tools.evaluation.settings import EvalSettings
from kinoloom.tools.evaluation.sweep import Sweep, SweepCell

_OF_A_CLIP = SampleRequest()
"""A clip's window asks for no seed or settings of its own."""


class EvalOptions(Settings):
    """The options of `kinoloom eval` that say which videos to make."""

    items: Location | None = None
    start_index: NonNegativeInt = 0
    end_index: PositiveInt | None = None
    videos: NonNegativeInt = 8
    task: TaskName | None = None
    size: tuple[PositiveInt, PositiveInt] | None = None
    frames: PositiveInt | None = None
    length: PositiveInt | None = None
    overlap: PositiveInt | None = None


@dataclass
class EvalSet:
    """The items to generate, and the examples to measure the loss on. Call `choose`, and then `cells`."""

    options: EvalOptions
    tables: Sequence[DataSettings]
    family: Family
    shape: Shape
    tasks: Sequence[str]
    """The tasks that the run trained on."""
    trained_lots: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The `lot` of each clip that it trained on, which tells that clip under any name or caption."""
    split: Callable[[Corpus], Corpus] = lambda corpus: corpus
    """Holds out the clips that the run does, where a new scan would hold out others."""
    opens_controls: bool = False
    """Whether it trained the control task with clean opening frames."""
    requests: Sequence[SampleRequest] = ()
    """What to generate from in place of held-out clips, unless the options name items."""
    sweeps_guidance: bool = False
    """Whether the sweep's guidance was asked for, and so takes the place of an item's own."""

    title: str = ""
    held_out: bool | None = None
    """Whether the run's own clips were held out of training. None for other items, of which that is not known."""
    examples: list[Example] = field(default_factory=list)
    """What the loss is measured on."""
    items: dict[int, Item] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each item that cannot be used is left out, by its name."""
    _has_split: bool = False
    """Whether `data.held_out` selects any clip."""

    def choose(self, settings: EvalSettings, scanner: Scanner, sweep: Sweep) -> None:
        """Fill in `items` and `examples`, from `options.items` or else from the run's held-out clips."""
        options, geometry = self.options, self.family.geometry
        self.shape = self.shape.but(size=options.size, frames=options.frames)
        geometry.check_frames(self.shape.frames, "--frames")
        geometry.check_size(self.shape.size, "--size")
        self._chunks(self.shape.frames)
        # A sweep over controls gives every item the same task, so each clip need serve only one.
        steered = sweep.control != (None,) or sweep.control_weight != (None,)
        task = options.task or (("control" if "control" in self.tasks else self.tasks[0]) if steered else None)
        if options.items:
            found = self._items(options.items, task, settings, scanner)
            self.title = storage.redact(options.items)
        elif self.requests:
            found, self.title = request_items(self.requests), "Validation prompts"
        else:
            found = self._own_clips(task, settings, scanner)
        if found or options.items:
            indices = index_range(len(found), options.start_index, options.end_index, self.title)
            self.items = {index: found[index] for index in indices}

    def cells(self, sweep: Sweep, contexts: dict[int, str]) -> list[SweepCell]:
        """A cell for each item at each point of the sweep. An item that cannot be used goes into `left_out`.

        `contexts` has each step's `SweepCell.context`.
        """
        ready = {}
        for number, item in self.items.items():
            try:
                ready[number] = self._read(item)
            except InputError as error:
                self.left_out[item.name] = str(error)
        asked = [request for _, _, request in ready.values() if request is not _OF_A_CLIP]
        note_triggers(asked, triggers_of(self.tables))
        cells = []
        for point in sweep.points():
            for number, (example, chunks, request) in ready.items():
                name = self.items[number].name
                try:
                    cells.append(SweepCell.of(name, number, example, point, chunks, contexts[point["step"]], request))
                except InputError as error:
                    self.left_out.setdefault(name, str(error))
        return self.usable(cells)

    def usable(self, cells: Sequence[SweepCell]) -> list[SweepCell]:
        """The cells whose items are not left out, so that all settings are compared on the same items."""
        kept = [cell for cell in cells if cell.item not in self.left_out]
        if self.left_out and not kept:
            item, fault = next(iter(self.left_out.items()))
            raise InputError(f"No item can be used. The first is {item}: {fault}")
        return kept

    def _items(self, location: str, task: str | None, settings: EvalSettings, scanner: Scanner) -> list[Item]:
        opening = next((each for each in ("i2v", "extend") if each in self.tasks), None)
        data = next((each for each in self.tables if task in each.tasks), self.tables[0])
        listed = listed_items(location, data.access, None if task == "control" else task or opening)
        if listed is not None:
            return listed
        tasks = {task: 1.0} if task else data.tasks
        table = self._shaped(data).replace(source=location, tasks=tasks)
        return clip_items(Corpus.scan([table], self.family.geometry, scanner), settings.seed)

    def _own_clips(self, task: str | None, settings: EvalSettings, scanner: Scanner) -> list[Item]:
        if task and task not in self.tasks:
            raise InputError(f"--task is {task}, but the run trained on {', '.join(self.tasks)}; choose one of those.")
        corpus = self.split(Corpus.scan(self.tables, self.family.geometry, scanner))
        self._has_split = bool(corpus.held_out())
        self._label(corpus)
        self.examples = fixed_examples(corpus, self._pools(corpus), settings.window_count, settings.seed)
        if (shaped := list(map(self._shaped, self.tables))) != list(self.tables):
            corpus = self.split(Corpus.scan(shaped, self.family.geometry, scanner))
        pools, videos = [pool for pool in self._pools(corpus) if task in (None, pool.task)], self.options.videos
        if videos and not pools:
            raise InputError("No held-out clip serves that task at that length; change --task or --frames.")
        return list(map(item_of, fixed_examples(corpus, pools, videos, settings.seed)[:videos]))

    def _label(self, corpus: Corpus) -> None:
        """Set `title` and `held_out`. Clips count as held out only if the run trained on none of them."""
        if not self._has_split:
            self.title, self.held_out = "Training clips (none is held out)", False
            warn(
                "No clip is held out, so training clips stand in, and cannot show overfitting; train with "
                "data.held_out set."
            )
            return
        lots = held_out_lots(corpus)
        seen = int(np.isin(lots, self.trained_lots).sum())
        self.title, self.held_out = "Held-out clips", not seen
        if seen:
            self.title = f"Clips of which {seen:,} in {len(lots):,} were trained on"
            warn(
                f"data.held_out selects {count(len(lots), 'clip')}, but the run trained on {seen:,} of them, so they "
                "cannot show overfitting; use the value that it trained with."
            )

    def _pools(self, corpus: Corpus) -> list[Pool]:
        return corpus.held_out() if self._has_split else corpus.pools()

    def _shaped(self, data: DataSettings) -> DataSettings:
        """A source's settings, changed to the size and length that were asked for."""
        options = self.options
        if options.size:
            data = data.replace(resolution=options.size, buckets=False, size_table=None)
        if options.frames:
            data = data.replace(frames=(options.frames,))
        # A long video starts at the head of its clip, to have the most of it ahead.
        divides_clips = window_mode(data, self.family.geometry).divides_clips
        return data.replace(windows="head") if options.length and not divides_clips else data

    def _read(self, item: Item) -> tuple[Example, Chunks | None, SampleRequest]:
        found, length = item.read(), self.options.length
        if isinstance(found, SampleRequest):
            found = found.replace(guidance=None) if self.sweeps_guidance else found
            example = example_of(with_trigger(found, triggers_of(self.tables)), self.shape, self.family, length)
            return example, self._chunks(found.frames or self.shape.frames), found
        self.family.check(found.spec.task, len(found.spec.captions))
        chunks = self._chunks(found.spec.frames) if found.spec.frames > 1 else None
        return (lengthen(found, length) if chunks and length else found), chunks, _OF_A_CLIP

    def _chunks(self, frames: int) -> Chunks | None:
        options, shape = self.options, self.shape.but(frames=frames)
        geometry, opens = self.family.geometry, self.opens_controls
        return Chunks.plan(shape, options.length, options.overlap, geometry, self.tasks, opens_controls=opens)
