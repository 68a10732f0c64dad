"""Files of weights that are nearly all holes: they take a few megabytes of disk, and read as zeros."""

import json
import zlib
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

Tensors = Mapping[str, Tensor]
"""Tensors on the meta device. Only their shapes and dtypes count."""

_CODES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3"}


def write_json(file: Path, values: Mapping) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(values))
    return file


def write_file(file: Path, tensors: Tensors, **metadata: str) -> Path:
    """A safetensors file. Each tensor starts with one small value of its own, so that no two files are alike."""
    offsets = [0, *accumulate(tensor.nbytes for tensor in tensors.values())]
    entries = {
        name: {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets[place : place + 2]}
        for place, (name, tensor) in enumerate(tensors.items())
    }
    header = json.dumps(entries | ({"__metadata__": metadata} if metadata else {})).encode()
    header += b" " * (-len(header) % 8)
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as out:
        start = out.write(len(header).to_bytes(8, "little") + header)
        out.truncate(start + offsets[-1])
        for (name, tensor), offset in zip(tensors.items(), offsets, strict=False):
            value = (1 + zlib.crc32(f"{file.parent.name}/{file.name}/{name}".encode()) % 15) / 64
            out.seek(start + offset)
            out.write(torch.tensor([value]).to(tensor.dtype).view(torch.uint8).numpy())
    return file


def write_shards(folder: Path, tensors: Tensors, count: int = 1, stem: str = "diffusion_pytorch_model") -> Path:
    """A folder of `count` safetensors files, with their index if there are several."""
    if count == 1:
        return write_file(folder / f"{stem}.safetensors", tensors).parent
    files = {
        name: f"{stem}-{place * count // len(tensors) + 1:05d}-of-{count:05d}.safetensors"
        for place, name in enumerate(tensors)
    }
    for file in set(files.values()):
        write_file(folder / file, {name: tensor for name, tensor in tensors.items() if files[name] == file})
    return write_json(folder / f"{stem}.safetensors.index.json", {"weight_map": files}).parent


def write_pickle(file: Path, tensors: Tensors) -> Path:
    """What `torch.save` writes."""
    with FakeTensorMode():
        fakes = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    file.parent.mkdir(parents=True, exist_ok=True)
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(fakes, file)
    return file
