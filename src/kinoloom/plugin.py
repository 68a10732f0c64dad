"""All that another package needs to add a family, a format, a window mode or an objective.

| Subclass     | And name it in the entry point group |
|--------------|--------------------------------------|
| `Family`     | `kinoloom.families`                  |
| `Format`     | `kinoloom.formats`                   |
| `WindowMode` | `kinoloom.window_modes`              |
| `Objective`  | `kinoloom.objectives`                |

The names that need torch load when first used, so a plugin does not slow `kinoloom scan` or a recipe's refusal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kinoloom.core.errors import InputError
from kinoloom.core.flow import Euler, Solver, add_noise, velocity
from kinoloom.core.geometry import AudioGeometry, Geometry
from kinoloom.core.settings import Folder, Location, LocationOrName
from kinoloom.core.settings.marks import ChangesStep, KeepsStep, OnlyLocation
from kinoloom.core.tasks import AUDIO, VIDEO
from kinoloom.data.formats.base import FileFormat, Format, Latents, Part
from kinoloom.data.index.clip import Caption, Clip, Stream, rejection
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings
from kinoloom.data.specs import ConditionInput, FrameSlice, Pixels, VideoSpec
from kinoloom.data.windows.mode import Placement, WindowMode
from kinoloom.data.windows.spans import Span, Spans
from kinoloom.engine.training.objectives.base import Objective, loss_name
from kinoloom.engine.training.objectives.flow_matching import FlowMatching
from kinoloom.families.base import (
    AUDIO_CODEC,
    CODEC,
    TEXT,
    AudioCodec,
    Codec,
    Encoder,
    EncodeRequest,
    EncoderSpec,
    Family,
    GuidanceStep,
    ModelSettings,
    Noise,
    PromptLimit,
    Release,
    Sources,
    Tables,
    Tensors,
)
from kinoloom.families.common.names import Names
from kinoloom.families.formats import Dialect, Formats
from kinoloom.families.tiling import CodecCost
from kinoloom.io.text import read_text

if TYPE_CHECKING:
    from kinoloom.families.attention import SelfAttention, attend
    from kinoloom.families.batch import Batch, Condition, Conditioning, LatentStream
    from kinoloom.families.common.codec import VaeCodec, to_pixels, to_tensor
    from kinoloom.families.network import JointNetwork, Network, inject_frames

__all__ = [
    "AUDIO",
    "AUDIO_CODEC",
    "CODEC",
    "TEXT",
    "VIDEO",
    "AudioCodec",
    "AudioGeometry",
    "Batch",
    "Caption",
    "ChangesStep",
    "Clip",
    "Codec",
    "CodecCost",
    "Condition",
    "ConditionInput",
    "Conditioning",
    "DataSettings",
    "Dialect",
    "EncodeRequest",
    "Encoder",
    "EncoderSpec",
    "Euler",
    "Family",
    "FileFormat",
    "FlowMatching",
    "Folder",
    "Format",
    "Formats",
    "FrameSlice",
    "Geometry",
    "GuidanceStep",
    "Index",
    "InputError",
    "JointNetwork",
    "KeepsStep",
    "LatentStream",
    "Latents",
    "Location",
    "LocationOrName",
    "ModelSettings",
    "Names",
    "Network",
    "Noise",
    "Objective",
    "OnlyLocation",
    "Part",
    "Pixels",
    "Placement",
    "PromptLimit",
    "Release",
    "Scanner",
    "SelfAttention",
    "Solver",
    "Sources",
    "Span",
    "Spans",
    "Stream",
    "Tables",
    "Tensors",
    "VaeCodec",
    "VideoSpec",
    "WindowMode",
    "add_noise",
    "attend",
    "inject_frames",
    "loss_name",
    "read_text",
    "rejection",
    "to_pixels",
    "to_tensor",
    "velocity",
]

_NEED_TORCH = ("attention", "batch", "common.codec", "network")
"""The modules of `families` that hold the names which are not imported above."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"kinoloom.families.{module}") for module in _NEED_TORCH)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
