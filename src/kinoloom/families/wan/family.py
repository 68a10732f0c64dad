"""Wan's settings, files and inputs. The checkpoint's configs say which of its models it is."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from kinoloom.data.scene import Given, Scene
from kinoloom.errors import InputError
from kinoloom.families.base import CODEC, TEXT, Encoder, EncoderSpec, Job, Sources
from kinoloom.families.common.family import VISION, ReleasedFamily
from kinoloom.families.common.files import Shapes
from kinoloom.families.common.names import Named
from kinoloom.families.common.parts import Parts, PartSettings
from kinoloom.families.common.solvers import unipc
from kinoloom.families.tiling import CodecCost
from kinoloom.families.wan.costs import vae_cost
from kinoloom.families.wan.names import TRANSFORMER
from kinoloom.flow import Solver
from kinoloom.geometry import Geometry
from kinoloom.settings import LocationOrName

if TYPE_CHECKING:
    import torch

    from kinoloom.families.wan.network import WanNetwork

WAN_VAE = "AutoencoderKLWan"
WAN_VAE_PARAMETERS = 126_892_531
TEXT_TOKENS = 512
HIGH, LOW = "transformer", "transformer_2"
"""The experts for high and for low noise. A model without experts has the first name."""


class WanSettings(PartSettings):
    """Wan 2.1 or 2.2, in diffusers' layout."""

    family: Literal["wan"]
    """The kind of model."""
    transformer_2: LocationOrName | None = None
    """Wan 2.2's low-noise expert, in place of that under `path`: a file, a folder or a Hub id."""
    image_encoder: LocationOrName | None = None
    """Wan 2.1's CLIP, in place of that under `path`: a file, a folder or a Hub id."""
    trains: Literal["both", "high", "low"] = "both"
    """Which of Wan 2.2's experts learns. One alone sees only its own range of noise."""
    load_other_expert: bool = True
    """Keep the expert that does not learn, for samples. Without it the other serves at every noise level."""
    expert_boundary: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The noise level at which the experts change over. By default the checkpoint's."""


def wan_codec(parts: Parts, config: dict[str, Any]) -> EncoderSpec:
    """For every family with this VAE."""
    weights, tile = parts.weights("vae"), parts.settings.vae_tile or None

    def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
        from kinoloom.families.wan.codec import WanCodec

        return WanCodec(weights, config, tile, device, dtype)

    return EncoderSpec(load, (weights,), {"tile": tile, "config": config})


class Wan(ReleasedFamily):
    settings_type = WanSettings
    usual_weights = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    part_names = (*ReleasedFamily.part_names, LOW, "image_encoder")
    classes = ("WanTransformer3DModel", "WanModel")
    marks = ("patch_embedding",)
    names = TRANSFORMER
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

    def __init__(self, settings: WanSettings, sources: Sources | None = None) -> None:
        super().__init__(settings, sources)
        pipeline = self.parts.optional_config("model_index.json")
        self.boundary: float | None = settings.expert_boundary or pipeline.get("boundary_ratio")
        self.trained, loaded = self._choose_experts()
        self.network_parts = loaded
        self.configs = {name: self.part_config(name, self.classes[0]) for name in loaded}
        self.config = self.configs[self.trained[0]]
        self.vae_config = self.part_config("vae", WAN_VAE)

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

    def release_like(self, shapes: Shapes) -> str:
        """An expert of Wan 2.2 for text has the shapes of Wan 2.1, so only the keys for experts tell them apart."""
        width, channels, *_ = shapes.get("patch_embedding.weight", (0, 0))
        if any(name.endswith((".emb_pos", ".pos_embed")) for name in shapes):
            return "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers"
        if any(name.startswith(("img_emb.", "condition_embedder.image_embedder.")) for name in shapes):
            return "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
        if channels in (36, 48):
            return "Wan-AI/Wan2.2-I2V-A14B-Diffusers" if channels == 36 else "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
        if self.settings.transformer_2 or self.settings.trains != "both":
            return "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
        return "Wan-AI/Wan2.1-T2V-14B-Diffusers" if width == 5120 else self.usual_weights

    def _choose_experts(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those to train, and those to load."""
        settings = self.settings
        if self.boundary:
            trained = {"both": (HIGH, LOW), "high": (HIGH,), "low": (LOW,)}[settings.trains]
            return trained, (HIGH, LOW) if settings.load_other_expert else trained
        if settings.trains != "both" or settings.transformer_2:
            raise InputError(
                f"The model at {self.parts.path} has no experts; leave out model.trains and model.transformer_2, "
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
        scheduler = self.parts.optional_config("scheduler/scheduler_config.json")
        return {"shift": scheduler["flow_shift"]} if "flow_shift" in scheduler else {}

    def solver(self, steps: int, shift: float, start: float = 1.0) -> Solver:
        return unipc(steps, shift, start)

    def encoder_parts(self) -> dict[str, dict[str, int]]:
        vision = {VISION: {"image_encoder": 630_766_080}} if self.config.get("image_dim") else {}
        vae = 704_688_668 if self.pins else WAN_VAE_PARAMETERS
        return {CODEC: {"vae": vae}, TEXT: {"text_encoder": 5_680_910_336}} | vision

    def codec(self) -> EncoderSpec:
        return wan_codec(self.parts, self.vae_config)

    def codec_cost(self) -> CodecCost:
        return vae_cost(self.vae_config)

    def text_encoder(self) -> EncoderSpec:
        umt5 = self.parts.pretrained("text_encoder", "tokenizer")

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.wan.encoders import TextEncoder

            return TextEncoder(umt5, device, dtype)

        return EncoderSpec(load, umt5.files)

    def image_encoder(self) -> EncoderSpec:
        clip = self.parts.pretrained("image_encoder", "image_processor")

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.wan.encoders import ImageEncoder

            return ImageEncoder(clip, device, dtype)

        return EncoderSpec(load, clip.files)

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
                    "only the first and the last; give just those, and leave "
                    "key_frame_indices or key_times at their defaults."
                )
        return {"last" if given.at else "first": given for given in scene.givens}

    def network(self) -> "WanNetwork":
        from kinoloom.families.wan.network import WanNetwork

        return WanNetwork(self.configs, self.trained, self.boundary, pins=self.pins)

    def stored(self, part: str) -> Iterator[Named]:
        """Early conversions to diffusers hold a norm that they never ran."""
        return (named for named in super().stored(part) if not named[0].endswith(".norm_added_q.weight"))
