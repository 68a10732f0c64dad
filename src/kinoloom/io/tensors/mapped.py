"""Tensors as read-only views of a mapped file.

The system reads their pages when they are used and drops them when memory is short, so a file may be larger than RAM.
torch and safetensors map files as writable, which counts in full against host memory. Never write to these views.
"""

import io
import json
import math
import mmap
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kinoloom.core.errors import InputError

if TYPE_CHECKING:
    import torch

_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
}


def map_file(file: Path) -> mmap.mmap:
    with file.open("rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)


def view(buffer: Any, offset: int, shape: Sequence[int], dtype: "torch.dtype") -> "torch.Tensor":
    """The tensor that begins `offset` bytes into `buffer`, which it keeps alive."""
    import torch

    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)
    with warnings.catch_warnings(action="ignore"):  # that the buffer is not writable
        data = torch.frombuffer(buffer, dtype=torch.uint8, count=size, offset=offset)
    aligned = data.clone() if data.data_ptr() % dtype.itemsize else data
    return aligned.view(dtype).view(tuple(shape))


def is_mapped(tensor: "torch.Tensor") -> bool:
    """Whether a tensor borrows its memory, as a view of a file does, so that holding it costs none."""
    return not tensor.untyped_storage().resizable()


class Safetensors:
    """One safetensors file. Only reading a tensor needs torch."""

    def __init__(self, file: Path) -> None:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(file, "numpy") as checked:  # it holds the header against the file's size
                self.metadata: dict[str, str] = checked.metadata() or {}
            self._mapped = map_file(file)
        except (SafetensorError, OSError) as error:
            raise InputError(f"{file} is not a whole safetensors file ({error}); download it again.") from error
        self.file, self._start = file, 8 + int.from_bytes(self._mapped[:8], "little")
        header = json.loads(self._mapped[8 : self._start])
        self._entries = {name: header[name] for name in sorted(header) if name != "__metadata__"}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(entry["shape"]) for name, entry in self._entries.items()}

    def tensors(self) -> Iterator[tuple[str, "torch.Tensor"]]:
        import torch

        for name, entry in self._entries.items():
            if entry["dtype"] not in _DTYPES:
                raise InputError(f"{self.file} holds {name} as {entry['dtype']}; use weights in 16 bits, fp8 or GGUF.")
            dtype = getattr(torch, _DTYPES[entry["dtype"]])
            yield name, view(self._mapped, self._start + entry["data_offsets"][0], entry["shape"], dtype)


def unpickle(file: Path) -> Iterator[tuple[str, "torch.Tensor"]]:
    """The tensors that `torch.save` wrote. `weights_only` builds nothing but these, so the file runs no code."""
    import torch

    try:
        zipped = zipfile.is_zipfile(file)  # the format from before 2020 cannot be mapped
        with torch.serialization.safe_globals([io.BytesIO]):  # NVIDIA's kernels keep their state in these
            stored = torch.load(file, map_location="meta" if zipped else "cpu", weights_only=True)
        for wrapper in ("model", "module", "state_dict"):
            if isinstance(stored, dict) and isinstance(stored.get(wrapper), dict):
                stored = stored[wrapper]
        if not isinstance(stored, dict):
            raise InputError(f"{file} holds no named tensors; give a model's weights.")
        mapped = map_file(file)
        tensors = {str(name): value.detach() for name, value in stored.items() if isinstance(value, torch.Tensor)}
        return iter([(name, _located(mapped, each) if zipped else each) for name, each in tensors.items()])
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{file} is damaged, or holds objects that only running its code would restore; "
            "download it again, or use a safetensors file."
        ) from error


def _located(mapped: mmap.mmap, empty: "torch.Tensor") -> "torch.Tensor":
    """The values of a tensor that was loaded without any. torch notes on its storage where in the file they are."""
    storage: Any = empty.untyped_storage()
    whole = view(mapped, storage._checkpoint_offset, [storage.nbytes() // empty.itemsize], empty.dtype)
    return whole.as_strided(empty.shape, empty.stride(), empty.storage_offset())
