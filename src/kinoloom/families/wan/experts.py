"""Which of Wan 2.2's experts each file is. The two have the same tensors, so only their names can tell."""

import filecmp
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.families.common.parts import Parts
from kinoloom.families.wan.settings import WanSettings
from kinoloom.io.console import warn

HIGH, LOW = "transformer", "transformer_2"
"""The experts for high and for low noise. A model without experts has the first name."""
NOISE = {HIGH: "high", LOW: "low"}
OWN_FOLDERS = {HIGH: "high_noise_model", LOW: "low_noise_model"}
"""The folder in which Wan's own download keeps each expert."""

_PART = {noise: part for part, noise in NOISE.items()}
_SAYS_NOISE = re.compile(r"(high|low)[ _.-]?noise")
_SAYS_A14B = re.compile(r"(?<![a-z0-9])a14b|wan[ _-]?2[._]?2.*14b")
_FOLDER = re.compile(r"(high|low)([ _-]?noise(_model)?)?")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_NOISE_WORDS = {"high": HIGH, "hn": HIGH, "low": LOW, "ln": LOW}
_AFTER_EXPERT = re.compile(r"\d*|[a-z]|lora|rank|dim|epochs?|ep|steps?|fp|bf|final|model|comfy|comfyui|wan")
_SAYS_22 = re.compile(r"a14b|wan[ _-]?2[._]?2")
_SAYS_5B = re.compile(r"5b|ti2v")


@dataclass(frozen=True)
class Experts:
    """What a recipe asks of a model with experts."""

    locations: dict[str, str]
    """The file, folder or Hub id of each expert that the recipe names."""
    trained: tuple[str, ...]
    loaded: tuple[str, ...]

    @classmethod
    def as_keyed(cls, settings: WanSettings) -> "Experts":
        """The experts, taking each file for the one that its key says."""
        locations = {part: location for part in NOISE if (location := getattr(settings, part))}
        trained = tuple(NOISE) if settings.trains == "both" else (_PART[settings.trains],)
        return cls(locations, trained, tuple(NOISE) if settings.load_other_expert else trained)


def named_expert(location: str, *, surely_one: bool) -> str | None:
    """The expert that the name of a file, or of its folder, says it is.

    A bare "low", as in `low_vram`, counts only in the name of what is `surely_one` or calls itself Wan 2.2 and
    not 5B. A capital begins a word, as in `i2vLow`.
    """
    path = Path(location.lower())
    words = _SAYS_NOISE.findall(path.name)
    if not words and (surely_one or (_SAYS_22.search(path.name) and not _SAYS_5B.search(path.name))):
        words = [word.lower() for word in _WORD.findall(Path(location).name)]
    if parts := {_NOISE_WORDS[word] for word in words if word in _NOISE_WORDS}:
        return parts.pop() if len(parts) == 1 else None
    if (folder := _FOLDER.fullmatch(path.parent.name)) and (surely_one or folder[2]):
        return _PART[folder[1]]
    if path.name == HIGH and Path(location).with_name(LOW).is_dir():
        return HIGH
    return LOW if LOW in (path.name, path.parent.name) else None


def adapter_expert(file: Path) -> str | None:
    """The expert that the name of an adapter's file, or of a folder above it, says it is for.

    A bare "high" or "low" may be part of the subject, as in `high_heels`. So it counts where it is in capitals, where
    no ordinary word follows it, where the name says Wan 2.2, or where the other expert's file lies beside it.
    """
    name, words = file.name.lower(), _WORD.findall(file.stem)
    bare = [(word, after) for word, after in zip(words, [*words[1:], ""], strict=False) if word.lower() in _NOISE_WORDS]
    is_of_a_pair = _SAYS_22.search(name) or _has_counterpart(file)
    for said in (
        _SAYS_NOISE.findall(name),
        [word for word, _ in bare if word.isupper()],
        [word for word, after in bare if _AFTER_EXPERT.fullmatch(after.lower())],
        [word for word, _ in bare if is_of_a_pair],
    ):
        if len(parts := {_NOISE_WORDS[word.lower()] for word in said}) == 1:
            return parts.pop()
    for folder in file.parents[:2]:  # diffusion-pipe saves FOLDER/epochN/adapter_model.safetensors
        if word := _FOLDER.fullmatch(folder.name.lower()):
            return _PART[word[1]]
    return file.parent.name if file.parent.name in NOISE and file.parent.with_name(LOW).is_dir() else None


def _has_counterpart(file: Path) -> bool:
    """Whether a file beside this one has the same name, but for "low" in place of "high" or the reverse."""
    name = file.name.lower()
    others = {name.replace("high", "low"), name.replace("low", "high")} - {name}
    return any(each.name.lower() in others for each in file.parent.glob("*"))


