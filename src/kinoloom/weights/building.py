"""A family's network, ready to train or to sample."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from kinoloom.families.base import Family
from kinoloom.families.network import Network
from kinoloom.parallel.apply import Checkpointing, parallelize
from kinoloom.parallel.world import World
from kinoloom.weights.adapter import add_adapter, initial_adapter
from kinoloom.weights.layers import DOWN, UP, Layer, stack
from kinoloom.weights.loading import allocate, empty_network, named_weights, pour
from kinoloom.weights.settings import LoraSettings


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return getattr(torch, precision)


def trainable_network(family: Family, tasks: Collection[str], lora: LoraSettings | None, dtype: torch.dtype) -> Network:
    """The network with no storage yet, and with all frozen that is not to be trained."""
    network = empty_network(family)
    for module in network.idle(tasks):
        module.requires_grad_(False)
    if lora:
        add_adapter(network, lora)
    _narrow_frozen(network, dtype)
    return network


def load(network: Network, family: Family, layers: Sequence[Layer], device: torch.device) -> str:
    """Give a network storage and fill all but its adapter. Returns a fingerprint of the family's own weights."""
    allocate(network, device)
    hashes: list[bytes] = []
    base = {name: weight for name, weight in named_weights(network).items() if not name.endswith((DOWN, UP))}
    pour(base, stack(_sampled(family.weights(), hashes), layers), family.settings.path or family.settings.family)
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:32]


def start_adapter(network: Network, lora: LoraSettings, seed: int, start: Layer | None) -> None:
    adapter = {name: weight for name, weight in named_weights(network).items() if name.endswith((DOWN, UP))}
    pour(adapter, initial_adapter(adapter, lora, seed, start), "The adapter")


def for_inference(family: Family, layers: Sequence[Layer], world: World, dtype: torch.dtype) -> Network:
    """With adapters merged, and a whole copy on each rank."""
    network = empty_network(family).requires_grad_(False)
    network.sequence = world.sequence
    _narrow_frozen(network, dtype)
    load(network, family, layers, world.device)
    return network.eval()


def for_training(
    family: Family,
    tasks: Collection[str],
    lora: LoraSettings | None,
    world: World,
    dtype: torch.dtype,
    checkpointing: Checkpointing,
) -> Network:
    network = trainable_network(family, tasks, lora, dtype)
    parallelize(network, world, dtype, checkpointing)
    return network


def _narrow_frozen(network: Network, dtype: torch.dtype) -> None:
    """Frozen linear layers in the blocks are kept in the type that autocast would give them anyway."""
    for module in (module for block in network.blocks() for module in block.modules()):
        if isinstance(module, nn.Linear) and not module.weight.requires_grad:
            module.to(dtype)


def _sampled(tensors: Iterable[tuple[str, Tensor]], hashes: list[bytes]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, hashing the start of each: enough to tell two models apart without reading them whole."""
    for name, tensor in tensors:
        start = tensor[:1].flatten()[:256] if tensor.ndim > 1 else tensor.flatten()[:256]
        hashes.append(hashlib.sha256(name.encode() + start.float().numpy().tobytes()).digest())
        yield name, tensor
