"""Loading weights into a network that was built and sharded on the meta device, so no second copy is ever held."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from kinoloom.families.base import Family
from kinoloom.families.common.modules import blank, matched
from kinoloom.families.network import Network
from kinoloom.io.tensors.quantized import Quantized, values_on


def empty_network(family: Family) -> Network:
    """The family's network with its parameters on the meta device."""
    return blank(family.network)


def named_weights(network: nn.Module) -> dict[str, nn.Parameter]:
    """Parameters under the names that we store, which do not depend on whether a layer has an adapter."""
    return {_stored_name(name): weight for name, weight in network.named_parameters()}


def named_linears(network: nn.Module) -> dict[str, nn.Linear]:
    """Linear layers, under the stored names of their weights."""
    return {
        _stored_name(f"{name}.weight"): layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear)
    }


def _stored_name(name: str) -> str:
    return name.replace(".base_layer.", ".").replace(".default.", ".").removesuffix(".default")


def allocate(network: Network, device: torch.device) -> None:
    """Give the parameters storage. Buffers, such as rotary tables, keep the values that they were built with."""
    buffers = dict(network.named_buffers())
    network.to_empty(device=device)
    for name, buffer in network.named_buffers():
        buffer.copy_(buffers[name])


def local_shard(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def load_into(weights: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], item: str) -> None:
    """Fill each of `weights` from the tensor of its name. They must match one to one."""
    for name, tensor in matched(weights, tensors, item):
        fill(weights[name], tensor)


@torch.no_grad()
def fill(weight: Tensor, values: Tensor) -> None:
    """Copy full values into a weight, dequantizing them if needed. A DTensor takes only this rank's shard."""
    if isinstance(values, Quantized):
        values = values_on(values, weight.device, weight.dtype)
    if isinstance(weight, DTensor):
        values = distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)
    local_shard(weight).copy_(local_shard(values))
