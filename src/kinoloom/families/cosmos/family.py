"""Cosmos's settings, files, prompts and solver."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from kinoloom.core.errors import InputError
from kinoloom.core.flow import Solver, shifted
from kinoloom.core.geometry import Geometry
from kinoloom.core.settings import LocationOrName
from kinoloom.core.settings.marks import ChangesStep, FixedForBranches
from kinoloom.data.specs import ConditionInput, VideoSpec
from kinoloom.families.base import CODEC, TEXT, Encoder, EncodeRequest, EncoderSpec, Noise, PromptLimit, Sources, Tables
from kinoloom.families.common.family import QWEN_PARAMETERS, VISION, Derive, ReleasedFamily, qwen_limit
from kinoloom.families.common.files import Shapes, read_config
from kinoloom.families.common.hub import is_hub_id
from kinoloom.families.common.literals import diffusers_constant
from kinoloom.families.common.names import Named
from kinoloom.families.common.parts import FIRST_PARTS, PartSettings, Pretrained, check_part
from kinoloom.families.common.shapes import qwen_config
from kinoloom.families.common.solvers import unipc
from kinoloom.families.cosmos.checkpoints import (
    CAMERAS,
    DRIVING_ROPE_SCALE,
    HINT_BLOCK,
    VIEW_CHANNELS,
    StoredWeights,
    branch_config,
    transformer_config,
    view_channels,
)
from kinoloom.families.cosmos.formats import cosmos_formats
from kinoloom.families.cosmos.names import reads_images
from kinoloom.families.formats import Formats
from kinoloom.families.tiling import CodecCost
from kinoloom.families.wan.configs import WAN_VAE, vae_config
from kinoloom.families.wan.costs import vae_cost
from kinoloom.families.wan.family import WAN_VAE_PARAMETERS, wan_codec

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Conditioning
    from kinoloom.families.cosmos.network import CosmosNetwork

TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant who will provide prompts to an image generator.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n"
)
TEXT_TOKENS, IMAGE_TOKENS = 512, 256
SIGLIP = "google/siglip2-so400m-patch16-naflex"
TOP_NOISE, BOTTOM_NOISE = 200.0, 0.01
"""The ends of diffusers' schedule, as σ / (1 − σ)."""

_TOP_LEVEL = 0.999
"""Where NVIDIA's schedule starts, before its shift."""
_POSITIONS = 128
"""The number of tokens along each axis that the rotary tables hold."""


class CosmosSettings(PartSettings):
    """Cosmos Transfer 2.5, or Predict 2.5 with a fresh control branch."""

    family: ChangesStep[Literal["cosmos"]]
    """The kind of model."""
    controlnet: LocationOrName | None = None
    """The control branch, in place of that in `transformer` or under `path`: a file, a folder or a Hub id."""
    controlnets: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], LocationOrName] = Field(default_factory=dict)
    """A branch for each of some controls, such as `{ depth = "depth.safetensors" }`. The rest use `controlnet`."""
    control_channels: ChangesStep[tuple[str, ...]] = ()
    """Controls that `controlnet` reads side by side in one pass, with zeros for any that a sample lacks."""
    fresh_controlnet: ChangesStep[bool] = False
    """Start `controlnet` from the base's blocks even where the checkpoint has a branch."""
    trains: FixedForBranches[Literal["auto", "controlnet", "base", "both"]] = "auto"
    """What learns. `auto` is `controlnet` in a run that has the `control` task, and else `base`."""
    camera_count: ChangesStep[NonNegativeInt] = 0
    """For multiview, how many cameras the whole rig has, such as 7. Each gets a learned embedding."""
    rope_scale: ChangesStep[tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None] = None
    """The stretch of the rotary tables in time, height and width. By default the model's own."""
    qk_norm_epsilon: ChangesStep[PositiveFloat] = 1e-6
    """The epsilon of attention's query and key norms. This is NVIDIA's, and diffusers has 1e-5."""
    clean_frame_sigma: ChangesStep[Literal["auto", "sample", "diffusers"]] = "auto"
    """The noise level told for clean frames: the `sample`'s own, or `diffusers`' fixed one. `auto` follows NVIDIA."""
    empty_prompt: ChangesStep[Literal["zeros", "encoded"]] = "zeros"
    """The embedding of a dropped or empty caption: `zeros`, as NVIDIA trains, or the empty string `encoded`."""
    image_context: ChangesStep[Literal["frozen", "trained", "off"]] = "frozen"
    """The layers that attend to an image context: `frozen`, `trained` in the base as in the branch, or left `off`."""
    image_encoder: LocationOrName | None = None
    """The image context's SigLIP 2: a file, a folder or a Hub id. By default that under `path`, or else Google's."""


