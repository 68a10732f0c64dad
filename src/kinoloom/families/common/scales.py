"""What the notes and scales in a ComfyUI file say about its 8-bit weights. What they do not explain is refused."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.io.tensors.quantized import Quantized, Scaled

_FORMATS = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2, "int8_tensorwise": torch.int8}
_HARMLESS = {"format", "full_precision_matrix_mult", "per_row", "convrot_groupsize"}
"""The keys of a layer's note that do not change what its quantized values mean."""
_UNKNOWN_SCALE = re.compile(r"\.(?!input_scale$|scale_input$)\w*scale\w*$")
"""Such as `weight_scale_inv`. A scale for a layer's input does not change what its weight means."""
_REMEDY = "use weights in 16 bits, scaled fp8, scaled int8 or GGUF"


def with_scales(
    file: Path, tensors: Mapping[str, Tensor], headers: Iterable[Mapping[str, str]]
) -> Iterator[tuple[str, Tensor]]:
    """The file's tensors, with each 8-bit matrix as a `Quantized`. Any other scaled tensor is multiplied out."""
    listed = {
        name.removeprefix("model.diffusion_model."): note
        for header in headers
        for name, note in _parsed(file, header.get("_quantization_metadata", "{}")).get("layers", {}).items()
    }
    unknown_scales = {name.rpartition(".")[0]: name for name in tensors if _UNKNOWN_SCALE.search(name)}
    for name, tensor in tensors.items():
        layer, _, kind = name.rpartition(".")
        if kind == "weight":
            own = tensors.get(f"{layer}.comfy_quant")
            note = listed.get(layer.removeprefix("model.diffusion_model."))
            note = note if own is None else _parsed(file, own.numpy().tobytes())
            scale = tensors.get(f"{layer}.weight_scale", tensors.get(f"{layer}.scale_weight"))
            if scale is None and tensor.itemsize == 1 and layer in unknown_scales:
                raise InputError(
                    f"{file} scales {name} by {unknown_scales[layer]}, which cannot be decoded; {_REMEDY}."
                )
            tensor = _weight(file, name, _as_noted(file, name, tensor, note), scale)
        yield name, tensor


def _parsed(file: Path, note: str | bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(note))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} has a damaged note on its quantization; download it again.") from error


def _as_noted(file: Path, name: str, codes: Tensor, note: Any) -> Tensor:
    """The codes in the type that their note names. fp8 may be stored as plain bytes."""
    if note is None:
        return codes
    note = note if isinstance(note, dict) else {"format": note}
    dtype = _FORMATS.get(str(note.get("format")))
    more = [key for key, value in note.items() if value and key not in _HARMLESS]
    if dtype is None or more:
        how = " with ".join([str(note.get("format")), *more])
        raise InputError(f"{file} holds {name} as {how}, which cannot be decoded; {_REMEDY}.")
    if codes.dtype != dtype and (codes.dtype != torch.uint8 or not dtype.is_floating_point):
        raise InputError(f"{file} holds {name} as {codes.dtype}, but notes it as {note['format']}; {_REMEDY}.")
    return codes.view(dtype)


def _weight(file: Path, name: str, codes: Tensor, scale: Tensor | None) -> Tensor:
    if not codes.is_floating_point() and (codes.dtype != torch.int8 or scale is None):
        raise InputError(f"{file} holds {name} as {codes.dtype}, with nothing to say what that stands for; {_REMEDY}.")
    if scale is not None and scale.numel() != 1 and (scale.numel(), len(scale)) != (len(codes),) * 2:
        raise InputError(f"{file} has several scales for each row of {name}; {_REMEDY}.")
    if codes.ndim == 2 and codes.itemsize == 1:
        scale = torch.ones(1) if scale is None else scale
        return Quantized(Scaled(codes.dtype), codes, scale.float().reshape(-1, 1).expand(len(codes), 1), codes.shape[1])
    return codes if scale is None else codes.float() * scale.float().reshape(-1, *[1] * (codes.ndim - 1))
