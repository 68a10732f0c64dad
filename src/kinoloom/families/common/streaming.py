"""Where an encoder's weights live: on the device, or in their mapped file, streamed a layer at a time."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoloom.core.machine import Machine
from kinoloom.families.common.names import Named
from kinoloom.io.tensors.quantized import Quantized, stored_bytes, values_on

_stream: ContextVar[bool | None] = ContextVar("stream", default=None)


@contextmanager
def streaming(choice: bool | None) -> Iterator[None]:
    """Set whether the encoders that load in this context are streamed.

    With None, those that would crowd the device are.
    """
    token = _stream.set(choice)
    try:
        yield
    finally:
        _stream.reset(token)


class Placeholders:
    """Lets transformers match a file's tensors to a model without copying them.

    In `state`, each matrix is one NaN with strides of zero. Its address later tells which of the file's it stood for.
    """

    def __init__(self, tensors: Iterable[Named], dtype: torch.dtype, always_float32: Collection[str] = ()) -> None:
        self.state: dict[str, Tensor] = {}
        self._stored: dict[int, Tensor] = {}
        for name, tensor in tensors:
            own = torch.float32 if set(name.split(".")) & set(always_float32) else dtype
            if tensor.ndim == 2 and tensor.is_floating_point():
                self.state[name] = _placeholder(tensor.shape, own, torch.device("cpu"))
                self._stored[self.state[name].data_ptr()] = tensor
            else:
                self.state[name] = tensor.to(own, copy=True)

    def fill(self, model: Any, device: torch.device) -> Any:
        """Give a model that was loaded from `state` its values. Quantized matrices stay quantized."""
        places = [
            (module, name, weight, self._stored[weight.data_ptr()])
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight.ndim == 2
        ]
        stream = _stream.get()
        if stream is None:
            taken = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
            sizes = {id(stored): stored_bytes(stored, weight.dtype) for _, _, weight, stored in places}
            stream = not Machine.of(device).holds_encoder(taken + sum(sizes.values()))
        loaded: dict[int, Tensor] = {}  # tied layers share one
        for module, name, weight, stored in places:
            if type(module) in _FORWARDS and (stream or isinstance(stored, Quantized)):
                kept = stored.moved(device) if isinstance(stored, Quantized) and not stream else stored
                module.forward = partial(_FORWARDS[type(module)], module, kept)
                value = _placeholder(weight.shape, weight.dtype, device)  # models ask it for their dtype and device
            elif (value := loaded.get(id(stored))) is None:  # type: ignore[assignment]
                value = loaded[id(stored)] = values_on(stored, device, weight.dtype)
            setattr(module, name, nn.Parameter(value, requires_grad=False))
        return model.to(device)


def _placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def _linear(layer: nn.Linear, stored: Tensor, x: Tensor) -> Tensor:
    return F.linear(x, values_on(stored, x.device, layer.weight.dtype), layer.bias)


def _embedding(layer: nn.Embedding, stored: Tensor, ids: Tensor) -> Tensor:
    """Look up embeddings in a mapped table, reading only the rows that are asked for."""
    rows = stored.index_select(0, ids.flatten().to(stored.device))
    return values_on(rows, ids.device, layer.weight.dtype).view(*ids.shape, -1)


_FORWARDS: dict[type, Any] = {nn.Linear: _linear, nn.Embedding: _embedding}
