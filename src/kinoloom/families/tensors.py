"""Reading a checkpoint's tensors for a module, with faults reported under the checkpoint's own names."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import nn

from kinoloom.errors import InputError
from kinoloom.families.names import Named


def matched(
    module: nn.Module, tensors: Iterable[Named], item: Path, stored_as: Callable[[str], str] = str
) -> Iterator[Named]:
    """Pass on the tensors, which must be exactly those of `module`."""
    needed = {name: weight.shape for name, weight in module.state_dict().items()}
    advice = "check model.family, and that the weights are whole and belong with their config"
    for name, tensor in tensors:
        if name not in needed:
            raise InputError(f"{item} has the unexpected tensor {stored_as(name)}; {advice}.")
        if tensor.shape != (shape := needed.pop(name)):
            raise InputError(f"{item} holds {stored_as(name)} as {list(tensor.shape)}, not {list(shape)}; {advice}.")
        yield name, tensor
    if missing := list(dict.fromkeys(map(stored_as, needed))):
        more = f" and {len(missing) - 3} more tensors" if len(missing) > 3 else ""
        raise InputError(f"{item} lacks {', '.join(missing[:3])}{more}; {advice}.")


def fill(module: nn.Module, tensors: Iterable[Named], device: torch.device, dtype: torch.dtype) -> None:
    """Make the tensors the weights of a module that was built without any. Its buffers keep their precision."""
    module.load_state_dict({name: tensor.to(device, dtype) for name, tensor in tensors}, assign=True)
    module.to(device).eval()