def looks_like_one(location: str) -> bool:
    """Whether a name says that it is an expert, though perhaps not which."""
    path = Path(location.lower())
    own_name = path.parent.name if path.name == HIGH else path.name
    return bool(named_expert(location, surely_one=False) or _SAYS_A14B.search(own_name))


def find_experts(
    settings: WanSettings, parts: Parts, pipeline: Mapping[str, Any], *, derives: bool, early_run: bool
) -> Experts | None:
    """What is to be done with the experts, or None for a model that has none. `pipeline` is its `model_index.json`."""
    stated = bool(settings.expert_boundary or pipeline.get("boundary_ratio"))
    if early_run:
        under_path = has_experts = stated
    elif settings.path:
        configs = (f"{folder}/config.json" for folder in (LOW, *OWN_FOLDERS.values()))
        under_path = stated or bool(not pipeline and parts.model.find(*configs))
        has_experts = under_path or any(map(looks_like_one, Experts.as_keyed(settings).locations.values()))
    else:
        under_path, has_experts = False, stated or "A14B" in parts.path
    if not has_experts:
        if settings.trains != "both" or settings.transformer_2:
            raise InputError(
                f"The model at {parts.path} has no experts; leave out model.trains and model.transformer_2, "
                "or set model.path to a Wan 2.2 A14B model."
            )
        return None
    if early_run:
        return Experts.as_keyed(settings)
    experts = _arrange(settings, under_path=under_path, from_hub=not (settings.path or derives))
    if settings.load_other_expert and len(experts.loaded) == 1:
        [(part, location)] = experts.locations.items()
        warn(
            f"{location} is Wan 2.2's {NOISE[part]}-noise expert, and learns on its own range of noise. Samples are "
            "poor without the other; give both, as model.transformer for high noise and model.transformer_2 for low."
        )
    return experts


def check_distinct(high: Path, low: Path) -> None:
    """Refuse one expert given twice. Two that differ are read only as far as their first difference."""
    ours, theirs = ([path] if path.is_file() else sorted(path.glob("*.safetensors")) for path in (high, low))
    if ours and len(ours) == len(theirs) and all(map(_same_content, ours, theirs)):
        raise _twice(high, low)


def _arrange(settings: WanSettings, *, under_path: bool, from_hub: bool) -> Experts:
    """The experts as the user meant them, or an error where that cannot be told.

    Args:
        settings: The recipe's table.
        under_path: Whether `model.path` is a model with experts, which gives any that has no key.
        from_hub: Whether an expert that does not learn may be downloaded.
    """
    keyed = Experts.as_keyed(settings)
    if len(keyed.locations) == 2:
        _check_pair(keyed.locations)
    if len(keyed.locations) != 1:
        return keyed
    [(key, location)] = keyed.locations.items()
    part = _lone_expert(key, location, settings.trains, under_path)
    if under_path:
        return Experts({part: location}, keyed.trained, keyed.loaded)
    if part not in keyed.trained:
        raise InputError(
            f'model.trains is "{settings.trains}", but {location} is the {NOISE[part]}-noise expert and no other is '
            "given; name both, as model.transformer for high noise and model.transformer_2 for low."
        )
    return Experts({part: location}, (part,), keyed.loaded if from_hub and settings.trains != "both" else (part,))


def _lone_expert(key: str, location: str, trains: str, under_path: bool) -> str:
    if named := named_expert(location, surely_one=True):
        return named
    if key == LOW or trains == "high" or (under_path and trains == "both") or Path(location).name == HIGH:
        return key
    if trains == "low" and not under_path:
        return LOW
    if trains == "low":
        raise InputError(
            f'model.trains is "low", so the expert under model.path would learn, and not {location}. If that is the '
            "low-noise expert, give it as model.transformer_2; if it is the other, put high_noise in its name."
        )
    raise InputError(
        f"{location} is one of Wan 2.2's two experts, and its name does not say which; set model.trains to "
        '"high" or "low", or give the low-noise expert as model.transformer_2 beside it.'
    )


def _check_pair(locations: dict[str, str]) -> None:
    high, low = (Path(locations[part]) for part in NOISE)
    if high.is_file() and low.is_file() and high.samefile(low):
        raise _twice(high, low)
    for key, location in locations.items():
        if (named := named_expert(location, surely_one=True)) not in (key, None):
            raise InputError(
                f"model.{key} takes the {NOISE[key]}-noise expert, but by its name {location} is the "
                f"{NOISE[named]}-noise one; if the files are swapped, exchange model.transformer and "
                "model.transformer_2, and if the name is wrong, rename the file."
            )


def _same_content(first: Path, second: Path) -> bool:
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def _twice(high: Path, low: Path) -> InputError:
    return InputError(
        f"{high} and {low} are the same weights, but Wan 2.2 has two experts; give the high-noise one as "
        "model.transformer and the low-noise one as model.transformer_2, or give one alone."
    )
