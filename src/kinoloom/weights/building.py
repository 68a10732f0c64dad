"""A family's network, ready to train or to sample."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kinoloom.errors import InputError
from kinoloom.families.base import Family
from kinoloom.families.network import Network
from kinoloom.memory.fp8 import Fp8Linear, scaled
from kinoloom.memory.swapping import frozen_layers, swap_blocks, swapped
from kinoloom.parallel.apply import parallelize
from kinoloom.parallel.world import World
from kinoloom.weights.adapter import add_adapter, initial_adapter
from kinoloom.weights.layers import DOWN, UP, Layer, stack
from kinoloom.weights.loading import allocate, empty_network, named_weights, pour
from kinoloom.weights.settings import LoraSettings

if TYPE_CHECKING:
    from kinoloom.training.settings import TrainSettings


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return getattr(torch, precision)


def trainable_network(
    family: Family, tasks: Collection[str], lora: LoraSettings | None, dtype: torch.dtype, *, fp8: bool = False
) -> Network:
    """The network with no storage yet, and with all frozen that is not to be trained."""
    network = empty_network(family)
    for module in network.idle(tasks):
        module.requires_grad_(False)
    if lora:
        add_adapter(network, lora)
        for module in network.modules():
            if hasattr(module, "cast_input_dtype_enabled"):  # peft would widen each input, for autocast to narrow again
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]
    _narrow_frozen(network, dtype, fp8=fp8)
    return network


def load(network: Network, family: Family, layers: Sequence[Layer], device: torch.device, swap: int = 0) -> str:
    """Give a network storage and fill all but its adapter. Returns a fingerprint of the family's own weights.

    The frozen weights of `swap` blocks stay on the host.
    """
    away = swapped(network.blocks(), swap)
    allocate(network, torch.device("cpu") if away else device)
    hashes: list[bytes] = []
    base = {name: weight for name, weight in named_weights(network).items() if not name.endswith((DOWN, UP))}
    owners = {id(each.weight): each for each in network.modules() if isinstance(each, Fp8Linear)}
    narrow = {name: owners[id(weight)] for name, weight in base.items() if id(weight) in owners}
    tensors = scaled(stack(_sampled(family.weights(), hashes), layers), narrow)
    pour(base, tensors, family.settings.path or family.settings.family)
    if away:
        base.clear()  # so that each weight is freed as soon as it has been pinned
        swap_blocks(away, device)
        network.to(device)
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:32]


def base_fingerprint(family: Family) -> str:
    """What `load` returns, from the start of each tensor alone."""
    hashes: list[bytes] = []
    for _ in _sampled(family.weights(), hashes):
        pass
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
    settings: "TrainSettings",
) -> Network:
    network = trainable_network(family, tasks, lora, dtype, fp8=settings.fp8)
    check_savings(network, settings)
    parallelize(network, world, dtype, settings.checkpointing, compile=settings.compile)
    return network


def check_savings(network: Network, settings: "TrainSettings") -> None:
    if (settings.fp8 or settings.swap_blocks) and not has_frozen_blocks(network):
        raise InputError(
            "train.fp8 and train.swap_blocks act on frozen weights, but this run trains the model's own; "
            "leave them out, or add a [lora] table."
        )


def has_frozen_blocks(network: Network) -> bool:
    """Whether some block's own weights are all frozen, as under an adapter or beside a control branch."""
    own = ([each for name, each in block.named_parameters() if ".lora_" not in name] for block in network.blocks())
    return any(not any(weight.requires_grad for weight in weights) for weights in own)


def _narrow_frozen(network: Network, dtype: torch.dtype, *, fp8: bool = False) -> None:
    """Frozen linear layers in the blocks are kept in the type that autocast would give them anyway, or in fp8."""
    for layer in (layer for block in network.blocks() for layer in frozen_layers(block)):
        layer.to(dtype)
        if fp8:
            Fp8Linear.adopt(layer)


def _sampled(tensors: Iterable[tuple[str, Tensor]], hashes: list[bytes]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, hashing the start of each: enough to tell two models apart without reading them whole."""
    for name, tensor in tensors:
        start = tensor[:1].flatten()[:256] if tensor.ndim > 1 else tensor.flatten()[:256]
        hashes.append(hashlib.sha256(name.encode() + start.float().numpy().tobytes()).digest())
        yield name, tensor
