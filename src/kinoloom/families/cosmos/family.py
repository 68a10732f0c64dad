"""Cosmos's settings, files, prompts and solver."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from kinoloom.data.scene import Scene
from kinoloom.errors import InputError
from kinoloom.families.base import CODEC, TEXT, Encoder, EncoderSpec, Family, Job
from kinoloom.families.cosmos.stored import CAMERAS, VIEW_CHANNELS, Stored, branch_config, view_channels
from kinoloom.families.hub import component, read_config
from kinoloom.families.names import Named
from kinoloom.families.schedulers import unipc
from kinoloom.families.templates import diffusers_constant
from kinoloom.families.wan.names import vae_names
from kinoloom.families.wan.parts import Parts, PartSettings, stored_tensors
from kinoloom.families.wan_codec import wan_codec
from kinoloom.flow import Solver
from kinoloom.geometry import Geometry
from kinoloom.settings import Location, Probability

if TYPE_CHECKING:
    import torch

    from kinoloom.families.cosmos.network import CosmosNetwork

TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant who will provide prompts to an image generator.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n"
)
TEXT_TOKENS = 512
TOP_NOISE, BOTTOM_NOISE = 200.0, 0.01
"""The ends of the pipeline's schedule, as σ / (1 − σ)."""


class CosmosSettings(PartSettings):
    """Cosmos Transfer 2.5, or Predict 2.5 with a fresh control branch."""

    family: Literal["cosmos"]
    """The kind of model."""
    controlnet: Location | None = None
    """A safetensors file or a folder, to use in place of the control branch in `transformer` or under `path`."""
    controlnets: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], Location] = Field(default_factory=dict)
    """A branch for each of some controls, such as `{ depth = "depth.safetensors" }`. The rest use `controlnet`."""
    fresh_controlnet: bool = False
    """Start `controlnet` from the base's blocks even where the checkpoint has a branch."""
    trains: Literal["auto", "control", "base", "both"] = "auto"
    """What learns. `auto` is the control branch alone in a run that has the `control` task, and else the base."""
    cameras: NonNegativeInt = 0
    """For multiview, the cameras of the whole rig, such as 7. Each gets a learned embedding."""
    given_sigma: Probability = 0.1
    """The noise level that the network is told given frames have. Predict 2.5's pipeline uses 0.0001."""


