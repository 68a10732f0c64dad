"""What the rest of the program knows of a model. Nothing here loads torch, so that a bad recipe fails at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from kinoloom.core.errors import InputError
from kinoloom.core.flow import Euler, Solver
from kinoloom.core.geometry import Geometry
from kinoloom.core.settings import LocationOrName, Settings
from kinoloom.core.settings.marks import ChangesStep
from kinoloom.core.tasks import Kind
from kinoloom.data.specs import ConditionInput, FrameSlice, Pixels, SoundSlice, VideoSpec
from kinoloom.families.formats import Formats
from kinoloom.families.tiling import CodecCost
from kinoloom.io.media.samples import Samples

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Conditioning
    from kinoloom.families.network import Network

CODEC = "vae"
"""The encoder of pixels to latents, which every family has."""
AUDIO_CODEC = "audio_vae"
"""The encoder of sound to latents, which a family has if its geometry has `audio`."""
CODECS = (CODEC, AUDIO_CODEC)
TEXT = "text"
"""The encoder of prompts, which every family has."""

Tensors = dict[str, "torch.Tensor"]
Noise = Callable[..., "torch.Tensor"]
"""Draws standard normal values of a shape, as in `noise(4, 96)`."""
Tables = Mapping[str, Mapping[str, Any]]
"""Values of a recipe, by table and key."""
Sources = Mapping[str, Any]
"""How a family resolved its files, as JSON values, such as the commit of each Hub id.

A family that is opened with this record resolves its files in the same way. The record is None for a new run, and empty
for one that began before runs recorded them.
"""


class ModelSettings(Settings):
    """The `[model]` table. A family adds its own keys."""

    family: ChangesStep[str]
    """The kind of model."""
    path: LocationOrName | None = None
    """Its weights: a folder, a Hub id, or an earlier run or one of its checkpoints."""

    tiles_vae: ClassVar[bool] = False
    """Whether the table has the key `vae_tile`, which is chosen for the machine where a recipe leaves it out."""

    @property
    def tile(self) -> int | None:
        """The value of `vae_tile`. None where it is not set, or the family has no such key."""
        return None

    @property
    def base_model(self) -> str:
        """The path, Hub id or name that best says which model this is, for an export's header."""
        return self.path or self.family


@dataclass(frozen=True)
class EncodeRequest:
    """One call of an encoder. With the encoder's weights, these fields are the whole cache key."""

    encoder: str
    slices: tuple[FrameSlice, ...] = ()
    text: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    sound: SoundSlice | None = None


class Encoder(Protocol):
    def __call__(self, request: EncodeRequest, pixels: list[Pixels]) -> Tensors:
        """Encode one request, from the pixels of its frame slices. Results have no batch axis and no spare padding."""


class Codec(Encoder, Protocol):
    """The VAE. It encodes a frame slice to the posterior's `mean` and `std`, each [C, F, H, W].

    Both are scaled as the network takes them.
    """

    def decode(self, latents: "torch.Tensor") -> Pixels: ...


class AudioCodec(Protocol):
    """The VAE of sound, with its vocoder if it needs one. `Geometry.audio` gives its rates and sizes."""

    def __call__(self, request: EncodeRequest, sounds: list[Samples]) -> Tensors:
        """Encode one waveform [channels, samples] to its latents' `mean`, [C, T], scaled as the network takes them."""

    def decode(self, latents: "torch.Tensor") -> Samples:
        """Latents [C, T] as a waveform [channels, samples]."""


class Predict(Protocol):
    def __call__(self, *, negative: bool = False, **options: Any) -> Tensors:
        """Run the network, under the prompt or the negative one, for each stream's float32 velocity.

        `options` go to `JointNetwork.forward_streams`.
        """


@dataclass(frozen=True)
class GuidanceStep:
    """One step of sampling, for which a family may run its network several times."""

    noisy: Tensors
    """Each stream's latents."""
    sigma: float
    scales: Mapping[str, float]
    """The scale of classifier-free guidance for each stream that is generated, and so for none that is given."""
    predict: Predict


@dataclass(frozen=True)
class EncoderSpec:
    """How to load an encoder, and what identifies it in cache keys without loading it."""

    load: Callable[["torch.device", "torch.dtype"], Encoder]
    files: tuple[Path, ...] = ()
    """Weights, configs and tokenizers, as files or folders. Their content goes into the key."""
    identity: Any = None
    """Whatever else shapes the result, such as a prompt template, as JSON values."""


