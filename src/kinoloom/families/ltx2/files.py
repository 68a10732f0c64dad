"""Where LTX-2's parts are. diffusers has a folder for each, but Lightricks' files hold several at once."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kinoloom.core.errors import InputError
from kinoloom.families.common.files import Shapes, check_one_model, read_shapes, read_weights, shards_of
from kinoloom.families.common.names import SAME, Named
from kinoloom.families.common.parts import Layout, Parts
from kinoloom.families.common.shapes import renamed
from kinoloom.families.ltx2.configs import DERIVATIONS, Config
from kinoloom.families.ltx2.names import NAMES, part_of
from kinoloom.io.tensors.mapped import Safetensors

if TYPE_CHECKING:
    from torch import Tensor

UNDISTILLED = "transformer_full"
"""Where diffusers' layout of 2.5 has the model to train. Its `transformer` and scheduler are the distilled one's."""

_HOLDERS = {
    "vae": ("transformer",),
    "audio_vae": ("vae", "transformer"),
    "vocoder": ("audio_vae", "vae", "transformer"),
    "connectors": ("text_projection", "transformer"),
    "text_projection": ("connectors", "text_encoder", "transformer"),
}
"""For each part, the keys whose files may hold it too."""


def layout(*, distilled_too: bool) -> Layout:
    """The places of each part. All that a Hub repository has of them are downloaded, so it is not asked for both."""
    kinds = ("dev", "distilled") if distilled_too else ("dev",)
    whole = tuple(f"{model}-{kind}.safetensors" for kind in kinds for model in ("ltx-2.3-22b", "ltx-2-19b"))
    transformers = tuple(f"diffusion_models/ltx-2.5-22b-{kind}-transformer-bf16.safetensors" for kind in kinds)
    gemma, sound = (
        "text_encoders/gemma4-12b-with-proj-ltx-2.5-bf16.safetensors",
        "vae/ltx-2.5-audio-vae-bf16.safetensors",
    )
    return {
        "transformer": (UNDISTILLED, "transformer", *transformers, *whole),
        "vae": ("vae", "vae/ltx-2.5-video-vae-conv-bf16.safetensors", *whole),
        "audio_vae": ("audio_vae", sound, *whole),
        "vocoder": ("vocoder", sound, *whole),
        "connectors": ("connectors", *transformers, *whole),
        "text_projection": ("connectors", gemma, *whole),
        "text_encoder": ("text_encoder", gemma),
    }


def with_held_parts(parts: Parts) -> Parts:
    """`parts`, in which a part that has no key of its own comes from another key's file, if that holds it."""
    locations = {key: parts.location(key) for key in (*_HOLDERS, "transformer", "text_encoder")}
    files = {key: read_shapes(Path(file)) for key, file in locations.items() if file and Path(file).is_file()}
    found = {}
    if "connectors" not in files:  # diffusers' folder has both
        found["text_projection"] = locations["connectors"]
    for part, keys in _HOLDERS.items():
        holders = (locations[key] for key in keys if key in files and _holds(files[key], part))
        found[part] = locations[part] or found.get(part) or next(holders, None)
    return replace(parts, settings=parts.settings.replace(**found))


def _holds(shapes: Shapes, part: str) -> bool:
    if part in ("connectors", "text_projection"):
        return bool(part_of(part, shapes))
    return any(name.startswith(f"{part}.") for name in shapes)


@dataclass(frozen=True)
class StoredPart:
    """One part in a file or folder. Its tensors and shapes are given under diffusers' names."""

    name: str
    path: Path

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that go into a cache key. A released folder may hold a second set of shards, which is unused."""
        return tuple(filter(Path.exists, shards_of(self.path)))

    def shapes(self) -> Shapes:
        return renamed(part_of(self.name, read_shapes(self.path)), NAMES.get(self.name, SAME))

    def tensors(self) -> Iterator[Named]:
        check_one_model(self.path)
        return NAMES.get(self.name, SAME).from_native(part_of(self.name, dict(read_weights(self.path))).items())

    def matching(self, weights: "dict[str, Tensor]") -> Iterator[Named]:
        """The tensors, checked to be one for each of `weights`."""
        from kinoloom.families.common.modules import matched

        stored_as = NAMES.get(self.name, SAME).used_by(part_of(self.name, read_shapes(self.path)))
        return matched(weights, self.tensors(), self.path, stored_as)

    def header(self) -> dict[str, str]:
        """The metadata of a lone safetensors file."""
        return Safetensors(self.path).metadata if self.path.suffix == ".safetensors" else {}

    def derived_config(self) -> Config:
        """The config of a part that came without one."""
        shapes = self.shapes()
        if self.name == "vae" and "decoder.t_embedder.mlp.0.weight" in shapes:
            raise InputError(
                f"{self.path} has LTX-2.5's diffusion decoder, which is not supported; give the VAE with the "
                "convolutional one, ltx-2.5-video-vae-conv-bf16.safetensors, as model.vae."
            )
        try:
            if self.name == "text_encoder" and (packed := self.header().get("gemma_config")):
                return dict(json.loads(packed))
            return DERIVATIONS[self.name](shapes)
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{self.path} has no config, and does not hold the {self.name} of an LTX-2 ({error}); check "
                f"model.{self.name}, or give a folder that also has its config.json."
            ) from error
