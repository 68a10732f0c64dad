"""What a checkpoint stands on but does not hold: base weights, configs, encoders and inherited weights.

Its manifest lists them as `dependencies`, by dotted key:

    "base.transformer": "9f2c…", "config.boundary_ratio": 0.875, "encoders.vae": "41ab…",
    "inherited": [{"checksum": "77d0…", "run": "01b4…", "step": 500}]

A checkpoint of the first release recorded only two encoders, and `weights`, a hash of the start of each base tensor.
"""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.app.runs.changes import flatten
from kinoloom.core.errors import InputError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.files import digest
from kinoloom.core.settings.marks import Mark
from kinoloom.engine.cache.hashes import file_hash, remembered
from kinoloom.engine.cache.keys import CacheKeys, files_in
from kinoloom.engine.cache.settings import CacheSettings
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.families.base import CODEC, Family

Listing = dict[str, Any]
"""Checksums and config values, by dotted key."""

INHERITED = "inherited"


def recorded(checkpoint: Checkpoint) -> Listing:
    """What a checkpoint says that it stands on."""
    if "dependencies" in checkpoint.manifest:
        return dict(checkpoint.manifest["dependencies"])
    return {key: value for key, value in checkpoint.manifest["past"].items() if is_base(key) or is_encoder(key)}


def is_base(key: str) -> bool:
    return key == "weights" or key.startswith("base.")


def is_encoder(key: str) -> bool:
    return key.startswith("encoders.")


def differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys whose values differ. One that only one side has, such as an expert that is not loaded, is no change."""
    return [key for key in then if key != INHERITED and key in now and now[key] != then[key]]


def describe(keys: Iterable[str], then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """The changes to `keys` in words, such as "the weights of transformer; boundary_ratio (0.875 → 0.5)"."""

    def words(key: str) -> str:
        name = key.partition(".")[2]
        if is_base(key):
            return f"the weights of {name or 'the base model'}"
        if is_encoder(key):
            return "the VAE or its tile" if name == CODEC else f"the {name} encoder"
        return f"{name} ({json.dumps(then[key])} → {json.dumps(now[key])})"

    return "; ".join(map(words, keys))


def refusal(run: Run, changes: str, remedy: str) -> InputError:
    return InputError(
        f"The model's files are not those that {run.location} was trained on. These differ: {changes}. Restore them, "
        f"or {remedy}."
    )


@dataclass(frozen=True)
class Dependencies:
    """A model's files as they are now. Large ones are read once, and their hashes are remembered in the cache."""

    family: Family
    cache: CacheSettings

    def listing(self, encoders: Iterable[str], run: Run) -> Listing:
        """What a checkpoint of `run` is to record."""
        found = {"base": self._base(), "config": self._configs(), "encoders": self._encoders(encoders)}
        return flatten(found) | {INHERITED: self.layers(run)}

    def measure(self, keys: Collection[str]) -> Listing:
        """The present values of a listing's `keys`, and perhaps of more. Only the files that those need are read."""
        kinds, found = {key.partition(".")[0] for key in keys}, dict[str, Any]()
        if "weights" in kinds:
            from kinoloom.engine.weights.building import base_fingerprint

            found["weights"] = base_fingerprint(self.family)
        if "base" in kinds:
            found["base"] = self._base()
        if "config" in kinds:
            found["config"] = self._configs()
        for key in filter(is_encoder, keys):
            with suppress(InputError):  # a missing encoder is reported when it is loaded, if it is needed at all
                found |= flatten({"encoders": self._encoders([key.partition(".")[2]])})
        return flatten(found)

    def layers(self, run: Run) -> list[dict[str, Any]]:
        """The weights that a run inherited, lowest first: the `checksum` of each, and its `run` and `step` if known."""
        layers = []
        for note in sorted(run.inherited.glob("*/layer.json")):
            try:
                about = dict(json.loads(note.read_bytes()))
            except (ValueError, TypeError):
                about = {}
            hashes = [file_hash(file, self._hashes) for file in sorted(note.parent.glob("*.safetensors"))]
            layers.append({"checksum": digest(about.pop("scale", None), hashes), **about})
        return layers

    def has_inherited(self, run: Run, checkpoint: Checkpoint) -> bool:
        """Whether `run` holds the inherited weights that a checkpoint was trained over, as far as that one can tell."""
        then, now = recorded(checkpoint).get(INHERITED), self.layers(run)
        if then is None:
            return bool(now) or not _surely_inherited(run, checkpoint.manifest["past"])
        return [each["checksum"] for each in then] == [each["checksum"] for each in now]

    def check_inherited(self, run: Run, checkpoint: Checkpoint) -> None:
        if not self.has_inherited(run, checkpoint):
            fault = "has been changed" if run.inherited.exists() else "is missing"
            raise InputError(
                f"{run.inherited} {fault}, and step {checkpoint.step} was trained over the weights that it held; "
                "restore that folder."
            )

    @property
    def _hashes(self) -> Path:
        return self.cache.folder / "hashes"

    @naming_exhaustion("loading")
    def _base(self) -> dict[str, str]:
        from kinoloom.engine.weights.checksums import checksums

        family = self.family
        settings = {key: value for key, value in family.settings.marked(Mark.STEP).items() if key != "vae_tile"}
        files, item = list(files_in(family.weight_files())), f"the weights of {family.settings.base_model}"
        found = remembered(lambda: json.dumps(checksums(family.weights())), files, self._hashes, item, settings)
        return dict(json.loads(found))

    def _configs(self) -> dict[str, Any]:
        from kinoloom.engine.weights.checksums import network_configs

        return network_configs(self.family)

    def _encoders(self, names: Iterable[str]) -> dict[str, str]:
        keys = CacheKeys.under(self.cache, self.family, "float32")  # an encoder's fingerprint has no dtype in it
        return {name: keys.encoder(name) for name in names}


def _surely_inherited(run: Run, past: Mapping[str, Any]) -> bool:
    """Whether a checkpoint that lists no inherited weights must have had some.

    It need not if it went on training the earlier run's LoRA, and only that run can tell.
    """
    if "earlier run" not in past:
        return False
    if "lora.rank" not in past:
        return True
    earlier = Run.holding((run.record.get("parent") or {}).get("path"))
    if not earlier or earlier.record["id"] != past["earlier run"] or not (last := last_saved(earlier)):
        return False
    before = last.manifest["past"]
    continued = (
        before.get("lora.rank", math.inf) <= past["lora.rank"] and before["lora.targets"] == past["lora.targets"]
    )
    return earlier.inherited.exists() or not continued


def last_saved(run: Run) -> Checkpoint | None:
    """A run's newest checkpoint, for its manifest alone: its files are not verified."""
    with suppress(InputError, IndexError):
        return run.checkpoints.at(run.checkpoints.steps()[-1])
    return None
