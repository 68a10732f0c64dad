"""Wan's settings, files and inputs. The checkpoint's configs say which of its models it is."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from kinoloom.data.scene import Given, Scene
from kinoloom.errors import InputError
from kinoloom.families.base import CODEC, TEXT, Encoder, EncoderSpec, Family, Job, ModelSettings
from kinoloom.families.hub import component
from kinoloom.families.names import Named
from kinoloom.families.schedulers import unipc
from kinoloom.families.wan.names import TRANSFORMER, vae_names
from kinoloom.families.wan.parts import Parts, PartSettings, stored_tensors
from kinoloom.families.wan_codec import wan_codec
from kinoloom.flow import Solver
from kinoloom.geometry import Geometry
from kinoloom.settings import Location

if TYPE_CHECKING:
    import torch

    from kinoloom.families.wan.network import WanNetwork

VISION = "vision"
"""CLIP."""
TEXT_TOKENS = 512
HIGH, LOW = "transformer", "transformer_2"
"""The experts for high and for low noise. A model without experts has the first name."""


class WanSettings(PartSettings):
    """Wan 2.1 or 2.2, in diffusers' layout."""

    family: Literal["wan"]
    """The kind of model."""
    transformer_2: Location | None = None
    """A safetensors file or a folder, to use in place of Wan 2.2's low-noise expert under `path`."""
    image_encoder: Location | None = None
    """A safetensors file or a folder, to use in place of Wan 2.1's CLIP under `path`."""
    expert: Literal["both", "high", "low"] = "both"
    """Which of Wan 2.2's experts to train. One alone sees only its own range of noise."""
    load_other_expert: bool = True
    """Keep the expert that is not trained, for samples. Without it the trained one serves at every noise level."""
    boundary: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The noise level at which the experts change over. By default the checkpoint's."""


