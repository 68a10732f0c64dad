"""Writing safetensors files one tensor at a time. The library's own writer needs a file's tensors all at once."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from kinoloom.families.common.names import Named, some

_TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def write_tensor_files(
    layouts: Mapping[Path, Mapping[str, Tensor]], tensors: Iterable[Named], metadata: Mapping[str, str]
) -> None:
    """Write `tensors`, which may come in any order, each to the file whose layout names it.

    A layout's tensors give only shapes and types, so they may be on the meta device.
    """
    with ExitStack() as stack:
        slots: dict[str, tuple[BinaryIO, int, Tensor]] = {}
        for path, layout in layouts.items():
            file = stack.enter_context(path.open("wb"))
            header, offsets = _header(layout, metadata)
            file.write(header)
            slots |= {name: (file, len(header) + offset, layout[name]) for name, offset in offsets.items()}
        for name, tensor in tensors:
            target, start, like = slots.pop(name)
            if tensor.shape != like.shape:
                raise ValueError(f"{name} is {list(tensor.shape)}, but its place is for {list(like.shape)}")
            stored = torch.empty(like.shape, dtype=like.dtype).copy_(tensor.detach())
            target.seek(start)
            target.write(stored.flatten().view(torch.uint8).numpy().data)
    if slots:
        raise ValueError(f"{some(list(slots))} did not come to be written")


def _header(layout: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """A file's first bytes, and where each tensor begins after them. The widest types go first, so all are aligned."""
    entries, offsets, end = {}, {}, 0
    for name, like in sorted(layout.items(), key=lambda each: (-each[1].itemsize, each[0])):
        offsets[name], end = end, end + like.nbytes
        entries[name] = {"dtype": _TYPES[like.dtype], "shape": list(like.shape), "data_offsets": [offsets[name], end]}
    text = json.dumps({"__metadata__": dict(metadata), **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