@dataclass(frozen=True)
class PromptLimit:
    """How many tokens of a prompt a model reads. The rest is cut off."""

    tokens: int
    count: Callable[[str], int]
    """The tokens that a prompt needs. It loads a tokenizer when it is first called."""


@dataclass(frozen=True)
class Release:
    """One of a family's published models, with what `init` needs to know before it is downloaded."""

    weights: str
    """Its Hub id."""
    tasks: tuple[str, ...] = ("t2v",)
    geometry: Geometry | None = None
    """Where it is not the family's."""


class Family(ABC):
    """A kind of model, with one user's choice of weights. Making one is quick and loads nothing."""

    name: ClassVar[str]
    """The value of `model.family` that chooses it."""
    settings_type: ClassVar[type[ModelSettings]]
    """Its `[model]` table."""
    usual_weights: ClassVar[str | None] = None
    """The Hub id that `init` suggests. A family with none is small, and trains from scratch."""
    releases: ClassVar[Mapping[str, Release]] = {}
    """Its published models, by the names that `init --model` takes."""
    tasks: tuple[str, ...]
    """The tasks that the model can do, such as `t2v`."""
    geometry: Geometry
    """How its pixels map to latents, and its usual size, length and frame rate."""
    defaults: ClassVar[Tables] = {}
    """Values of recipe tables, such as `train` and `sampling`, that suit this family."""
    lora_defaults: ClassVar[Mapping[str, Any]] = {}
    """Values of `[train]` that replace those in `defaults` when a LoRA trains."""
    first_defaults: ClassVar[Tables] = {}
    """Defaults for a run that did not store its own, or began before a key existed. No value may ever change.

    A key that is added to `[model]` is added here, with the value that earlier runs had in effect.
    """
    first_lora_defaults: ClassVar[Mapping[str, Any]] = {}
    """Values of `[train]` that replace those in `first_defaults` when a LoRA trains."""
    most_views: int = 1
    """The most cameras in one sample."""
    guided_kinds: ClassVar[tuple[Kind, ...]] = ()
    """The kinds of condition that guidance strengthens with the prompt, as the negative prediction goes without."""
    prompt_bytes: int = 1_000_000
    """The rough size of one prompt's embeddings, for the forecasts of the cache and of memory."""
    audio_codec_bytes: int = 0
    """The most that the audio codec holds beside its weights as it works, for the forecast of memory."""
    experts: tuple[tuple[float, float], ...] = ((0.0, 1.0),)
    """The range of sigma that each expert serves. A batch stays within one."""
    boundary: float | None = None
    """The sigma from which the high-noise expert serves, in a model with two experts."""

    def __init__(self, settings: Any, sources: Sources | None = None) -> None:
        self.settings = settings

    @classmethod
    def rig_settings(cls, cameras: int) -> dict[str, Any]:
        """The values of `[model]` that let it tell a rig's cameras apart, for `init`. Empty if it needs none."""
        return {}

    @property
    def sources(self) -> Sources:
        """How the model's files have been resolved so far, for a run to record."""
        return {}

    @property
    def weights_on_disk(self) -> bool:
        """Whether `weights` reads files that are here already, so that looking through it downloads nothing."""
        return False

    def weight_files(self) -> list[Path]:
        """The files and folders that `weights` reads. While they are unchanged, its checksums are remembered."""
        return []

    def network_options(self) -> dict[str, Any]:
        """The JSON values that shape the network's output, beside its modules' configs. A checkpoint records them."""
        return {"boundary_ratio": self.boundary}

    def encoder_sizes(self) -> dict[str, int]:
        """The parameter count of each encoder that has weights, by its name. Nothing is loaded or downloaded."""
        return {}

    def check_weights(self) -> None:  # noqa: B027 (a family without files has nothing to check)
        """Fetch the files, and refuse any that is missing or misshapen, before time is spent on caching."""

    def unread_keys(self) -> dict[str, str]:
        """The keys of `[model]` that have no effect on this model, each with a cause such as "with one expert"."""
        return {}

    def check(self, task: str, views: int = 1) -> None:
        """Raise `InputError` unless the model can do `task` with so many views."""
        name = self.name
        if task not in self.tasks:
            raise InputError(f"This {name} model cannot do the task {task}; use one of {', '.join(self.tasks)}.")
        if views > self.most_views:
            raise InputError(f"This {name} model takes {self.most_views} view(s), not {views}; select fewer cameras.")

    @property
    @abstractmethod
    def heads(self) -> int:
        """The number of attention heads, which Ulysses sequence parallelism divides among ranks."""

    @property
    @abstractmethod
    def channels(self) -> int:
        """The number of channels in a latent."""

    @abstractmethod
    def encoder(self, name: str) -> EncoderSpec:
        """The encoder that an `EncodeRequest` calls `name`. Raises `InputError` if its files are missing."""

    @abstractmethod
    def prompt_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        """The encode requests for one view's prompt. Their results together become its `Conditioning.embeddings`."""

    def prompt_limit(self) -> PromptLimit | None:
        """Where prompts are cut, if they are, so that users can be told of long captions."""
        return None

    def amendment(self, request: EncodeRequest) -> str | None:
        """The name of a fix to the encoder that changed this request's result.

        Only such requests have it in their keys.
        """
        return None

    def latent_shape(self, spec: VideoSpec) -> tuple[int, ...]:
        """The shape of a video's latents, [V, C, F, H, W]."""
        width, height = self.geometry.latent_size(spec.size)
        return len(spec.captions), self.channels, self.geometry.latent_frames(spec.frames), height, width

    def codec_cost(self) -> CodecCost:
        """The VAE's memory needs, and the precision that the model's authors run it in."""
        return CodecCost()

    def latent_request(self, frame_slice: FrameSlice) -> EncodeRequest:
        """The VAE's encode request for a frame slice."""
        return EncodeRequest(CODEC, (frame_slice,))

    def sound_request(self, sound: SoundSlice) -> EncodeRequest:
        """The audio codec's encode request for a sound slice."""
        assert self.geometry.audio
        return EncodeRequest(AUDIO_CODEC, sound=sound.at(self.geometry.audio.rate, self.geometry.audio.channels))

    def audio_shape(self, spec: VideoSpec) -> tuple[int, int]:
        """The shape of the latents of a video's sound, [C, T]."""
        assert self.geometry.audio
        return self.geometry.audio.latent_channels, self.geometry.audio.tokens(spec.frames, spec.fps)

    def condition_requests(self, spec: VideoSpec) -> list[tuple[ConditionInput, list[EncodeRequest]]]:
        """Each input that becomes one of `Conditioning.conditions`, with the VAE's encode request for each view."""
        return [
            (condition, [self.latent_request(frame_slice) for frame_slice in condition.slices])
            for condition in spec.conditions
        ]

    @abstractmethod
    def network(self) -> "Network":
        """Build the network. The caller has arranged that its parameters go to the meta device."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, "torch.Tensor"]]:
        """The starting weights under the network's names, one at a time so that the whole is never in memory."""

    @abstractmethod
    def probe(self, network: Any, latents: "torch.Tensor", noise: Noise) -> "Conditioning":
        """Random conditioning for `latents` [V, C, F, H, W] that needs no encoder and reaches all of `network`.

        The memory forecast and the check of an export run the network on it. Where it has embeddings called `TEXT`,
        [tokens, width], the forecast lengthens them to `prompt_bytes`.
        """

    def export_formats(self) -> Formats:
        """How other programs store its weights. By default none does, and `export` says so."""
        return Formats({})

    def sampling_defaults(self) -> dict[str, Any]:
        """Values of `[sampling]` that these particular weights call for, over those in `defaults`."""
        return {}

    def solver(self, steps: int, shift: float, start: float = 1.0) -> Solver:
        """The ODE solver for sampling, which begins at the noise level `start`."""
        return Euler.spaced(steps, shift, start)

    def solver_for(self, tokens: int, steps: int, shift: float, start: float = 1.0) -> Solver:
        """`solver`, for a family whose schedule depends on the video's number of tokens. Each stream gets its own."""
        return self.solver(steps, shift, start)

    def guide(self, step: GuidanceStep) -> Tensors:
        """The velocity of each stream that is generated, by classifier-free guidance.

        Under FSDP every rank must run the network equally often, so only settings may decide on further passes.
        """
        velocities = step.predict()
        if all(scale == 1 for scale in step.scales.values()):
            return velocities
        negative = step.predict(negative=True)
        return {name: negative[name].lerp(velocities[name], scale) for name, scale in step.scales.items()}

    def think(self, spec: VideoSpec, pixels: Callable[[FrameSlice], Pixels], encoder: Encoder) -> str:
        """The prompt as expanded by the loaded text encoder, where that is a language model."""
        raise InputError(f"The {self.name} family has no thinking mode; sample without it.")