class Cosmos(Family):
    settings_type = CosmosSettings
    usual_weights = "nvidia/Cosmos-Transfer2.5-2B@diffusers/general"
    tasks = ("t2v", "i2v", "control", "extend")
    geometry = Geometry(spatial=8, patch=2, fps=16, resolution=(1280, 704), frames=93)
    prompt_bytes = TEXT_TOKENS * 28 * 3584 * 2
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "train": {
            "learning_rate": 4e-5,
            "optimizer": "adamw",
            "weight_decay": 0.001,
            "warmup_steps": 100,
            "timesteps": "lognorm",
            "shift": 5.0,
            "checkpointing": "full",
        },
        "lora_train": {"learning_rate": 1e-4},
        "sampling": {
            "steps": 36,
            "guidance": 4.0,  # the pipeline's 3, which counts from the prompt's prediction and not the negative's
            "shift": 1.0,
            "negative_prompt": diffusers_constant("cosmos/pipeline_cosmos2_5_transfer.py", "DEFAULT_NEGATIVE_PROMPT"),
        },
    }

    def __init__(self, settings: CosmosSettings) -> None:
        super().__init__(settings)
        self.most_views = settings.cameras or 1
        self.parts = Parts(settings, ("transformer", "controlnet", "vae", "text_encoder"))
        for name, location in settings.controlnets.items():
            if not Path(location).exists():
                raise InputError(f"model.controlnets.{name} {location} does not exist; give a file or a folder.")
        if settings.controlnet and settings.fresh_controlnet:
            raise InputError("model.controlnet and model.fresh_controlnet are both set; leave one out.")

    def check(self, task: str, views: int = 1) -> None:
        if views > self.most_views:
            raise InputError(
                f"{views} views need an embedding each; set model.cameras to the cameras of the whole rig."
            )
        super().check(task, views)

    @cached_property
    def base(self) -> Stored:
        return Stored(self.parts.weights("transformer"))

    @cached_property
    def branches(self) -> dict[str, Stored | None]:
        """Each branch's weights, by its module's name. A fresh branch has none."""
        named = {f"controlnet_{name}": Path(path) for name, path in sorted(self.settings.controlnets.items())}
        paths = {"controlnet": self._controlnet(), **named}
        return {name: Stored(path, branch=True) if path else None for name, path in paths.items()}

    @cached_property
    def config(self) -> dict[str, Any]:
        """For diffusers' `CosmosTransformer3DModel`."""
        config, cameras = self.parts.transformer_config(), self.settings.cameras
        if not config.get("use_crossattn_projection") or config.get("extra_pos_embed_type"):
            file = self.parts.config_file("transformer")
            raise InputError(f"{file} is of a Cosmos from before 2.5, which reads T5; use Transfer or Predict 2.5.")
        stored, width = cameras, VIEW_CHANNELS if cameras else 0
        if self.settings.transformer or view_channels(config):  # otherwise the config says that it has no cameras
            stored, width = self.base.shapes.get(CAMERAS, (stored, width))
        if stored != cameras:
            raise InputError(f"{self.base.path} is a model of {stored} cameras; set model.cameras = {stored}.")
        return config | {"in_channels": config["out_channels"] + 1 + width}

    @property
    def heads(self) -> int:
        return self.config["num_attention_heads"]

    @property
    def channels(self) -> int:
        return self.config["out_channels"]

    def encoder(self, name: str) -> EncoderSpec:
        return {CODEC: self.codec, TEXT: self.text_encoder}[name]()

    def codec(self) -> EncoderSpec:
        weights, config = self.parts.weights("vae"), self.parts.config("vae", "AutoencoderKLWan")
        names = vae_names(config)
        return wan_codec(weights, config, self.settings.tile, lambda path: names.from_native(stored_tensors(path)))

    def text_encoder(self) -> EncoderSpec:
        parts = self.parts
        files = parts.weights("text_encoder"), parts.config_file("text_encoder"), component(parts.path, "tokenizer")

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.cosmos.encoder import Reason

            return Reason(files, device, dtype)

        return EncoderSpec(load, files, {"template": TEMPLATE, "tokens": TEXT_TOKENS})

    def prompt_jobs(self, scene: Scene, view: int) -> list[Job]:
        if 0 < self.settings.cameras <= (camera := scene.view_ids[view]):
            raise InputError(f"Camera {camera} has no embedding; set model.cameras to {camera + 1} or more.")
        if scene.given("reference"):
            raise InputError("The cosmos family has no encoder of an image context; turn control.image_context off.")
        return [Job(TEXT, text=scene.captions[view])]

    def network(self) -> "CosmosNetwork":
        from kinoloom.families.cosmos.network import CosmosNetwork

        branches = {name: branch_config(self.config, part) for name, part in self.branches.items()}
        return CosmosNetwork(self.config, branches, self.settings)

    def weights(self) -> Iterator[Named]:
        from accelerate import init_empty_weights

        from kinoloom.families.cosmos.starting import starting_weights

        with init_empty_weights(include_buffers=False):
            network = self.network()
        return starting_weights(network, self.base, self.branches)

    def solver(self, steps: int, shift: float, start: float = 1.0) -> Solver:
        """UniPC over Karras's levels of σ / (1 − σ), which a shift multiplies."""
        top = TOP_NOISE * shift if start == 1 else min(TOP_NOISE * shift, start / (1 - start))
        solver = unipc(steps, 1.0, use_karras_sigmas=True, sigma_max=top, sigma_min=min(BOTTOM_NOISE * shift, top / 2))
        solver.sigmas = solver.scheduler.sigmas[:-1].tolist()  # this pipeline does not round them
        return solver

    def _controlnet(self) -> Path | None:
        settings = self.settings
        if settings.controlnet or settings.fresh_controlnet:
            return self.parts.given.get("controlnet")
        if settings.transformer and Stored(self.base.path, branch=True).count("control_blocks"):
            return self.base.path
        if Path(settings.path).exists():
            present = Path(settings.path, "controlnet").exists()
        else:
            present = "controlnet" in read_config(component(settings.path, "model_index.json"))
        return self.parts.weights("controlnet") if present else None
