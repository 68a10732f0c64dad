"""Building a module with no storage, and checking a checkpoint's tensors against it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.families.common.files import read_weights
from kinoloom.families.common.names import Named, Names, some
from kinoloom.io.tensors.quantized import values_on

Module = TypeVar("Module", bound=nn.Module)


def blank(build: Callable[[], Module]) -> Module:
    """A module whose parameters have no storage. Its buffers, such as rotary tables, have their values."""
    with init_empty_weights(include_buffers=False):
        return build()


def matched(
    weights: Mapping[str, Tensor], tensors: Iterable[Named], item: Path | str, stored_as: Callable[[str], str] = str
) -> Iterator[Named]:
    """Yield the tensors of `item`, checking that there is one for each of `weights`. Faults use the stored names."""
    needed = {name: weight.shape for name, weight in weights.items()}
    advice = "check model.family, and that the weights are whole and belong with their config"
    for name, tensor in tensors:
        if name not in needed:
            raise InputError(f"{item} has the unexpected tensor {stored_as(name)}; {advice}.")
        if tensor.shape != (shape := needed.pop(name)):
            raise InputError(f"{item} holds {stored_as(name)} as {list(tensor.shape)}, not {list(shape)}; {advice}.")
        yield name, tensor
    if missing := list(dict.fromkeys(map(stored_as, needed))):
        raise InputError(f"{item} lacks {some(missing)}; {advice}.")


def load_vae(
    vae_type: Any, config: Mapping[str, Any], file: Path, names: Names, device: torch.device, dtype: torch.dtype
) -> Any:
    """Load a VAE of one of diffusers' classes. Its buffers keep their precision."""
    vae, stored = blank(lambda: vae_type.from_config(config)), dict(read_weights(file))
    # Other programs have convolutions of one pixel where diffusers has linear layers.
    linear = {f"{name}.weight" for name, module in vae.named_modules() if isinstance(module, nn.Linear)}
    renamed = ((name, each.flatten(1) if name in linear else each) for name, each in names.from_native(stored.items()))
    tensors = matched(vae.state_dict(), renamed, file, names.used_by(stored))
    vae.load_state_dict({name: values_on(tensor, device, dtype) for name, tensor in tensors}, assign=True)
    return vae.to(device).eval()
