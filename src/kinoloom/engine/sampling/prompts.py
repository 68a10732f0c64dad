"""Prompts as users keep them: in files, with musubi-tuner's flags, and with `[trigger]` for the run's trigger."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.settings import is_url
from kinoloom.data.formats.manifest.cells import resolve
from kinoloom.data.index.captions import PLACEHOLDER, without_trigger
from kinoloom.data.settings import DataSettings
from kinoloom.engine.sampling.settings import SampleRequest, ValidationSettings
from kinoloom.io import storage
from kinoloom.io.console import count, say, warn
from kinoloom.io.documents import parse_json, parse_toml
from kinoloom.io.text import read_text

_OPTIONS: dict[str, tuple[str, str, type]] = {
    "w": ("width", "width", int),
    "h": ("height", "height", int),
    "f": ("frame_count", "frames", int),
    "d": ("seed", "seed", int),
    "s": ("sample_steps", "steps", int),
    "fs": ("discrete_flow_shift", "shift", float),
    "g": ("guidance_scale", "guidance", float),
    "l": ("cfg_scale", "guidance", float),  # after g, as it is the one that musubi-tuner guides with if both are there
    "n": ("negative_prompt", "negative_prompt", str),
    "i": ("image_path", "image", str),
    "ei": ("end_image_path", "end_image", str),
}
"""Each of musubi-tuner's flags, with its key in a TOML or JSON file, our key, and its type."""
_FIRST_FLAG = re.compile(rf"\s+--(?:{'|'.join(_OPTIONS)}|cn|ci|cim|of)(?![\w-])", re.IGNORECASE)
_FLAG = re.compile(r"\s+--([A-Za-z]+)(?![\w-])=?")


def read_prompts(location: str) -> list[SampleRequest]:
    """The requests of a prompt file: one on each line, or musubi-tuner's TOML or JSON."""
    name = storage.redact(location)
    if not is_url(location) and not os.path.isfile(location):  # noqa: PTH113 (it never raises)
        raise InputError(f"{name} is not a file of prompts; correct the path.")
    entries = _entries(read_text(storage.read_bytes(location), name), PurePath(name).suffix.lower(), name)
    if not entries:
        raise InputError(f"{name} is empty; write one prompt on each line.")
    folders = [os.path.dirname(location) or ".", "."]  # noqa: PTH120 (it may be a URL)
    requests = [_request(entry, f"{name}, {place}", folders) for place, entry in entries.items()]
    return [each.with_paths(lambda x: storage.register_like(x, location) if is_url(x) else x) for each in requests]


def validation_requests(settings: ValidationSettings) -> list[SampleRequest]:
    """Those of `prompts`, and then those of `prompts_file`."""
    listed = [SampleRequest(prompt=each) if isinstance(each, str) else each for each in settings.prompts]
    return listed + (read_prompts(settings.prompts_file) if settings.prompts_file else [])


def triggers_of(tables: Sequence[DataSettings]) -> list[str]:
    return list(dict.fromkeys(table.trigger for table in tables if table.trigger and not table.regularisation))


def with_trigger(request: SampleRequest, triggers: Sequence[str]) -> SampleRequest:
    """A request with the first of the run's `triggers` in place of `[trigger]`."""
    if not triggers:
        return request
    prompt, *views = (each.replace(PLACEHOLDER, triggers[0]) for each in _texts(request))
    return request.replace(prompt=prompt, view_prompts=dict(zip(request.view_prompts, views, strict=True)))


def note_triggers(requests: Sequence[SampleRequest], triggers: Sequence[str]) -> None:
    """Say which prompts lack the trigger, and where `[trigger]` has no single meaning."""
    if len(triggers) != 1 and any(PLACEHOLDER in text for request in requests for text in _texts(request)):
        warn(
            f'{PLACEHOLDER} stands for "{triggers[0]}", the first of the run\'s triggers; write any other out.'
            if triggers
            else f"A prompt has {PLACEHOLDER}, which stays as it is, since no source sets `trigger`."
        )
    texts = [" ".join(_texts(with_trigger(request, triggers))).strip() for request in requests]
    lacking = [text for text in texts if all(without_trigger(text, each) == text for each in triggers)]
    if triggers and lacking:
        say(
            f'Note: the trigger "{triggers[0]}" is not in {count(len(lacking), "prompt")} ("{lacking[0][:60]}"). Such '
            f"a prompt shows what training does to other subjects; to see its own, write {PLACEHOLDER} in it."
        )


def _texts(request: SampleRequest) -> list[str]:
    return [request.prompt, *request.view_prompts.values()]


def _entries(text: str, suffix: str, name: str) -> dict[str, Any]:
    """Each line or table of a file, by its place there."""
    if suffix not in (".toml", ".json"):
        lines = {f"line {number}": line.strip() for number, line in enumerate(text.split("\n"), 1)}
        return {place: line for place, line in lines.items() if line and not line.startswith("#")}
    try:
        document = parse_toml(text) if suffix == ".toml" else parse_json(text)
    except ValueError as error:
        raise InputError(f"{name} is not valid {suffix[1:].upper()} ({error}); correct it.") from None
    if suffix == ".toml" and isinstance(shared := document.get("prompt"), dict):
        document = shared.pop("subset", None)
        if isinstance(document, list):
            document = [shared | each if isinstance(each, dict) else each for each in document]
    if not isinstance(document, list) or not all(isinstance(each, str | dict) for each in document):
        form = "a [[prompt.subset]] table for each" if suffix == ".toml" else "a list of texts or objects"
        raise InputError(f"{name} does not list prompts; write {form}.")
    return {f"prompt {number}": each for number, each in enumerate(document, 1)}


def _flags(line: str) -> dict[str, Any]:
    """A line's prompt and flags. Dashes before the first flag that musubi-tuner knows are the prompt's own."""
    start = found.start() if (found := _FIRST_FLAG.search(line)) else len(line)
    parts = _FLAG.split(line[start:])[1:]
    flags = {f"--{flag.lower()}": value.strip() for flag, value in zip(parts[::2], parts[1::2], strict=True)}
    return {"prompt": line[:start].strip(), **flags}


def _request(entry: str | Mapping[str, Any], place: str, folders: Sequence[str]) -> SampleRequest:
    given = _flags(entry) if isinstance(entry, str) else dict(entry)
    if not isinstance(given.get("prompt"), str):
        raise InputError(f"{place} has no `prompt`; give it the text.")
    values: dict[str, Any] = {"prompt": given.pop("prompt")}
    for flag, (key, ours, kind) in _OPTIONS.items():
        name = key if key in given else f"--{flag}"
        if (value := given.pop(name, None)) is None:
            continue
        try:
            values[ours] = kind(str(value))
        except ValueError:
            wanted = "a whole number" if kind is int else "a number such as 4.5"
            raise InputError(f"{place}: {name} is {value!r}; give {wanted}, and put the prompt before it.") from None
    if given:
        warn(f"{place}: Kinoloom has no use for {', '.join(given)}, and makes the video without.")
    keys: list[str] = [key for key in ("image", "end_image") if key in values]
    ends = {key: resolve(values.pop(key).strip('"'), folders) for key in keys}
    if len(ends) == 2:
        values["key_frames"] = list(ends.values())
    elif "end_image" in ends:
        raise InputError(f"{place} has an end image but no first one; add --i, or leave --ei out.")
    else:
        values |= ends
    return SampleRequest.checked(values, place)
