"""Other adapters, stacked on a loaded network for as long as it samples."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from kinoloom.engine.weights.adapter_files import AdapterReader
from kinoloom.engine.weights.beside import run_beside
from kinoloom.engine.weights.loading import fill, local_shard, named_linears, named_weights
from kinoloom.engine.weights.settings import StackedLora
from kinoloom.engine.weights.updates import Update
from kinoloom.families.base import Family
from kinoloom.io.console import say

Stack = Sequence[tuple[str, Update]]
"""Updates by the name of their weight, in the order in which they apply."""


def read_stack(loras: Sequence[StackedLora], family: Family, *, announce: bool = False) -> Stack:
    """The updates in some adapters' files, which stay mapped. With `announce`, say what goes where."""
    if not loras:
        return ()
    reader, stack = AdapterReader(family), list[tuple[str, Update]]()
    for lora in loras:
        for file in reader.read(lora.path, lora.expert):
            if announce:
                say(f"Stacking at strength {lora.strength:g}: {file.summary}")
            if lora.strength:
                loaded = (name for name in file.updates if name.partition(".")[0] not in reader.formats.absent)
                stack += [(name, replace(file.updates[name], strength=lora.strength)) for name in loaded]
    return stack


@contextmanager
def stacked(network: nn.Module, stack: Stack) -> Iterator[None]:
    """Apply `stack` to a network, which may be swapped, quantized or sharded, and then restore it bit for bit.

    A linear layer's update runs beside it. Other weights, such as biases and norms, are small: they are changed in
    place, and copied back.
    """
    with ExitStack() as undo:
        if stack:
            undo.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled block would not notice the hooks
            _reshard(network)
            undo.callback(_reshard, network)
            linears, weights = named_linears(network), named_weights(network)
            for name, update in stack:
                if name in linears:
                    undo.enter_context(run_beside(network.get_submodule(name.removesuffix(".weight")), update))
                else:
                    _add(weights[name], update, undo)
        yield


def _add(weight: Tensor, update: Update, undo: ExitStack) -> None:
    change = torch.empty_like(weight.detach(), dtype=torch.float32)
    fill(change, update.folded().product())
    values = local_shard(weight.detach())
    undo.callback(values.copy_, values.clone())
    values.add_(local_shard(change))


def _reshard(network: nn.Module) -> None:
    """Drop what FSDP has gathered, so that the next forward pass gathers the weights as they are then."""
    for module in network.modules():
        getattr(module, "reshard", lambda: None)()
