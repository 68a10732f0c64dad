"""What to generate from: prompts, a table of requests, one of Cosmos's item folders, or the clips of a source."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath

from kinoloom.core import rng
from kinoloom.core.errors import InputError
from kinoloom.core.settings import is_url, locate
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.formats.cosmos.item_sets import ItemFolder
from kinoloom.data.formats.manifest.cells import resolve, unpacked
from kinoloom.data.formats.manifest.columns import Columns, blank
from kinoloom.data.formats.manifest.tables import TABLE_SUFFIXES, Row, read_table
from kinoloom.data.plan.examples import draw_example
from kinoloom.data.specs import Example
from kinoloom.engine.sampling.prompts import read_prompts
from kinoloom.engine.sampling.settings import SampleRequest, checked
from kinoloom.io import storage

_TEXT_KEYS = ("prompt", "task")


@dataclass(frozen=True)
class Item:
    """One thing to generate a video for: a request, or a window of a clip. It is read only when it is used."""

    name: str
    read: Callable[[], SampleRequest | Example]
    """Raises `InputError` for a damaged item."""


def listed_items(location: str, access: storage.Access, task: str | None) -> list[Item] | None:
    """The items that a prompt file, a table or an item folder lists. None if the location is a source of clips.

    `task` applies to a prompt that comes with a video: the task's condition frames are taken from that video.
    """
    location = storage.register(locate(location), access)
    if not is_url(location) and not re.search(r"[*{]", location) and not os.path.lexists(location):
        raise InputError(f"The items {location} do not exist; correct the path.")
    suffix = PurePath(location).suffix.lower()
    if suffix == ".txt":
        return request_items(read_prompts(location))
    if suffix in TABLE_SUFFIXES:
        return None if location.endswith("wdinfo.json") else _table(location)
    return None if suffix in (".tar", ".toml") else _folder(ItemFolder(location, access), task)


def request_items(requests: Sequence[SampleRequest]) -> list[Item]:
    return [Item(f"{index:04d}", request.replace) for index, request in enumerate(requests)]


def clip_items(corpus: Corpus, seed: int) -> list[Item]:
    """An item for the first window of each clip and task. A clip that serves no task gives one that raises why."""
    return [item for source in corpus.sources for item in _clips(source, seed)]


def item_of(example: Example) -> Item:
    """An example as an item, named after its clip, task and start time."""
    first = example.targets[0]
    seconds = float(first.start + first.frames[0] / first.fps)
    return Item(f"{example.clip} {example.spec.task}" + (f" from {seconds:.2f} s" if seconds else ""), lambda: example)


def _clips(source: Source, seed: int) -> Iterator[Item]:
    wanted = list(source.tasks)
    first_windows = {
        task: {each[0].row: each[0] for each in source.windows(task, source.used).by_clip()} for task in wanted
    }
    for row in range(len(source.index)):
        clip, served_tasks = source.index[row], [task for task in wanted if row in first_windows[task]]
        for task in served_tasks:
            generator = partial(rng.generator, seed, "eval", clip.id)
            yield Item(f"{clip.id} {task}", partial(draw_example, source, first_windows[task][row], task, generator))
        if not served_tasks and (refusal := source.refusal(row, clip, wanted[0])):
            yield Item(clip.id, partial(_refuse, refusal.reason))


def _refuse(reason: str) -> Example:
    raise InputError(reason)


def _table(location: str) -> list[Item] | None:
    """The items of a table of requests. None for a training manifest: one with videos and no computed controls."""
    rows, columns = list(read_table(storage.read_bytes(location), lambda name: True, location)), Columns({})
    for row in rows:
        columns.read(dict.fromkeys(row.values))
    if columns.found("video", "file") and not {"computed", "control_weights"} & {*columns.seen}:
        return None
    return [Item(f"{index:04d}", partial(_request, row, location)) for index, row in enumerate(rows)]


def _request(row: Row, location: str) -> SampleRequest:
    if row.fault:
        raise InputError(f"{location} {row.place} {row.fault}")
    values = {{"caption": "prompt", "first_frame": "image"}.get(key, key): each for key, each in row.values.items()}
    values = {key: each if key in _TEXT_KEYS else unpacked(each) for key, each in values.items() if not blank(each)}
    folders = [os.path.dirname(location)]  # noqa: PTH120 (it may be a URL)

    def resolved(value: object) -> object:
        if isinstance(value, dict):
            return {name: resolved(each) for name, each in value.items()}
        if isinstance(value, list):
            return list(map(resolved, value))
        path = resolve(value, folders) if isinstance(value, str) else value
        return storage.register_like(path, location) if isinstance(path, str) and is_url(path) else path

    paths = ("image", "key_frames", "references", "source_video", "extend", "controls", "video")
    return checked(SampleRequest, **{key: resolved(each) if key in paths else each for key, each in values.items()})


def _folder(folder: ItemFolder, task: str | None) -> list[Item] | None:
    """The items of a Cosmos item folder. None if it holds no pickles, and so is not one."""
    if not any(name.endswith(".pkl") for name in folder.names):
        return None
    # Numbered videos are either layout's; the pickles tell, through `ext`.
    paired = {name.removesuffix(".pkl") for name in folder.names if name.endswith(".pkl")} <= {*folder.videos}
    stems = folder.numbered if not paired and {*folder.videos} <= {*folder.numbered} else folder.videos

    def request(stem: str) -> SampleRequest:
        item = folder.item(stem)
        prompt = SampleRequest(prompt=item["prompt"])
        if "ext" in item:
            return prompt.replace(extend=f"{folder.path}/{folder.opening(stem, item)}")
        return prompt.replace(video=f"{folder.path}/{stem}.mp4", task=task) if f"{stem}.mp4" in folder.names else prompt

    return [Item(stem, partial(request, stem)) for stem in stems]