class Cosmos(ReleasedFamily):
    name = "cosmos"
    settings_type = CosmosSettings
    usual_weights = "nvidia/Cosmos-Transfer2.5-2B@diffusers/general"
    part_names = (*ReleasedFamily.part_names, "controlnet", "image_encoder")
    classes = ("CosmosTransformer3DModel",)
    telltale_modules = ("patch_embed", "net", "t_embedding_norm")
    derivations: ClassVar[Mapping[str, Derive]] = {
        "transformer": transformer_config,
        "vae": vae_config,
        "text_encoder": qwen_config,
    }
    tasks = ("t2v", "i2v", "control", "extend")
    geometry = Geometry(spatial=8, patch=2, fps=16, resolution=(1280, 704), frames=93)
    guided_kinds = ("reference",)
    prompt_bytes = TEXT_TOKENS * 28 * 3584 * 2
    defaults: ClassVar[Tables] = {
        "cache": {"latents": "mean"},
        "train": {
            "learning_rate": 4.315e-5,
            "schedule": "linear",
            "final_rate_share": 0.4,
            "max_grad_norm": 0.1,
            "loss_divisor": "all",
            "clean_frames": [0.4, 0.4, 0.2],
            "caption_dropout": 0.2,
            "condition_dropout": {"reference": 0.5},
            "optimizer": "adamw",
            "weight_decay": 0.001,
            "warmup_steps": 100,
            "timesteps": "lognorm",
            "shift": 5.0,
        },
        "sampling": {
            "steps": 36,
            "guidance": 4.0,  # the pipeline's 3, which counts from the prompt's prediction and not the negative's
            "shift": 1.0,
            "negative_prompt": diffusers_constant("cosmos/pipeline_cosmos2_5_transfer.py", "DEFAULT_NEGATIVE_PROMPT"),
        },
    }
    lora_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4}
    first_defaults: ClassVar[Tables] = {
        "model": FIRST_PARTS
        | {"controlnet": None, "controlnets": {}, "fresh_controlnet": False, "trains": "auto", "camera_count": 0}
        | {"rope_scale": None, "clean_frame_sigma": "diffusers", "empty_prompt": "encoded"}
        | {"image_context": "frozen", "image_encoder": None, "qk_norm_epsilon": 1e-5, "control_channels": []},
        "train": {
            "optimizer": "adamw",
            "warmup_steps": 100,
            "learning_rate": 4e-5,
            "weight_decay": 0.001,
            "shift": 5.0,
        },
    }
    first_lora_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4}

    def __init__(self, settings: CosmosSettings, sources: Sources | None = None) -> None:
        super().__init__(settings, sources)
        self.most_views = settings.camera_count or 1
        for name, location in settings.controlnets.items():
            check_part(f"controlnets.{name}", location)
        if settings.controlnet and settings.fresh_controlnet:
            raise InputError("model.controlnet and model.fresh_controlnet are both set; leave one out.")

    def release_like(self, shapes: Shapes) -> str:
        """The Hub id of Transfer or of Predict. Only Transfer's base has an image context."""
        predict = shapes and not any("img_context_proj" in name for name in shapes)
        return "nvidia/Cosmos-Predict2.5-2B@diffusers/base/post-trained" if predict else self.usual_weights

    def outline(self, config: Mapping[str, Any]) -> Shapes:
        return {"img_context_proj" if config.get("img_context_dim_in") else "patch_embed": ()}

    @property
    def weights_on_disk(self) -> bool:
        return super().weights_on_disk and not any(map(self._remote_branch, self.branch_locations))

    def weight_files(self) -> list[Path]:
        return [stored.path for stored in (self.base, *self.branches.values()) if stored]

    def check(self, task: str, views: int = 1) -> None:
        if views > self.most_views:
            raise InputError(
                f"{views} views need an embedding each; set model.camera_count to the size of the whole rig."
            )
        super().check(task, views)

    @cached_property
    def base(self) -> StoredWeights:
        return self._stored(self.parts.weights("transformer"))

    def _stored(self, path: Path, *, branch: bool = False) -> StoredWeights:
        return StoredWeights(path, branch, images=self.settings.image_context != "off")

    @cached_property
    def branches(self) -> dict[str, StoredWeights | None]:
        """Each branch's weights, by its module's name. A fresh branch has none."""
        return {name: self._branch(name) for name in self.branch_locations}

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config for diffusers' `CosmosTransformer3DModel`."""
        config, cameras = self.part_config("transformer", self.classes[0]), self.settings.camera_count
        if not config.get("use_crossattn_projection") or config.get("extra_pos_embed_type"):
            file = self.parts.config_file("transformer")
            raise InputError(f"{file} is of a Cosmos from before 2.5, which reads T5; use Transfer or Predict 2.5.")
        stored, width = cameras, view_channels(config) or (VIEW_CHANNELS if cameras else 0)
        has_images, rope_scale = self.settings.image_context != "off", self.settings.rope_scale
        if (self.settings.transformer or view_channels(config)) and self.parts.on_disk("transformer"):
            stored, width = self.base.shapes.get(CAMERAS, (stored, width))
            has_images = any(map(reads_images, self.base.shapes))
            if CAMERAS in self.base.shapes and self._stored(self.base.path, branch=True).count(HINT_BLOCK):
                rope_scale = rope_scale or DRIVING_ROPE_SCALE
        if stored != cameras:
            raise InputError(f"{self.base.path} is a model of {stored} cameras; set model.camera_count = {stored}.")
        config = config | {"in_channels": config["out_channels"] + 1 + width}
        if config.get("img_context_dim_in") and not has_images:
            config["img_context_dim_in"] = None
        if self.settings.image_context == "trained":
            self._need_image_layers(config, "leave model.image_context out")
        return config | ({"rope_scale": list(rope_scale)} if rope_scale else {})

    def _need_image_layers(self, config: Mapping[str, Any], remedy: str) -> None:
        if not config.get("img_context_dim_in"):
            off = self.settings.image_context == "off"
            cause = 'model.image_context is "off"' if off else f"{self.settings.base_model} has no image context"
            raise InputError(f"{cause}; {remedy}, or use the layers of one of NVIDIA's general Transfer models.")

    @property
    def heads(self) -> int:
        return self.config["num_attention_heads"]

    @property
    def channels(self) -> int:
        return self.config["out_channels"]

    def encoder_parts(self) -> dict[str, dict[str, int]]:
        vision = {VISION: {"image_encoder": 427_888_064}} if self.config.get("img_context_dim_in") else {}
        return {CODEC: {"vae": WAN_VAE_PARAMETERS}, TEXT: {"text_encoder": QWEN_PARAMETERS}} | vision

    def codec(self) -> EncoderSpec:
        return wan_codec(self.parts, self.part_config("vae", WAN_VAE))

    def codec_cost(self) -> CodecCost:
        return replace(vae_cost(self.part_config("vae", WAN_VAE)), dtype="bfloat16")

    def text_encoder(self) -> EncoderSpec:
        reason = self.qwen()

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.cosmos.encoders import TextEncoder

            return TextEncoder(reason, device, dtype)

        return EncoderSpec(load, reason.files, {"template": TEMPLATE, "tokens": TEXT_TOKENS})

    def image_encoder(self) -> EncoderSpec:
        name, parts = "image_encoder", self.parts
        location = parts.location(name) or (parts.path if parts.model.on_disk(f"{name}/config.json") else SIGLIP)
        weights = parts.at(location, name)
        config = parts.config_at(location, name) or parts.repository(SIGLIP).need("config.json")

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.cosmos.encoders import ImageEncoder

            return ImageEncoder(Pretrained(weights, config, weights), device, dtype)

        return EncoderSpec(load, (weights, config))

    def prompt_limit(self) -> PromptLimit:
        return qwen_limit(self.qwen(), TEXT_TOKENS, TEMPLATE.format)

    def prompt_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        self.check_reach(spec, _POSITIONS)
        if 0 < self.settings.camera_count <= (camera := spec.view_ids[view]):
            raise InputError(f"Camera {camera} has no embedding; set model.camera_count to {camera + 1} or more.")
        zeroed = self.settings.empty_prompt == "zeros" and not any(spec.captions)
        text = [] if zeroed else [EncodeRequest(TEXT, text=spec.captions[view])]
        return text + self._image_requests(spec, view)

    def _image_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        """The image context. NVIDIA drops one in training by making it grey, and samples without one on zeros."""
        references = spec.of_kind("reference")
        if not references and "reference" not in spec.dropped:
            return []
        self._need_image_layers(self.config, "give no reference and turn control.image_context off")
        if len(references) > 1:
            raise InputError(f"Cosmos takes one image context, not {len(references)}; give one reference.")
        if references:
            return [EncodeRequest(VISION, (references[0].slices[view],))]
        return [EncodeRequest(VISION, options={"grey": spec.size})]

    def condition_requests(self, spec: VideoSpec) -> list[tuple[ConditionInput, list[EncodeRequest]]]:
        """Every input but the image context, which the VAE does not see."""
        return [pair for pair in super().condition_requests(spec) if pair[0].kind != "reference"]

    def network(self) -> "CosmosNetwork":
        from kinoloom.families.cosmos.network import CosmosNetwork

        branches = {name: self.config_of_branch(name) for name in self.branch_locations}
        return CosmosNetwork(self.config, branches, self.settings)

    def probe(self, network: Any, latents: "torch.Tensor", noise: Noise) -> "Conditioning":
        from kinoloom.families.batch import Condition, Conditioning

        config = network.transformer.config
        embeddings = {"text": noise(4, config.crossattn_proj_in_channels)}
        if self.settings.image_context == "trained":
            embeddings["image"] = noise(IMAGE_TOKENS, config.img_context_dim_in)
        usual = next(iter(self.settings.control_channels), "controlnet")
        names = (usual if name == "controlnet" else name for name in self._controls.values())
        controls = tuple(Condition("aligned", name, noise(*latents.shape)) for name in names)
        return Conditioning("control", (embeddings,), controls)

    def export_formats(self) -> Formats:
        multiview = bool(self.settings.camera_count)
        return cosmos_formats(self.config, self._controls, self.config_of_branch, multiview=multiview)

    @property
    def _controls(self) -> dict[str, str]:
        """The name of the control that each branch takes."""
        return {branch: branch.removeprefix("controlnet_") for branch in self.branch_locations}

    @classmethod
    def rig_settings(cls, cameras: int) -> dict[str, Any]:
        return {"camera_count": cameras}

    def weights(self) -> Iterator[Named]:
        from kinoloom.families.common.modules import blank
        from kinoloom.families.cosmos.starting import starting_weights

        return starting_weights(blank(self.network), self.base, self.branches)

    def sampling_defaults(self) -> dict[str, Any]:
        """NVIDIA's own sampling values, where `defaults` are those of diffusers' pipeline."""
        return {} if self.early_run else {"steps": 35, "shift": 5.0}

    def solver(self, steps: int, shift: float, start: float = 1.0) -> Solver:
        """UniPC over shifted levels, as NVIDIA samples, or with no shift over Karras's, as diffusers does.

        An early run has Karras's at any shift, which multiplies their σ / (1 − σ).
        """
        if shift != 1 and not self.early_run:
            solver, top = unipc(steps, shift), min(shifted(start, 1 / shift), _TOP_LEVEL)
            levels = [shifted(top * (1 - index / steps), shift) for index in range(steps + 1)]
            solver.scheduler.sigmas = solver.scheduler.sigmas.new_tensor(levels)
            solver.sigmas = [int(1000 * level) / 1000 for level in levels[:-1]] if start == 1 else levels[:-1]
            return solver
        top = TOP_NOISE * shift if start == 1 else min(TOP_NOISE * shift, start / (1 - start))
        solver = unipc(steps, 1.0, use_karras_sigmas=True, sigma_max=top, sigma_min=min(BOTTOM_NOISE * shift, top / 2))
        solver.sigmas = solver.scheduler.sigmas[:-1].tolist()  # this pipeline does not round them
        return solver

    @property
    def branch_locations(self) -> dict[str, str | None]:
        """The location that the recipe gives each branch, by its module's name."""
        named = {f"controlnet_{name}": location for name, location in sorted(self.settings.controlnets.items())}
        return {"controlnet": self.settings.controlnet, **named}

    def _branch(self, name: str) -> StoredWeights | None:
        location = self.branch_locations[name]
        path = self.parts.at(location, "controlnet") if location else self._in_base() or self._under_path("controlnet")
        return self._stored(path, branch=True) if path else None

    def _in_base(self) -> Path | None:
        """The transformer's own file, if it also holds the branch."""
        if self.settings.fresh_controlnet or not self.settings.transformer:
            return None
        base = self.parts.on_disk("transformer") if self.parts.own_config("transformer") else self.base.path
        return base if base and StoredWeights(base, branch=True).count("control_blocks") else None

    def _under_path(self, name: str) -> Path | None:
        return None if self.settings.fresh_controlnet or self.derives else self.parts.model.find(name)

    def _remote_branch(self, name: str) -> Path | None:
        """The config of a branch whose weights have not been downloaded."""
        if location := self.branch_locations[name]:
            config = self.parts.config_at(location, "controlnet")
        else:
            config = None if self._in_base() else self._under_path("controlnet/config.json")
        is_remote = config and is_hub_id(location or self.parts.path) and not any(config.parent.glob("*.safetensors"))
        return config if is_remote else None

    def config_of_branch(self, name: str) -> dict[str, Any]:
        """The config for diffusers' `CosmosControlNetModel`.

        A branch that states its depth is not downloaded for this.
        """
        if (file := self._remote_branch(name)) and (blocks := read_config(file).get("n_controlnet_blocks")):
            return branch_config(self.config, None) | {"n_controlnet_blocks": blocks}
        return branch_config(self.config, self._branch(name))
