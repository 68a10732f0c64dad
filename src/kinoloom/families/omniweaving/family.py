"""OmniWeaving's settings and files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self, cast

from pydantic import Field, NonNegativeInt, PositiveInt

from kinoloom.data.scene import Cut, Given, Pixels, Scene
from kinoloom.errors import InputError
from kinoloom.families.base import Encoder, EncoderSpec, Job, ModelSettings
from kinoloom.families.hub import component, read_config
from kinoloom.families.hunyuan15.family import Hunyuan, HunyuanParts
from kinoloom.families.names import Named
from kinoloom.families.omniweaving.prompts import Deepstack, text_job
from kinoloom.families.omniweaving.templates import MODES, OWN, UPSTREAM_FILE, Templates, read_templates
from kinoloom.settings import LocationOrName

if TYPE_CHECKING:
    import torch

    from kinoloom.families.hunyuan15.network import HunyuanNetwork
    from kinoloom.families.omniweaving.encoder import MultimodalEncoder

_TUNED = "text_encoder/ckpt/text_encoder_model.safetensors"


class OmniWeavingSettings(HunyuanParts):
    """OmniWeaving, or HunyuanVideo-1.5 to be taught its tasks, in Tencent's native layout."""

    family: Literal["omniweaving"]
    """The kind of model."""
    templates: LocationOrName | None = None
    """The words around prompts: a checkout of OmniWeaving, which its weights need, a TOML file, or `own` for ours."""
    setclip: bool = True
    """In a prompt with still images, keep only the states of the text that follows them."""
    deepstack: Deepstack = "reference"
    """Where deeper prompt states are added: as in the released weights, `aligned` with their tokens, or `off`."""
    deepstack_layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = (8, 16, 24)
    """The language model's hidden states that are added after the first block, the second, and so on."""
    thinking_tokens: PositiveInt = 1000
    """The most that thinking mode adds to a prompt."""


@dataclass(frozen=True)
class TextFiles:
    llm: Path
    tuned: Path | None
    """Weights that replace all of those in `llm`."""
    byt5: Path
    glyph: Path
    """Weights that replace all of those in `byt5`."""
    colours: Path
    fonts: Path

    @classmethod
    def find(cls, path: str) -> Self:
        root = component(path, "text_encoder").parent
        glyph_files = ("checkpoints/byt5_model.pt", "assets/color_idx.json", "assets/multilingual_10-lang_idx.json")
        names = ("llm", "byt5-small", *(f"Glyph-SDXL-v2/{name}" for name in glyph_files))
        llm, byt5, glyph, colours, fonts = (component(str(root), f"text_encoder/{name}") for name in names)
        return cls(llm, root / _TUNED if (root / _TUNED).exists() else None, byt5, glyph, colours, fonts)

    def used(self) -> tuple[Path, ...]:
        """Weights that are replaced are left out, as hashing them would take minutes."""
        llm = (self.tuned, *_descriptions(self.llm)) if self.tuned else (self.llm,)
        return (*llm, *_descriptions(self.byt5), self.glyph, self.colours, self.fonts)


def _descriptions(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix in (".json", ".txt"))


class OmniWeaving(Hunyuan):
    settings_type: ClassVar[type[ModelSettings]] = OmniWeavingSettings
    usual_weights = "tencent/HY-OmniWeaving"
    tasks = MODES
    vision_folders = ("vision_encoder/siglip/image_encoder", "vision_encoder/siglip/feature_extractor")

    def __init__(self, settings: OmniWeavingSettings) -> None:
        super().__init__(settings)
        if settings.templates not in (None, "own") and not Path(str(settings.templates)).exists():
            raise InputError(f'model.templates {settings.templates} does not exist; correct the path, or use "own".')

    @cached_property
    def templates(self) -> Templates:
        chosen = self.settings.templates
        if chosen is None and self._released():
            raise InputError(
                f"{self.path} holds OmniWeaving's weights, which need the prompt templates that they were trained "
                "with. These are under Tencent's licence and not part of Kinoloom. Clone "
                "https://github.com/Tencent-Hunyuan/OmniWeaving and set model.templates to the clone, or to its "
                f'{UPSTREAM_FILE}; it is read, never run. To retrain on our wording, set model.templates = "own".'
            )
        return read_templates(OWN if chosen in (None, "own") else Path(chosen))

    def text_encoder(self) -> EncoderSpec:
        templates, files, settings = self.templates, TextFiles.find(self.path), self.settings

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.omniweaving.encoder import MultimodalEncoder

            return MultimodalEncoder(files, templates, settings, device, dtype)

        options = settings.model_dump(mode="json", include={"setclip", "deepstack", "deepstack_layers"})
        return EncoderSpec(load, files.used(), templates.model_dump(exclude={"thinking"}) | options)

    def prompt_jobs(self, scene: Scene, view: int) -> list[Job]:
        return [text_job(scene, view), *self.vision_jobs(scene, view)]

    def condition_jobs(self, scene: Scene) -> list[tuple[Given, list[Job]]]:
        """Each reference takes a latent frame after the first."""
        needed = max((given.at + 1 for given in scene.given("reference")), default=0)
        if needed >= self.geometry.latent_frames(scene.frames):
            raise InputError(
                f"A video of {scene.frames} frames has no room for {needed} reference image(s); "
                f"use fewer, or at least {needed * self.geometry.temporal + 1} frames."
            )
        return super().condition_jobs(scene)

    def think(self, scene: Scene, pixels: Callable[[Cut], Pixels], encoder: Encoder) -> str:
        job = text_job(scene, 0)
        if (words := self.templates.thinking.get(job.options["mode"])) is None:
            able = ", ".join(self.templates.thinking)
            raise InputError(f"Thinking mode serves {able}, not {scene.task}; sample without it.")
        question = replace(job, text=words[0] + job.text + words[1])
        reply = cast("MultimodalEncoder", encoder).reply(question, [pixels(cut) for cut in job.cuts])
        return f"{job.text} {reply}".strip()

    def network(self) -> "HunyuanNetwork":
        from kinoloom.families.omniweaving.network import DeepstackNetwork

        deepstack, layers = self.settings.deepstack, len(self.settings.deepstack_layers)
        if deepstack == "off":
            return super().network()
        return DeepstackNetwork(self.transformer_config.values, layers, trains_projection=deepstack == "aligned")

    def stored_tensors(self) -> Iterator[Named]:
        from kinoloom.families.omniweaving.network import silent_projection

        config, wanted = self.transformer_config, self.settings.deepstack != "off"
        has_projection = bool((config.native or {}).get("deepstack"))
        for name, tensor in super().stored_tensors():
            has_projection |= name.startswith("mm_in.")
            if wanted or not name.startswith("mm_in."):
                yield name, tensor
        if wanted and not has_projection:
            yield from silent_projection(config.values)

    def _released(self) -> bool:
        """Deepstack and a fine-tuned language model each tell OmniWeaving's weights from HunyuanVideo-1.5's."""
        root = component(self.path, "text_encoder").parent
        config = root / "transformer/config.json"
        return (root / _TUNED).exists() or (config.exists() and bool(read_config(config).get("deepstack")))
