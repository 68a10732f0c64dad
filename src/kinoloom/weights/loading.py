"""A network is built with no storage, shaped and sharded, and only then filled, so no copy of it is ever held."""

from collections.abc import Iterable, Mapping

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from kinoloom.errors import InputError
from kinoloom.families.base import Family
from kinoloom.families.network import Network


def empty_network(family: Family) -> Network:
    with init_empty_weights(include_buffers=False):
        return family.network()


def named_weights(network: nn.Module) -> dict[str, nn.Parameter]:
    """Parameters under the names that we store, which do not depend on whether a layer has an adapter."""
    return {
        name.replace(".base_layer.", ".").replace(".default.", "."): weight
        for name, weight in network.named_parameters()
    }


def allocate(network: Network, device: torch.device) -> None:
    """Give the parameters storage. Buffers, such as rotary tables, keep the values that they were built with."""
    buffers = dict(network.named_buffers())
    network.to_empty(device=device)
    for name, buffer in network.named_buffers():
        buffer.copy_(buffers[name])


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def pour(weights: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], item: str) -> None:
    """Fill each of `weights`, or this rank's shard of it, from the tensor of its name. They must match one to one."""
    missing = dict(weights)
    unexpected = []
    for name, tensor in tensors:
        weight = missing.pop(name, None)
        if weight is None:
            unexpected.append(name)
            continue
        if tensor.shape != weight.shape:
            raise InputError(
                f"{item} holds {name} as {list(tensor.shape)}, but the model needs {list(weight.shape)}; "
                "check that the weights and the settings belong together."
            )
        if isinstance(weight, DTensor):
            tensor = distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
        local(weight).copy_(local(tensor))
    faults = [f"{verb} {_some(names)}" for verb, names in (("lacks", missing), ("has unexpected", unexpected)) if names]
    if faults:
        raise InputError(f"{item} {' and '.join(faults)}; check model.family, and that the weights are whole.")


def load_network(family: Family, device: torch.device) -> Network:
    """The family's own weights, whole and in float32."""
    network = empty_network(family)
    allocate(network, device)
    pour(named_weights(network), family.weights(), family.settings.path or family.settings.family)
    return network.eval()


def _some(names: Iterable[str]) -> str:
    first, *rest = names
    return ", ".join([first, *rest[:2]]) + (f" and {len(rest) - 2} more tensors" if len(rest) > 2 else "")
