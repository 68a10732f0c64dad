"""The base of the families with released weights. It finds those weights, and tells whose they are."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import starmap
from pathlib import Path
from typing import Any, ClassVar

from kinoloom.data.scene import Scene
from kinoloom.errors import InputError
from kinoloom.families import family_names, family_type
from kinoloom.families.base import CODEC, TEXT, EncoderSpec, Family, Sources
from kinoloom.families.common.files import Shapes, read_config, read_shapes, read_weights
from kinoloom.families.common.hub import component, is_hub_id
from kinoloom.families.common.names import SAME, Named, Names
from kinoloom.families.common.parts import Parts, PartSettings, check_part, place

VISION = "vision"
"""The encoder of given frames, where a model has one."""
QWEN_PARAMETERS = 7_070_619_136
"""Of Qwen2.5-VL-7B's language model, which several families share."""


class ReleasedFamily(Family):
    usual_weights: ClassVar[str]
    part_names: ClassVar[tuple[str, ...]] = ("transformer", "vae", "text_encoder")
    """The parts that a key can replace."""
    classes: ClassVar[tuple[str, ...]]
    """What a config calls its transformer: in diffusers, and then in its own program."""
    marks: ClassVar[tuple[str, ...]]
    """Modules at the top of its transformer, under either naming, that no other family's has."""
    names: ClassVar[Names] = SAME
    """Of its transformer's tensors."""
    network_parts: tuple[str, ...] = ("transformer",)
    """The parts that `weights` reads."""

    def __init__(self, settings: PartSettings, sources: Sources | None = None) -> None:
        super().__init__(settings, sources)
        for name in self.part_names:
            check_part(name, getattr(settings, name))
        shapes: Shapes = {}
        if settings.transformer and ((own := place(settings.transformer)).is_file() or any(own.glob("*.safetensors"))):
            shapes = read_shapes(own)
            self.refuse_other_family(own, {name.partition(".")[0] for name in shapes})
        self.parts = Parts(settings, self._path(shapes))

    def release_like(self, shapes: Shapes) -> str:
        """The Hub id of the model that has such a transformer. It gives the rest where `model.path` is not set."""
        return self.usual_weights

    @property
    def weights_on_disk(self) -> bool:
        return all(map(self.parts.on_disk, self.network_parts))

    @abstractmethod
    def encoder_parts(self) -> dict[str, dict[str, int]]:
        """The parts of each encoder, with the parameters that are run of the released ones."""

    def encoder_sizes(self) -> dict[str, int]:
        def size(part: str, released: int) -> int:
            path = self.parts.on_disk(part)
            stored = sum(map(math.prod, read_shapes(path).values())) if path else released
            return stored if part == "vae" else min(stored, released)  # a file may hold a larger model's other half

        return {name: sum(starmap(size, parts.items())) for name, parts in self.encoder_parts().items()}

    def check_weights(self) -> None:
        self.codec()
        self.text_encoder()
        deque(self.weights(), maxlen=0)  # the tensors are mapped, so only their names and shapes are read

    def encoder(self, name: str) -> EncoderSpec:
        return {CODEC: self.codec, TEXT: self.text_encoder, VISION: self.image_encoder}[name]()

    @abstractmethod
    def codec(self) -> EncoderSpec: ...

    @abstractmethod
    def text_encoder(self) -> EncoderSpec: ...

    def image_encoder(self) -> EncoderSpec:
        raise InputError(f"The {self.settings.family} family has no image encoder; give it no image context.")

    def part_config(self, name: str, *classes: str) -> dict[str, Any]:
        """The config of a part that must be one of diffusers' `classes`."""
        file = self.parts.config_file(name)
        if read_config(file).get("_class_name") in self.classes[1:]:  # a native folder's, which diffusers cannot read
            file = component(self.parts.path, f"{name}/config.json")
        config = read_config(file)
        if (found := config.get("_class_name", "no class of diffusers")) not in classes:
            self.refuse_other_family(file, {found})
            raise InputError(
                f"{file} describes {found}, but {self.settings.family} needs {classes[0]}; use another {name}."
            )
        return config

    def weights(self) -> Iterator[Named]:
        from kinoloom.families.common.modules import blank, matched

        for part, module in blank(self.network).named_children():
            path, stored_as = self.parts.weights(part), self.names.used_by(self.stored_names(part))
            for name, tensor in matched(module.state_dict(), self.stored(part), path, stored_as):
                yield f"{part}.{name}", tensor

    def stored(self, part: str) -> Iterator[Named]:
        """The tensors of one of the network's parts, under diffusers' names."""
        return self.names.from_native(read_weights(self.parts.weights(part)))

    def stored_names(self, part: str) -> Iterable[str]:
        return read_shapes(self.parts.weights(part))

    def check_reach(self, scene: Scene, positions: int, *, still: bool = False) -> None:
        """Refuse a scene that has more tokens along an axis than the rotary tables have `positions`."""
        side = positions * self.geometry.spatial * self.geometry.patch
        frames = 1 if still else self.geometry.round_frames(positions * self.geometry.temporal)
        if max(scene.size) > side or scene.frames > frames:
            raise InputError(
                f"{scene.frames} frames of {scene.size[0]}×{scene.size[1]} are beyond the model at {self.parts.path}; "
                f"ask for at most {frames} frame(s), and sides of at most {side}."
            )

    def refuse_other_family(self, item: Path, signs: set[str]) -> None:
        """Before anything is encoded, and in plainer words than a list of missing tensors."""
        if not signs or signs & {*self.classes, *self.marks}:
            return
        for name in family_names():
            if issubclass(other := family_type(name), ReleasedFamily) and signs & {*other.classes, *other.marks}:
                raise InputError(
                    f'{item} is of a {name} model, not {self.settings.family}; set model.family = "{name}".'
                )

    def _path(self, shapes: Shapes) -> str:
        path = self.settings.path
        if path is None and self.settings.transformer:
            return self.release_like(shapes)
        if path is None:
            raise InputError(
                f"model.path is not set, and {self.settings.family} has no weights of its own; give a folder or a "
                f"Hub id, such as {self.usual_weights}, or give a single file as model.transformer."
            )
        if Path(path).is_file():
            raise InputError(f"model.path {path} is a file; give it as model.transformer.")
        if not Path(path).exists() and not is_hub_id(path):
            raise InputError(f"model.path {path} does not exist; give a folder, a Hub id or an earlier run.")
        return path
