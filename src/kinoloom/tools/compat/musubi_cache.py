"""musubi-tuner's cache files: one for each window of a clip, and one for its caption."""

import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.files import atomic, legal_name
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.clip import Stream
from kinoloom.data.plan.examples import every_example
from kinoloom.data.specs import Example
from kinoloom.data.windows.numbering import Window
from kinoloom.engine.cache.cache import Cache
from kinoloom.families.base import Tensors
from kinoloom.io.console import progress
from kinoloom.tools.compat.musubi_tensors import Entries, Examples, Model, bare_name, stored_name

_VERSION = "1.0.1"


@dataclass(frozen=True)
class File:
    """One of musubi's cache files, and the window that it is for."""

    name: str
    kind: str
    """`latents` or `text`."""
    metadata: dict[str, str]
    examples: Examples

    @property
    def example(self) -> Example:
        return next(iter(self.examples.values()))


@dataclass
class CopyCounts:
    """How many files of each kind were converted, and why others were not."""

    done: Counter[str] = field(default_factory=Counter)
    left_out: list[str] = field(default_factory=list)


def files_of(source: Source, model: Model) -> list[File]:
    """The files that musubi would keep for a data set."""
    windows: dict[Window, dict[str, Example]] = defaultdict(dict)
    for task in source.tasks:
        for window in (window for clip in source.windows(task, source.used).by_clip() for window in clip):
            windows[window][task] = next(every_example(source, window, task))
    files: dict[str, File] = {}
    for window, examples in windows.items():
        for file in _files(window, examples, model):
            name = file.name if sys.platform == "linux" else file.name.casefold()  # other systems' disks ignore case
            other = files.setdefault(name, file).example
            if other.clip != file.example.clip:
                raise InputError(f"{other.clip} and {file.example.clip} would share musubi's {file.name}; rename one.")
    return list(files.values())


def _files(window: Window, examples: Examples, model: Model) -> Iterator[File]:
    example = next(iter(examples.values()))
    stream = example.targets[0].stream
    if window.start is None or not (example.repeatable or stream.still):
        raise InputError(f'{example.clip} has random windows, which musubi cannot name; set windows = "chunk".')
    stem, common = _stem(stream, example), {"architecture": model.architecture, "format_version": _VERSION}
    width, height = (stream.width, stream.height) if stream.still else window.size
    span = "" if stream.still else f"_{window.start:05d}-{window.frames:03d}"
    about = {"width": str(width), "height": str(height)} | ({"frame_count": str(window.frames)} if span else {})
    yield File(f"{stem}{span}_{width:04d}x{height:04d}_{model.id}.safetensors", "latents", common | about, examples)
    yield File(f"{stem}_{model.id}_te.safetensors", "text", common | {"caption1": example.spec.captions[0]}, examples)


def _stem(stream: Stream, example: Example) -> str:
    """The start of a clip's file names: its own stem or, for a member of a tar and the like, its id."""
    whole = stream.length is None and PurePath(stream.location).is_absolute()
    return PurePath(stream.location).stem if whole else legal_name(PurePosixPath(example.clip).name)


def write_files(
    files: Collection[File], folder: Path, model: Model, cache: Cache, dtype: torch.dtype, counts: CopyCounts
) -> None:
    """Write musubi's files to `folder`, from our cache or by encoding."""
    with progress("Writing", len(files)) as advance:
        for file in files:
            try:
                if file.kind == "text":
                    tensors = model.write_text(cache.result(model.text_request(file.example)))
                else:
                    tensors = model.write_window(file.examples, cache.result)
            except UnusableError as error:
                counts.left_out.append(f"{file.name}: {error}")
            else:
                with atomic(folder / file.name, durable=False) as partial:
                    partial.write_bytes(save(dict(_as_stored(tensors, model, dtype)), file.metadata))
                counts.done[file.kind] += 1
            advance()


def _as_stored(tensors: Tensors, model: Model, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors.items():
        own, stated = model.fixed.get(name, (dtype, True))
        key = stored_name(name, tensor, own if stated else dtype)
        yield key, (tensor.to(own) if tensor.is_floating_point() else tensor).contiguous()


def read_files(files: Collection[File], folder: Path, model: Model, cache: Cache, counts: CopyCounts) -> None:
    """Put what the files hold in the cache. One that is absent or does not fit is left to our own encoders."""
    with progress("Reading", len(files)) as advance:
        for file in files:
            try:
                entries = list(_entries(file, folder / file.name, model))
            except FileNotFoundError:
                counts.left_out.append(f"{file.name} is not in {folder}.")
            except KeyError as error:
                counts.left_out.append(f"{file.name}: it lacks {error}.")
            except (SafetensorError, OSError, IndexError, ValueError) as error:
                counts.left_out.append(f"{file.name}: {error}.")
            else:
                for request, tensors in entries:
                    cache.keep(cache.keys.of(request), request, tensors)
                counts.done[file.kind] += 1
            advance()


def _entries(file: File, path: Path, model: Model) -> Entries:
    with safe_open(path, "pt") as opened:
        metadata, keys = opened.metadata() or {}, opened.keys()
        stored = {bare_name(key): opened.get_tensor(key) for key in keys}
    for key in ("architecture", "caption1"):
        if metadata.get(key, file.metadata.get(key)) != file.metadata.get(key):
            raise ValueError(
                f"its {key} is {metadata[key][:80]!r}, where the recipe has {file.metadata.get(key, '')[:80]!r}"
            )
    if not all(tensor.isfinite().all() for tensor in stored.values()):
        raise ValueError("it holds NaN or infinity")
    if file.kind == "text":
        yield model.text_request(file.example), model.read_text(stored)
        return
    shape = list(model.family.latent_shape(file.example.spec)[1:])
    if list(stored["latents"].shape) != shape:
        raise ValueError(f"its latents are {list(stored['latents'].shape)}, where the recipe's are {shape}")
    yield from model.read_window(file.examples, stored)
