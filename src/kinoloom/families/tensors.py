"""Reading a checkpoint's tensors for a module, with faults reported under the checkpoint's own names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from kinoloom.errors import InputError
from kinoloom.families.names import SAME, Named, Names
from kinoloom.families.weight_files import stored_tensors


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


def blank(build: Callable[[], Any]) -> Any:
    """A module whose parameters have no storage."""
    with init_empty_weights(include_buffers=False):
        return build()


def load_vae(
    vae_type: Any,
    config: Mapping[str, Any],
    weights: Path,
    device: torch.device,
    dtype: torch.dtype,
    names: Names = SAME,
    convert: Callable[[dict[str, torch.Tensor], Any], dict[str, torch.Tensor]] | None = None,
) -> Any:
    """One of diffusers' classes, whose buffers keep their precision. `convert` does what `names` cannot."""
    vae, stored = blank(lambda: vae_type.from_config(config)), dict(stored_tensors(weights))
    renamed = names.from_native((convert(stored, vae.config) if convert else stored).items())
    tensors = matched(vae, renamed, weights, names.used_by(stored))
    vae.load_state_dict({name: tensor.to(device, dtype) for name, tensor in tensors}, assign=True)
    return vae.to(device).eval()
