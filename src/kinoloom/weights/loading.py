"""A network is built with no storage, shaped and sharded, and only then filled, so no copy of it is ever held."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from kinoloom.families.base import Family
from kinoloom.families.common.modules import blank, matched
from kinoloom.families.network import Network


def empty_network(family: Family) -> Network:
    return blank(family.network)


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
    for name, tensor in matched(weights, tensors, item):
        if isinstance(weight := weights[name], DTensor):
            tensor = distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
        local(weight).copy_(local(tensor))
