"""LTX-2's weights in other programs. ComfyUI keeps Lightricks' names."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from kinoloom.families.common.files import read_weights
from kinoloom.families.formats import Companions, Dialect, Formats
from kinoloom.families.ltx2.files import StoredPart
from kinoloom.families.ltx2.names import BESIDE_TRANSFORMER, LORA_LAYERS, TRANSFORMER

_PREFIX = "model.diffusion_model."
_DOWNSCALE_KEYS = ("reference_downscale_factor", "reference_spatial_scale_factor")
_NEEDS_A_BASE = (
    "its whole weights go into a copy of Lightricks' file, so give that as model.transformer, or use --format diffusers"
)


def ltx2_formats(base: Path | None, downscale: int) -> Formats:
    """The export formats. `base` is the transformer's weights, if they are on disk."""
    metadata = dict.fromkeys(_DOWNSCALE_KEYS, str(downscale)) if downscale > 1 else {}
    own = Dialect(TRANSFORMER, _PREFIX, metadata=metadata)
    if base and "config" in StoredPart("transformer", base).header():
        own = replace(own, companions=partial(_companions, base))
    else:  # no adapter has this tensor, so only whole weights are refused
        own = replace(own, lacks=("transformer.scale_shift_table",), remedy=_NEEDS_A_BASE)
    return Formats(
        {"diffusers": Dialect(metadata=metadata), "comfyui": own, "native": replace(own, renamed=LORA_LAYERS)}
    )


def _companions(base: Path) -> Companions:
    """The other parts in one of Lightricks' files, and its header, from which programs read the architecture."""
    tensors = {
        _PREFIX + name if "_embeddings_connector." in name else name: tensor
        for name, tensor in read_weights(base)
        if name.startswith(BESIDE_TRANSFORMER)
    }
    header = StoredPart("transformer", base).header()
    return Companions(tensors, {key: value for key, value in header.items() if key != "_quantization_metadata"})