class Wan(Family):
    settings_type: ClassVar[type[ModelSettings]] = WanSettings
    usual_weights = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    tasks: tuple[str, ...] = ("t2v", "i2v", "key_frames_to_v")
    geometry = Geometry(spatial=8, patch=2, fps=16, resolution=(832, 480), frames=81)
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "train": {
            "learning_rate": 1e-5,
            "optimizer": "adamw",
            "warmup_steps": 100,
            "timesteps": "uniform",
            "shift": 3.0,
        },
        "lora_train": {"learning_rate": 1e-4},
        "sampling": {"steps": 50, "guidance": 5.0, "shift": 3.0},
    }

    def __init__(self, settings: WanSettings) -> None:
        super().__init__(settings)
        self.parts = Parts(settings, (HIGH, LOW, "vae", "text_encoder", "image_encoder"))
        pipeline = self.parts.note("model_index.json")
        self.boundary: float | None = settings.boundary or pipeline.get("boundary_ratio")
        self.trained, loaded = self._choose_experts()
        self.configs = {name: self.parts.transformer_config(name) for name in loaded}
        self.config = self.configs[self.trained[0]]
        self.vae_config = self.parts.config("vae", "AutoencoderKLWan")

        self.pins = bool(pipeline.get("expand_timesteps"))
        """Whether the first frame is given inside the sample, as in the 5B model, or in channels beside it."""
        self.tasks = self._tasks()
        spatial, patch = self.vae_config.get("scale_factor_spatial") or 8, self.config["patch_size"][1]
        self.geometry = replace(self.geometry, spatial=spatial, patch=patch, multiple=max(spatial * patch, 16))
        if self.pins:
            self.geometry = replace(self.geometry, fps=24, resolution=(1280, 704), frames=121)
        if self.boundary:
            ranges = {HIGH: (self.boundary, 1.0), LOW: (0.0, self.boundary)}
            self.experts = tuple(ranges[name] for name in self.trained)

    def _choose_experts(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those to train, and those to load."""
        settings = self.settings
        if self.boundary:
            trained = {"both": (HIGH, LOW), "high": (HIGH,), "low": (LOW,)}[settings.expert]
            return trained, (HIGH, LOW) if settings.load_other_expert else trained
        if settings.expert != "both" or settings.transformer_2:
            raise InputError(
                f"The model at {self.parts.path} has no experts; leave out model.expert and model.transformer_2, "
                "or set model.path to a Wan 2.2 A14B model."
            )
        return (HIGH,), (HIGH,)

    def _tasks(self) -> tuple[str, ...]:
        taken = self.config["in_channels"]
        if taken == self.channels:
            return ("t2v", "i2v") if self.pins else ("t2v",)
        if taken != 2 * self.channels + self.geometry.temporal:
            raise InputError(
                f"The transformer at {self.parts.path} takes {taken} channels, which no Wan model does with a VAE of "
                f"{self.channels}; use the model's own VAE, and a text- or image-to-video checkpoint."
            )
        if self.config.get("image_dim"):
            return ("key_frames_to_v",) if self.config.get("pos_embed_seq_len") else ("i2v",)
        return ("i2v", "key_frames_to_v")

    @property
    def heads(self) -> int:
        return self.config["num_attention_heads"]

    @property
    def channels(self) -> int:
        return self.vae_config["z_dim"]

    def sampling_defaults(self) -> dict[str, Any]:
        scheduler = self.parts.note("scheduler/scheduler_config.json")
        return {"shift": scheduler["flow_shift"]} if "flow_shift" in scheduler else {}

    def solver(self, steps: int, shift: float, start: float = 1.0) -> Solver:
        return unipc(steps, shift, start)

    def encoder(self, name: str) -> EncoderSpec:
        if name == CODEC:
            names = vae_names(self.vae_config)
            weights, tile = self.parts.weights("vae"), self.settings.tile
            return wan_codec(weights, self.vae_config, tile, lambda path: names.from_native(stored_tensors(path)))
        part, reader = {TEXT: ("text_encoder", "tokenizer"), VISION: ("image_encoder", "image_processor")}[name]
        files = self.parts.weights(part), self.parts.config_file(part), component(self.parts.path, reader)

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.wan.encoders import TextEncoder, VisionEncoder

            return TextEncoder(files, device, dtype) if name == TEXT else VisionEncoder(files, device, dtype)

        return EncoderSpec(load, files)

    def prompt_jobs(self, scene: Scene, view: int) -> list[Job]:
        seen = self._ends(scene) if self.config.get("image_dim") else {}
        frames = [Job(VISION, (given.cuts[view],), options={"state": end}) for end, given in seen.items()]
        return [Job(TEXT, text=scene.captions[view]), *frames]

    def condition_jobs(self, scene: Scene) -> list[tuple[Given, list[Job]]]:
        """The given frames are encoded as one video, grey elsewhere, and named by the ends that it holds."""
        ends = self._ends(scene)
        if self.pins or not ends:
            return super().condition_jobs(scene)
        cuts = tuple(given.cuts[0] for given in ends.values())
        options = {"frames": scene.frames, "place": [0 if end == "first" else scene.frames - 1 for end in ends]}
        return [(Given("frames", "+".join(ends), cuts[:1]), [Job(CODEC, cuts, options=options)])]

    def _ends(self, scene: Scene) -> dict[str, Given]:
        last = self.geometry.latent_frames(scene.frames) - 1
        for given in scene.givens:
            if given.at not in (0, last):
                raise InputError(
                    f"A key frame falls at frame {given.at * self.geometry.temporal} of {scene.frames}, but Wan takes "
                    "only the first and the last; give just those, and leave key_frames or key_times at their defaults."
                )
        return {"last" if given.at else "first": given for given in scene.givens}

    def network(self) -> "WanNetwork":
        from kinoloom.families.wan.network import WanNetwork

        return WanNetwork(self.configs, self.trained, self.boundary, pins=self.pins)

    def weights(self) -> Iterator[Named]:
        from accelerate import init_empty_weights

        from kinoloom.families.tensors import matched

        with init_empty_weights(include_buffers=False):
            network = self.network()
        for part, module in network.named_children():
            path = self.parts.weights(part)
            tensors = TRANSFORMER.from_native(stored_tensors(path))
            for name, tensor in matched(module, tensors, path, TRANSFORMER.native if path.is_file() else str):
                yield f"{part}.{name}", tensor
